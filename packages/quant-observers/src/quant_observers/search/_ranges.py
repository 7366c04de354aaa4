"""Ranges chosen by what clipping and rounding each input does to the model's outputs.

The range of least error in the input itself clips rare large values, which may be the signal.
"""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ..algorithms import best_clip, candidate_clips
from ._backend import Backend, Candidates, NoGradientError
from ._site import Shaping, Site

_CANDIDATES = 8
_TRIED_CANDIDATES = 4  # Without gradients, each range of each input takes runs of its own.


def search_ranges(
    backend: Backend, start: Mapping[Site, float], shapings: Sequence[Shaping]
) -> list[dict[Site, float]]:
    """For each shaping, the best range of each site that the outputs depend on.

    It is seldom narrower than the site's `start`. If the backend cannot rate any, none clips.
    """

    def best(
        rate: Callable[[Candidates], Mapping[Site, Tensor]], count: int, shapings: Sequence[Shaping]
    ) -> list[dict[Site, float]]:
        clips = {x: candidate_clips(max(x.stats.amax), clip, count) for x, clip in start.items()}
        candidates = {
            site: [site.spanning(clip, shaping) for shaping in shapings for clip in clips[site]]
            for site in clips
        }
        if not (errors := rate(candidates)):
            return [{site: some[0] for site, some in clips.items()} for _ in shapings]
        rated = {site: x.view(-1, count) for site, x in errors.items() if x.isfinite().all()}
        return [
            {
                site: best_clip(clips[site], x[row].tolist(), site.stats.amax)
                for site, x in rated.items()
                if x[row].any()
            }
            for row in range(len(shapings))
        ]

    try:
        return best(backend.rate_by_gradients, _CANDIDATES, shapings)
    except NoGradientError:
        return best(backend.rate_by_trials, _TRIED_CANDIDATES, shapings[:1]) * len(shapings)
