"""The steps of the search, in order. Each helps some models and hurts others, so each is tried."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from ._acceptance import gain_so_far, has_lost, improves, worst_db
from ._backend import Backend, State
from ._fitting import Fitter
from ._ranges import RangeSearch
from ._site import Shaping, Site

# What the range search may lose on the validation samples, since its gain is on rarer ones.
# Headroom costs more where the other errors are smaller, as after a thorough GPTQ.
_HEADROOM_DB, _THOROUGH_HEADROOM_DB = 0.5, 1.0


@dataclass(frozen=True, kw_only=True)
class SearchStep:
    """One trial, with the SQNR of the worst output on the samples that were set aside."""

    name: str
    sqnr_db: float
    kept: bool


@dataclass(frozen=True)
class SearchResult:
    """The best state, its errors as from `Backend.measure`, and what was tried."""

    state: State
    errors: Tensor
    steps: list[SearchStep]


@dataclass(frozen=True)
class _Proposal:
    """A state, and the ranges and the shaping that its grids come from.

    Attributes:
        clips: The ranges that have left the calibrated ones.
    """

    state: State
    clips: Mapping[Site, float] = field(default_factory=dict)
    shaping: Shaping = field(default_factory=Shaping)


class _Proposer:
    """What the steps share. Each public method makes a proposal, or None if it is the same."""

    def __init__(self, backend: Backend, thorough: bool) -> None:
        self._backend, self._fitter = backend, Fitter(backend, thorough)
        self._fitter.observe_sites()
        self._calibrated = {x: x.grid for x in backend.sites if x.grid and any(x.stats.amax)}
        self._ranges: RangeSearch | None = None
        self.start = _Proposal(State(self._calibrated))

    def gptq(self, now: _Proposal) -> _Proposal | None:
        left = [x for x in self._fitter.products if x.has_patches and x not in now.state.weights]
        return replace(now, state=self._fitter.gptq(now.state, left)) if left else None

    def pixels(self, now: _Proposal) -> _Proposal | None:
        grids = {}
        for site, grid in now.state.grids.items():
            levels = None if grid.is_on_pixels else site.levels and site.levels.grid()
            if levels and (found := site.pixel_grid(*levels)):
                grids[site] = found
        if not grids:
            return None
        products = [product for site in grids for product in site.products]
        state = self._fitter.gptq(replace(now.state, grids={**now.state.grids, **grids}), products)
        # What is left of the pixels' error is a constant.
        return replace(now, state=self._fitter.correct_biases(state, products))

    def searched_ranges(self, now: _Proposal, smoothquant: bool = False) -> _Proposal | None:
        grids = now.state.grids
        start = {x: grid.clip for x, grid in self._calibrated.items() if not grids[x].is_on_pixels}
        if not start:
            return None
        shapings = [replace(now.shaping, smoothquant=x) for x in (False, True)]
        self._ranges = self._ranges or RangeSearch(self._backend, start, shapings)
        clips = self._ranges.best(int(smoothquant))
        return self.shaped(replace(now, clips=clips), smoothquant=smoothquant)

    def ranges_for_all(self, now: _Proposal) -> _Proposal | None:
        if not self._ranges:
            return None
        self._ranges.add_validation()
        return self.searched_ranges(now, now.shaping.smoothquant)

    def shaped(self, now: _Proposal, **changes: bool) -> _Proposal | None:
        shaping, grids, anew = replace(now.shaping, **changes), dict(now.state.grids), []
        for site, old in now.state.grids.items():
            if old.is_on_pixels:  # Nothing betters the pixels' own grid.
                continue
            grid = site.spanning(now.clips.get(site, self._calibrated[site].clip), shaping)
            if site.is_affine and site not in now.clips and grid.channel_scale is None:
                grid = self._calibrated[site]  # Its observer chose both ends.
            if not grid.equals(old):
                grids[site] = grid
            if not grid.has_channel_scale_of(old):  # A depthwise filter's own scale takes that up.
                anew += [x for x in site.products if x.filters.shape[2] > 1]
        if grids == now.state.grids:
            return None
        state = self._fitter.gptq(replace(now.state, grids=grids), anew)
        return _Proposal(state, now.clips, shaping)

    def bias_correction(self, now: _Proposal) -> _Proposal | None:
        state = self._fitter.correct_biases(now.state, self._fitter.products)
        return None if state is now.state else replace(now, state=state)


@dataclass(frozen=True)
class _Step:
    """A step, and when it is tried and kept.

    Attributes:
        name: As in the reports and the manual.
        moves_ranges: Whether a rule that the user gave for the ranges forbids it.
        after: A step that must have been kept, or this one would only repeat an earlier trial.
        is_likely, allowed_db: As for `improves`.
    """

    name: str
    propose: Callable[[_Proposer, _Proposal], _Proposal | None]
    moves_ranges: bool = False
    after: str | None = None
    is_likely: bool = False
    allowed_db: float = 0

    def is_kept(self, new: Tensor, old: Tensor) -> bool:
        return improves(new, old, is_likely=self.is_likely, allowed_db=self.allowed_db)


def _steps(thorough: bool) -> tuple[_Step, ...]:
    likely = partial(_Step, is_likely=True)
    gptq = likely("GPTQ rounding", _Proposer.gptq)
    pixels = likely("pixel-exact input", _Proposer.pixels)
    asymmetric = likely("asymmetric activations", partial(_Proposer.shaped, asymmetric=True))
    cross_layer = likely("cross-layer equalization", partial(_Proposer.shaped, cross_layer=True))
    headroom = _THOROUGH_HEADROOM_DB if thorough else _HEADROOM_DB
    equalized_ranges = partial(_Proposer.searched_ranges, smoothquant=True)
    return (
        # The weights go first, since their error would hide what the activations gain.
        gptq,
        pixels,
        asymmetric,
        cross_layer,
        likely("range search", _Proposer.searched_ranges, moves_ranges=True, allowed_db=headroom),
        # What did not help may do so with better ranges.
        replace(asymmetric, after="range search"),
        replace(cross_layer, after="range search"),
        # Wide ranges gain the most from equalization.
        _Step("range search with equalization", equalized_ranges, moves_ranges=True),
        _Step("SmoothQuant-style equalization", partial(_Proposer.shaped, smoothquant=True)),
        # At first, the other errors may have hidden what these gain.
        gptq,
        pixels,
        # The validation samples have made their choices, and one of them may be the rare one.
        likely("ranges for all samples", _Proposer.ranges_for_all, allowed_db=headroom),
        _Step("bias correction", _Proposer.bias_correction),
    )


def search(backend: Backend, *, free_ranges: bool = True, thorough: bool = False) -> SearchResult:
    """Try each step on the backend's model, and keep those that help on its validation samples.

    Args:
        free_ranges: Whether the calibrated ranges may be replaced.
        thorough: Whether GPTQ draws more patches, finds its own damping and tries more scales.
    """
    backend.show("Observing each channel")
    proposer = _Proposer(backend, thorough)
    now, best = proposer.start, backend.measure(proposer.start.state, lambda _: False)
    assert best is not None
    tried = [SearchStep(name="calibrated ranges", sqnr_db=worst_db(best), kept=True)]
    for step in _steps(thorough):
        kept_names = {None, *(x.name for x in tried if x.kept)}
        is_due = step.after in kept_names and step.name not in kept_names
        if not is_due or (step.moves_ranges and not free_ranges):
            continue
        backend.show(f"Trying {step.name}")
        if not (proposal := step.propose(proposer, now)):
            continue
        if (errors := backend.measure(proposal.state, partial(has_lost, old=best))) is None:
            continue
        is_whole = len(errors) == len(best)
        # A trial that was stopped gets the figure that its loss so far would come to.
        figure = worst_db(errors) if is_whole else worst_db(best) + gain_so_far(errors, best)
        if kept := is_whole and step.is_kept(errors, best):
            now, best = proposal, errors
        tried.append(SearchStep(name=step.name, sqnr_db=figure, kept=kept))
    return SearchResult(now.state, best, tried)
