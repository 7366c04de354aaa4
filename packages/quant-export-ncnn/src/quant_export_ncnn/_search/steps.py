"""The search. Each of its steps helps some models and hurts others, so each must prove itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from .._int8.plan import Int8Layer, Plan
from .._int8.qspec import INT8
from .._measure.evaluator import Evaluator
from .._measure.judge import PartMeter, added
from .._options import EFFORTS, Effort, Options
from .._report.schema import SearchStep, reported_db
from .._targets.target import TARGETS
from .equalize import Shaping, Site, qparams_by_layer
from .fitting import Fitter
from .gptq import with_qparams
from .ranges import search_ranges

_LEAST_GAIN_DB = 0.05


@dataclass(frozen=True)
class _State:
    """A plan, and the ranges and shaping that its qparams come from."""

    plan: Plan
    clips: Mapping[Site, float]
    shaping: Shaping


class _Search:
    """What the steps share. Each of its public methods proposes a state, or None if the same."""

    def __init__(self, fitter: Fitter, evaluator: Evaluator, start: _State) -> None:
        self._fitter, self._evaluator, self._start = fitter, evaluator, start
        self._searched: list[dict[Site, float]] = []

    def gptq(self, state: _State) -> _State:
        qparams = {name: x.qparams for name, x in state.plan.int8.items()}
        return self._with(state, self._fitter.gptq(qparams))

    def searched_ranges(self, state: _State, smoothquant: bool = False) -> _State | None:
        fitter = self._fitter
        shapings = [replace(state.shaping, smoothquant=x) for x in (False, True)]
        self._searched = self._searched or search_ranges(
            self._evaluator, fitter.samples, self._start.clips, shapings, fitter.events
        )
        return self.shaped(state, self._searched[smoothquant], smoothquant=smoothquant)

    def shaped(
        self, state: _State, clips: Mapping[Site, float] | None = None, **changes: bool
    ) -> _State | None:
        state = _State(state.plan, clips or state.clips, replace(state.shaping, **changes))
        wanted, now = qparams_by_layer(state.clips, state.shaping), state.plan.int8
        if all(qparams.equals(now[name].qparams) for name, qparams in wanted.items()):
            return None
        moved = {x.name: with_qparams(x, now[x.name], wanted[x.name]) for x in self._fitter.layers}
        anew = self._fitter.gptq({name: wanted[name] for name, x in moved.items() if x is None})
        return self._with(state, {name: x or anew[name] for name, x in moved.items()})

    def bias_correction(self, state: _State) -> _State:
        return self._with(state, self._fitter.corrected_biases(state.plan.int8))

    def _with(self, state: _State, int8: Mapping[str, Int8Layer]) -> _State:
        plan = state.plan
        for layer in self._fitter.layers:
            plan = plan.with_int8(layer, int8[layer.name])
        return replace(state, plan=plan)


def gains(new: PartMeter, old: PartMeter) -> bool:
    """In the worst part; or in the others, where it leaves that one as it is."""
    if abs(new.db - old.db) > _LEAST_GAIN_DB:
        return new.db > old.db
    return new.overall_db > old.overall_db + _LEAST_GAIN_DB


@dataclass(frozen=True)
class _Step:
    """Attributes:
    name: As in the report and the manual.
    when: Whether the options allow it.
    after: A step that must have been kept, or this one would only repeat an earlier trial.
    may_lose: Whether its gain is on samples too rare to be among the few that judge it.
    """

    name: str
    propose: Callable[[_Search, _State], _State | None]
    when: Callable[[Options], bool] = lambda _: True
    after: str | None = None
    may_lose: bool = False

    def stays(self, new: PartMeter, old: PartMeter, effort: Effort) -> bool:
        return new.db > old.db - effort.headroom_db if self.may_lose else gains(new, old)


def _has_free_ranges(options: Options) -> bool:
    return options.method is None


_GPTQ = _Step("GPTQ rounding", _Search.gptq)
_PIXELS = _Step("pixel-exact input", partial(_Search.shaped, pixels=True))
_ASYMMETRIC = _Step("asymmetric activations", partial(_Search.shaped, asymmetric=True))
_CROSS_LAYER = _Step("cross-layer equalization", partial(_Search.shaped, cross_layer=True))
STEPS = (
    # The weights go first, since their error would hide what the activations gain.
    _GPTQ,
    _PIXELS,
    _ASYMMETRIC,
    _CROSS_LAYER,
    _Step("range search", _Search.searched_ranges, _has_free_ranges, may_lose=True),
    # What did not help may do so with better ranges.
    replace(_ASYMMETRIC, after="range search"),
    replace(_CROSS_LAYER, after="range search"),
    _Step(  # Wide ranges gain the most from that.
        "range search with equalization",
        partial(_Search.searched_ranges, smoothquant=True),
        _has_free_ranges,
    ),
    _Step("SmoothQuant-style equalization", partial(_Search.shaped, smoothquant=True)),
    # At first, the other errors may have hidden what these gain.
    _GPTQ,
    _PIXELS,
    _Step("bias correction", _Search.bias_correction),
)


def search(
    plan: Plan, fitter: Fitter, evaluator: Evaluator, options: Options
) -> tuple[Plan, PartMeter, list[SearchStep]]:
    """The best plan on the evaluator's samples, its errors there, and what was tried."""
    fitter.events.stage("Observing each channel")
    clips = {x: INT8.qmax / plan.int8[x.layers[0].name].qparams.inv_scale for x in fitter.sites()}
    state = _State(plan, clips, Shaping(pad_values=TARGETS[options.target].pads_with_values))
    shared, best = _Search(fitter, evaluator, state), evaluator.meters(plan)
    tried = [SearchStep(step="calibrated ranges", sqnr_db=reported_db(added(best).db), kept=True)]
    for step in STEPS:
        kept_names = {None, *(x["step"] for x in tried if x["kept"])}
        if not step.when(options) or step.after not in kept_names or step.name in kept_names:
            continue
        fitter.events.stage(f"Trying {step.name}")
        if proposal := step.propose(shared, state):
            meters = evaluator.meters(proposal.plan, best)
            is_whole = len(meters) == len(best) and proposal.plan.int8.keys() == plan.int8.keys()
            if kept := is_whole and step.stays(added(meters), added(best), EFFORTS[options.effort]):
                state, best = proposal, meters
            # A trial that was stopped gets the figure that its loss so far would come to.
            figure = added(meters).db + (
                0 if is_whole else added(best).db - added(best[: len(meters)]).db
            )
            tried.append(SearchStep(step=step.name, sqnr_db=reported_db(figure), kept=kept))
    return state.plan, added(best), tried
