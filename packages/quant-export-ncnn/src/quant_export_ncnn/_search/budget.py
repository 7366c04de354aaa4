"""The fewest and cheapest layers to leave float, for the model to meet what the user asks."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._errors import QuantizeError
from .._int8.plan import Plan
from .._measure.evaluator import Bench, Outputs
from .._measure.outputs import OutputScore
from .._measure.sensitivity import Profile
from .._pipeline.job import Budget
from .._report.schema import BudgetEntry

REASON = "the accuracy budget needs it"
_MOST_RETURNS = 24  # How many float layers are tried in int8 again.


def _figures(
    budget: Budget,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    named: Callable[[Outputs], Any],
) -> dict[str, float]:
    """One for each goal, from the output that does worst."""
    scores = {blob: OutputScore() for blob in expected[0]}
    for wanted, got in zip(expected, actual, strict=True):
        for blob, score in scores.items():
            if got[blob].shape != wanted[blob].shape:
                return dict.fromkeys(budget.goals, -math.inf)
            score.update(wanted[blob], got[blob])
    found = {"--min-sqnr": min(score.meter.db for score in scores.values())}
    if budget.min_agreement is not None:
        if not (shares := [x.agreement for x in scores.values() if x.agreement is not None]):
            raise QuantizeError(
                "--min-agreement needs an output that is a vector of scores, and this model "
                "has none. Use --min-sqnr."
            )
        found["--min-agreement"] = min(shares)
    if budget.metric is not None:
        found["min_metric"] = float(budget.metric([*map(named, expected)], [*map(named, actual)]))
    return {name: -math.inf if math.isnan(found[name]) else found[name] for name in budget.goals}


def meet(
    budget: Budget,
    bench: Bench,
    plan: Plan,
    profiles: Mapping[str, Profile],
    named: Callable[[Outputs], Any],
) -> tuple[Plan, list[BudgetEntry]]:
    """`named` turns a sample's outputs into what the user's metric takes."""
    tried: list[dict[str, float]] = []

    @functools.cache
    def figures(floats: frozenset[str]) -> dict[str, float]:
        outputs = bench.outputs(plan.without(sorted(floats), REASON))
        tried.append(_figures(budget, bench.expected, outputs, named))
        bench.events.advance()
        return tried[-1]

    def holds(floats: Sequence[str]) -> bool:
        return all(x >= budget.goals[name] for name, x in figures(frozenset(floats)).items())

    costs = _costs(bench, plan, profiles)
    harm = {name: 10 ** (-max(profiles[name].effect_db, -100) / 10) for name in plan.names}
    order = sorted(plan.names, key=lambda name: -harm[name] / costs[name])
    chosen: list[str] = []
    if not holds(chosen):
        chosen = [name for name in order if name != min(order, key=harm.__getitem__, default=None)]
        if not holds(chosen):
            raise QuantizeError(_unmet(budget, tried, len(bench.judged)))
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
    reached = figures(frozenset(chosen))
    entries = [
        BudgetEntry(
            option=name, least=least, reached=min(reached[name], 1e300), samples=len(bench.judged)
        )
        for name, least in budget.goals.items()
    ]
    return plan.without(chosen, REASON), entries


def _costs(bench: Bench, plan: Plan, profiles: Mapping[str, Profile]) -> dict[str, float]:
    """Each layer's share of the layers, of the bytes and of the multiplications, added up."""
    layers = [layer for layer in bench.model.graph if layer.name in plan.names]
    sizes = {layer.name: sum(x.size for x in layer.arrays.values()) for layer in layers}
    products = {name: profiles[name].products for name in sizes}
    parts = (dict.fromkeys(sizes, 1), sizes, products)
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
