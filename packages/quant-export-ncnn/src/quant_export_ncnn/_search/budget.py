"""Few and cheap layers to leave float, for the model to meet what the user asks."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from .._errors import QuantizeError
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.outputs import OutputScore, total
from .._measure.sensitivity import LayerSensitivity
from .._model.float_model import FloatModel
from .._options import Budget
from .._runtime.engine import Feed
from .._support.events import Events

REASON = "the accuracy budget needs it"
_FAR = 1e300
_MOST_RETURNS = 24  # How many float layers are tried in int8 again.


def _built_in_figures(budget: Budget, scores: Mapping[str, OutputScore]) -> dict[str, float]:
    """For each goal but the user's own metric, from the output that does worst."""
    found = {}
    if budget.min_sqnr is not None:
        found["--min-sqnr"] = min(score.meter.db for score in scores.values())
    if budget.min_agreement is not None:
        if not (shares := [x.agreement for x in scores.values() if x.agreement is not None]):
            raise QuantizeError(
                "--min-agreement needs an output that is a vector of scores, and this model "
                "has none. Use --min-sqnr."
            )
        found["--min-agreement"] = min(shares)
    return found


def budget_figures(budget: Budget, evaluator: Evaluator, plan: Plan) -> dict[str, float]:
    """One for each goal."""

    def compare(expected: Feed, actual: Feed) -> tuple[dict[str, OutputScore], list[Feed]]:
        scores = {blob: OutputScore.of(expected[blob], actual[blob]) for blob in expected}
        return scores, [expected, actual] if budget.metric else []  # Only that needs them all.

    scores, outputs = zip(*evaluator.compared(plan, compare), strict=True)
    found = _built_in_figures(budget, total(scores))
    if budget.metric is not None:
        sides = ([*map(evaluator.conversion.named, x)] for x in zip(*outputs, strict=True))
        found["min_metric"] = float(budget.metric(*sides))
    # As numbers that JSON has.
    return {
        name: float(np.nan_to_num(x, nan=-_FAR, posinf=_FAR, neginf=-_FAR))
        for name, x in found.items()
    }


def meet(
    budget: Budget,
    evaluator: Evaluator,
    plan: Plan,
    layers: Mapping[str, LayerSensitivity],
    events: Events,
) -> tuple[Plan, dict[str, float]]:
    """The plan, and what it reaches of each goal."""
    tried: list[dict[str, float]] = []
    samples = len(evaluator.samples)

    @functools.cache
    def figures(floats: frozenset[str]) -> dict[str, float]:
        tried.append(budget_figures(budget, evaluator, plan.with_float(REASON, *floats)))
        events.advance()
        return tried[-1]

    def holds(floats: Sequence[str]) -> bool:
        return all(x >= budget.goals[name] for name, x in figures(frozenset(floats)).items())

    costs = _costs(evaluator.conversion.model, plan, layers)
    harm = {name: 10 ** (-max(layers[name].effect_db, -100) / 10) for name in plan.names}
    order = sorted(plan.names, key=lambda name: -harm[name] / costs[name])
    chosen: list[str] = []
    if not holds(chosen):
        chosen = [name for name in order if name != min(order, key=harm.__getitem__, default=None)]
        if not holds(chosen):
            raise QuantizeError(_unmet(budget, tried, samples))
        too_few, enough = 0, len(order) - 1
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if holds(order[:middle]):
                enough, chosen = middle, order[:middle]
            else:
                too_few = middle
        for name in sorted(chosen, key=lambda name: -costs[name])[:_MOST_RETURNS]:
            if holds(rest := [other for other in chosen if other != name]):
                chosen = rest
    return plan.with_float(REASON, *chosen), figures(frozenset(chosen))


def _costs(
    model: FloatModel, plan: Plan, layers: Mapping[str, LayerSensitivity]
) -> dict[str, float]:
    """Each layer's share of the layers, of the bytes and of the multiplications, added up."""
    int8 = [layer for layer in model.graph if layer.name in plan.names]
    sizes = {layer.name: sum(x.size for x in layer.arrays.values()) for layer in int8}
    parts = (dict.fromkeys(sizes, 1), sizes, {name: layers[name].macs for name in sizes})
    return {name: sum(x[name] / max(sum(x.values()), 1) for x in parts) for name in sizes}


def _unmet(budget: Budget, tried: list[dict[str, float]], samples: int) -> str:
    best = ", ".join(
        f"{max(figures[name] for figures in tried):.4g} for {name} {least:g}"
        for name, least in budget.goals.items()
    )
    return (
        f"The budget cannot be met with any layer in int8. The best on {samples} samples was "
        f"{best}. Ask for less, or ship the float model."
    )
