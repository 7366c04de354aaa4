"""The search. Each of its steps helps some models and hurts others, so each must prove itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from quant_observers.algorithms import best_clip, candidate_clips

from .._errors import warn
from .._report import SearchStep
from .._trial import Comparison, Trial, compared
from .fitting import Fit, Fitter, nearest
from .grids import Grid, Shaping
from .layers import Input, Product, find_inputs
from .ranges import rate_grids
from .splits import split

EffortName = Literal["fast", "default", "best"]
KEPT_SAMPLES, KEPT_BYTES = 128, 2**28
_CANDIDATES = 8  # Ranges that are tried for each input.
_LEAST_GAIN_DB = 0.05


@dataclass(frozen=True)
class _State:
    """`clips` has the ranges that have left the calibrated ones."""

    grids: Mapping[Input, Grid]
    fits: Mapping[Product, Fit]
    clips: Mapping[Input, float]
    shaping: Shaping


class _Search:
    """What the steps share. Each of them proposes a state, or None if it is the same."""

    def __init__(self, trial: Trial, fit: list[Any], validation: list[Any]) -> None:
        self._trial, self._validation = trial, validation
        self._exact = [trial.exact(batch) for batch in validation]
        self._fitter, inputs = Fitter(trial, fit), find_inputs(trial, fit)
        self._input_of = {product: site for site in inputs for product in site.products}
        grids = {site: Grid.in_use(site) for site in inputs if site.is_static}
        self.start = self._applied = _State(
            grids, {x: Fit() for x in self._input_of}, {}, Shaping()
        )
        self.first = self.measure(self.start)
        self._has_gradients = True
        self._rated: list[Grid] = []

    def apply(self, state: _State) -> None:
        for site, grid in state.grids.items():
            if grid is not self._applied.grids[site]:
                grid.apply(site)
        for product, fit in state.fits.items():
            if fit is not self._applied.fits[product]:
                fit.apply(product)
        self._applied = state

    def measure(self, state: _State) -> Comparison:
        self.apply(state)
        return compared(self._trial, self._validation, self._exact)

    def gptq(self, state: _State) -> _State | None:
        left = {product: fit for product, fit in state.fits.items() if fit.rounded is None}
        fits = {**state.fits, **self._fitter.gptq(left)}
        return None if fits == state.fits else replace(state, fits=fits)

    def min_max(self, state: _State) -> _State | None:
        return self.shaped(state, {site: max(site.stats.amax) for site in state.grids})

    def pixels(self, state: _State) -> _State | None:
        left = (site for site, grid in state.grids.items() if grid.channel_zero_point is None)
        found = {site: grid for site in left if (grid := Grid.on_pixels(site))}
        if not found:
            return None
        grids = {product: grid for site, grid in found.items() for product in site.products}
        fits = self._fitter.gptq({x: nearest(x, grid) for x, grid in grids.items()})
        self.apply(
            state := replace(state, grids={**state.grids, **found}, fits={**state.fits, **fits})
        )
        return replace(state, fits={**state.fits, **self._fitter.corrected_biases(fits, grids)})

    def searched_ranges(self, state: _State, **changes: bool) -> _State | None:
        is_open = any(grid.channel_zero_point is None for grid in state.grids.values())
        if not is_open or not self._has_gradients:
            return None
        shaping = replace(state.shaping, **changes)
        clips = {
            site: candidate_clips(max(site.stats.amax), grid.clip, _CANDIDATES)
            for site, grid in self.start.grids.items()
            if state.grids[site].channel_zero_point is None
        }
        grids = {x: [Grid.spanning(x, clip, shaping) for clip in clips[x]] for x in clips}
        rated, self._rated = self._rated, [grid for some in grids.values() for grid in some]
        if len(rated) == len(self._rated) and all(map(Grid.equals, rated, self._rated)):
            return None
        signals, why = [meter.signal for meter in self.first.meters], "its outputs have no gradient"
        try:
            errors = rate_grids(self._trial, self._fitter.batches, grids, signals)
        except RuntimeError as error:
            errors, why = {}, str(error).partition("\n")[0]
        if not errors:
            self._has_gradients = False
            warn(f"Ranges were not searched, since that needs the model's backward pass: {why}")
            return None
        chosen = {site: best_clip(clips[site], x, site.stats.amax) for site, x in errors.items()}
        return self.shaped(state, {**state.clips, **chosen}, **changes)

    def shaped(
        self, state: _State, clips: Mapping[Input, float] | None = None, **changes: bool
    ) -> _State | None:
        clips, shaping = clips or state.clips, replace(state.shaping, **changes)
        grids, anew = dict(state.grids), dict[Product, Fit]()
        for site, now in state.grids.items():
            if now.channel_zero_point is not None:  # Nothing betters the pixels' own grid.
                continue
            grid = Grid.spanning(site, clips.get(site, self.start.grids[site].clip), shaping)
            is_calibrated = site not in clips and grid.channel_scale is None
            if is_calibrated and not site.quantizers[0].spec.symmetric:
                grid = self.start.grids[site]  # Its observer chose both ends.
            if not grid.equals(now):
                grids[site] = grid
            if not grid.has_channels_of(now):
                anew |= {x: nearest(x, grid) for x in site.products if x.weight.shape[1] > 1}
        if grids == state.grids:
            return None
        return _State(grids, {**state.fits, **self._fitter.gptq(anew)}, clips, shaping)

    def bias_correction(self, state: _State) -> _State | None:
        self.apply(state)
        grids = {x: state.grids[site] for x, site in self._input_of.items() if site in state.grids}
        fits = self._fitter.corrected_biases(state.fits, grids)
        return None if fits == state.fits else replace(state, fits=fits)


@dataclass(frozen=True)
class _Step:
    """Attributes:
    name: As in the manual, and in the exporter's report.
    moves_ranges: Whether a `method` that the user gave rules it out.
    after: A step that must have been kept, or this one would only repeat an earlier trial.
    """

    name: str
    propose: Callable[[_Search, _State], _State | None]
    moves_ranges: bool = False
    after: str | None = None


_GPTQ, _PIXELS = _Step("GPTQ rounding", _Search.gptq), _Step("pixel-exact input", _Search.pixels)
_ASYMMETRIC = _Step("asymmetric activations", partial(_Search.shaped, asymmetric=True))
_CROSS_LAYER = _Step("cross-layer equalization", partial(_Search.shaped, cross_layer=True))
_STEPS = (
    # The weights go first, since their error would hide what the activations gain.
    _GPTQ,
    _Step("min-max ranges", _Search.min_max, True),
    _PIXELS,
    _ASYMMETRIC,
    _CROSS_LAYER,
    _Step("range search", _Search.searched_ranges, True),
    replace(_ASYMMETRIC, after="range search"),
    replace(_CROSS_LAYER, after="range search"),
    _Step("SmoothQuant-style equalization", partial(_Search.shaped, smoothquant=True)),
    _Step(
        "range search with equalization", partial(_Search.searched_ranges, smoothquant=True), True
    ),
    _Step("tight equalization", partial(_Search.shaped, tight=True)),
    # Where the activations lost the most, their error has hidden what these two gain.
    _GPTQ,
    _PIXELS,
    _Step("bias correction", _Search.bias_correction),
)


def search(
    trial: Trial,
    batches: Sequence[Any],
    free_ranges: bool,
    show: Callable[[str], None],
) -> list[SearchStep]:
    """Leave the model in the best state that was found, and return what was tried."""
    with trial.started():
        fit, validation = split(trial, batches, KEPT_SAMPLES) if batches else ([], [])
        if not validation or not trial.sites:
            warn(
                "Nothing was searched. That needs quantizers that round, and two batches or more, "
                "so that one can be set aside."
            )
            return []
        shared = _Search(trial, fit, validation)
        state, best = shared.start, shared.first
        tried = [SearchStep(name="calibrated ranges", sqnr_db=best.db, kept=True)]
        for step in _STEPS:
            is_due = step.after in {None, *(x.name for x in tried if x.kept)}
            if not is_due or (step.moves_ranges and not free_ranges):
                continue
            show(f"Trying {step.name}")
            if proposal := step.propose(shared, state):
                figure = shared.measure(proposal)
                if kept := _gains(figure, best):
                    state, best = proposal, figure
                tried.append(SearchStep(name=step.name, sqnr_db=figure.db, kept=kept))
        shared.apply(state)
    return tried


def _gains(new: Comparison, old: Comparison) -> bool:
    """In the worst output; or in the others, where it leaves that one as it is."""
    if abs(new.db - old.db) > _LEAST_GAIN_DB:
        return new.db > old.db
    return new.overall_db > old.overall_db + _LEAST_GAIN_DB
