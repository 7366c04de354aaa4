"""Few and cheap layers to leave float, for the model to meet what the user asks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Score
from .._measure.sensitivity import LayerSensitivity
from .._model.float_model import FloatModel
from .._options import Budget, is_within
from .._report.schema import Boxes
from .._runtime.engine import Feed
from .._support.events import Events
from .._tasks.detect import Detect, count_boxes, loses_a_tenth
from .._tasks.task import Task, drop_of

REASON = "the accuracy budget needs it"
_FAR = 1e300
_MOST_RETURNS = 24  # How many float layers are tried in int8 again.


@dataclass(frozen=True)
class BudgetResult:
    """What a plan reaches of the goals of a budget.

    Attributes:
        figures: One for each goal.
        boxes: For a detector. While it loses a tenth of them, no budget is met.
    """

    figures: Mapping[str, float]
    boxes: Boxes | None

    @property
    def keeps_its_boxes(self) -> bool:
        return not (self.boxes and loses_a_tenth(self.boxes))

    def meets(self, budget: Budget) -> bool:
        goals = budget.goals.items()
        return self.keeps_its_boxes and all(is_within(x, self.figures[x], y) for x, y in goals)


def measure_budget(plan: Plan, budget: Budget, evaluator: Evaluator) -> BudgetResult:
    judge = evaluator.judge

    def compare(sample: Sample, expected: Feed, actual: Feed) -> tuple[Score, list[Feed]]:
        score = judge.score(sample, expected, actual, thorough=False)
        return score, [expected, actual] if budget.metric else []  # Only that needs them all.

    [score, *others], outputs = zip(*evaluator.compared(plan, compare), strict=True)
    for other in others:
        score.absorb(other)
    found = {"--min-sqnr": score.parts.db}
    if budget.min_agreement is not None:
        found["--min-agreement"] = _agreement(score)
    if budget.max_drop is not None:
        found["--max-drop"] = _drop(judge.task, score)
    if budget.metric is not None:
        sides = ([*map(judge.conversion.named, x)] for x in zip(*outputs, strict=True))
        found["min_metric"] = float(budget.metric(*sides))
    # As numbers that JSON has.
    figures = {x: float(np.nan_to_num(found[x], True, -_FAR, _FAR, -_FAR)) for x in budget.goals}
    return BudgetResult(
        figures, count_boxes(score.records) if isinstance(judge.task, Detect) else None
    )


def _agreement(score: Score) -> float:
    if not (shares := [x.agreement for x in score.outputs.values() if x.agreement is not None]):
        raise QuantizeError(
            "--min-agreement needs an output that is a vector of scores, and this model has none. "
            "Use --max-drop or --min-sqnr."
        )
    return min(shares)


def _drop(task: Task | None, score: Score) -> float:
    if task is None:
        raise QuantizeError(
            "--max-drop is in the measure of a task, and the outputs do not show one. Give --task, "
            "or use --min-sqnr."
        )
    if (drop := drop_of(task.measures(score.records, thorough=False))) is None:
        raise QuantizeError(
            "--max-drop has nothing to go by: the float model finds nothing in these samples, or "
            "the task's measure is in dB. Give samples with something to find, or use --min-sqnr."
        )
    return drop


def meet(
    budget: Budget,
    evaluator: Evaluator,
    plan: Plan,
    layers: Mapping[str, LayerSensitivity],
    events: Events,
) -> tuple[Plan, BudgetResult]:
    tried: dict[frozenset[str], BudgetResult] = {}

    def holds(floats: Sequence[str]) -> bool:
        if frozenset(floats) not in tried:
            trial = plan.with_float(REASON, *floats)
            tried[frozenset(floats)] = measure_budget(trial, budget, evaluator)
            events.advance()
        return tried[frozenset(floats)].meets(budget)

    costs = _costs(evaluator.conversion.model, plan, layers)
    # The most harm for the least cost comes first.
    order = sorted(plan.names, key=lambda x: layers[x].effect_db + 10 * math.log10(costs[x]))
    chosen: list[str] = []
    if not holds(chosen):
        mildest = max(order, key=lambda name: layers[name].effect_db, default=None)
        chosen = [name for name in order if name != mildest]
        if not holds(chosen):
            raise QuantizeError(_unmet(budget, list(tried.values()), len(evaluator.samples)))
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
    return plan.with_float(REASON, *chosen), tried[frozenset(chosen)]


def _costs(
    model: FloatModel, plan: Plan, layers: Mapping[str, LayerSensitivity]
) -> dict[str, float]:
    """Each layer's share of the layers, of the bytes and of the multiplications, added up."""
    int8 = [layer for layer in model.graph if layer.name in plan.names]
    sizes = {layer.name: sum(x.size for x in layer.arrays.values()) for layer in int8}
    parts = (dict.fromkeys(sizes, 1), sizes, {name: layers[name].macs for name in sizes})
    return {name: sum(x[name] / max(sum(x.values()), 1) for x in parts) for name in sizes}


def _unmet(budget: Budget, tried: Sequence[BudgetResult], samples: int) -> str:
    def best(option: str) -> float:
        figures = sorted(reached.figures[option] for reached in tried)
        return figures[-1] if is_within(option, figures[-1], figures[0]) else figures[0]

    found = ", ".join(f"{best(x):.4g} for {x} {bound:g}" for x, bound in budget.goals.items())
    boxes = (
        ", and a tenth of the boxes were lost" if all(not x.keeps_its_boxes for x in tried) else ""
    )
    return (
        f"The budget cannot be met with any layer in int8. The best on {samples} samples was "
        f"{found}{boxes}. Ask for less, or ship the float model."
    )
