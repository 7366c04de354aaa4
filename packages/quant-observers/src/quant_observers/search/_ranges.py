"""Ranges chosen by what clipping and rounding each input does to the model's outputs.

The range of least error in the input itself clips rare large values, which may be the signal.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from ..algorithms import best_clip, candidate_clips
from ._backend import Backend, NoGradientError
from ._site import Shaping, Site

_CANDIDATES = 8
_TRIED_CANDIDATES = 4  # Without gradients, each range of each input takes runs of its own.


class RangeSearch:
    """Rates some ranges of each site on the fit samples, for each of the `shapings`.

    The ranges reach from one that clips no sample down to about the site's `start`.
    """

    def __init__(
        self, backend: Backend, start: Mapping[Site, float], shapings: Sequence[Shaping]
    ) -> None:
        self._backend, self._start = backend, start
        self._amax = {site: max(site.stats.amax) for site in start}

        def see(site: Site, x: Tensor, _: int) -> None:
            self._amax[site] = max(self._amax[site], float(x.abs().max()))

        backend.observe(list(start), see, "validation")
        self._rate = backend.rate_by_gradients
        try:
            self._rate_first(_CANDIDATES, shapings)
        except NoGradientError:
            self._rate = backend.rate_by_trials
            self._rate_first(_TRIED_CANDIDATES, shapings[:1])

    def _rate_first(self, count: int, shapings: Sequence[Shaping]) -> None:
        self._clips = {
            x: candidate_clips(self._amax[x], clip, count) for x, clip in self._start.items()
        }
        self._grids = {
            site: [site.spanning(clip, shaping) for shaping in shapings for clip in clips]
            for site, clips in self._clips.items()
        }
        self._errors = dict(self._rate(self._grids, "fit"))

    def add_validation(self) -> None:
        """Let the validation samples count too, in the sites' statistics and in the errors."""
        self._backend.observe(list(self._start), Site.observe, "validation")
        try:
            errors = self._rate(self._grids, "validation") if self._errors else {}
        except NoGradientError:
            return
        self._errors |= {site: x + self._errors.get(site, 0) for site, x in errors.items()}

    def best(self, shaping: int) -> dict[Site, float]:
        """The best range of each site that the outputs depend on, for the shaping of this index.

        If the backend could rate none, they are the ranges that clip nothing.
        """
        if not self._errors:
            return {site: max(site.stats.amax) for site in self._start}
        found = {}
        for site, errors in self._errors.items():
            rows = errors.view(-1, len(self._clips[site]))
            row = rows[min(shaping, len(rows) - 1)]
            if row.isfinite().all() and row.any():
                found[site] = best_clip(self._clips[site], row.tolist(), site.stats.amax)
        return found
