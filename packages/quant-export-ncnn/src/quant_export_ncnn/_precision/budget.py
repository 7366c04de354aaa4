"""The accuracy that the user asks for, and what a plan reaches of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._inputs.splits import TestSet
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge, Score, added
from .._options import Budget, is_within
from .._report.schema import EXPECTED_AGREEMENT, BudgetEntry
from .._report.verdict import drop_of, loses_a_tenth
from .._runtime.engine import Feed
from .._tasks.statistics import jackknife, percentage

_FAR = 1e300
# The first plan that passes was partly lucky, and the test samples have luck of their own.
_MARGIN_DB = 1.0
_MOST_NEEDED = 100_000
Figure = tuple[float, float | None]  # As measured, and at the worse end of its 95% interval.


@dataclass(frozen=True)
class BudgetResult:
    """What a plan reaches of the goals of a budget.

    Attributes:
        figures: One for each goal.
        at_worst: The worse end of each one's interval. None where the samples give none.
        keeps_its_boxes: While a detector loses a tenth of them, no budget is met.
    """

    figures: Mapping[str, float]
    at_worst: Mapping[str, float | None]
    keeps_its_boxes: bool
    samples: int
    metric_on_test: float | None = None

    def is_sure(self, option: str, bound: float) -> bool:
        return (figure := self.at_worst[option]) is not None and is_within(option, figure, bound)

    def meets(self, budget: Budget, surely: bool) -> bool:
        return self.keeps_its_boxes and all(
            self.is_sure(x, bound) if surely else is_within(x, self.figures[x], bound)
            for x, bound in budget.goals.items()
        )


def measure_budget(plan: Plan, budget: Budget, evaluator: Evaluator) -> BudgetResult:
    judge = evaluator.judge

    def compare(sample: Sample, expected: Feed, actual: Feed) -> tuple[Score, list[Feed]]:
        score = judge.score(sample, expected, actual, thorough=False)
        return score, [expected, actual] if budget.metric else []  # Only that needs them all.

    [score, *others], outputs = zip(*evaluator.compared(plan, compare), strict=True)
    least_db = jackknife([x.parts for x in (score, *others)], lambda some: min(added(some).db, 200))
    for other in others:
        score.absorb(other)
    found = _figures(budget, judge, score) | {"--min-sqnr": (score.parts.db, least_db.low)}
    if budget.metric is not None:
        sides = ([*map(judge.conversion.named, x)] for x in zip(*outputs, strict=True))
        found["min_metric"] = (figure := _finite(budget.metric(*sides))), figure
    figures = {option: _finite(found[option][0]) for option in budget.goals}
    at_worst = {option: found[option][1] for option in budget.goals}
    return BudgetResult(figures, at_worst, _keeps_its_boxes(judge, score), len(outputs))


def _finite(figure: float) -> float:
    """As a number that JSON has."""
    return float(np.nan_to_num(figure, True, -_FAR, _FAR, -_FAR))


def _keeps_its_boxes(judge: Judge, score: Score) -> bool:
    return not loses_a_tenth(judge.task.boxes(score.records) if judge.task else None)


def _figures(budget: Budget, judge: Judge, score: Score) -> dict[str, Figure]:
    found: dict[str, Figure] = {"--min-sqnr": (score.parts.db, None)}
    if budget.min_agreement is not None:
        found["--min-agreement"] = _agreement(judge, score)
    if budget.max_drop is not None:
        found["--max-drop"] = _drop(judge, score, budget.max_drop)
    return found


def _agreement(judge: Judge, score: Score) -> Figure:
    if not (vectors := [x for x in score.outputs.values() if x.agreement is not None]):
        raise QuantizeError(
            "--min-agreement needs an output that is a vector of scores, and this model has none. "
            "Use --max-drop or --min-sqnr."
        )
    measures = judge.task.measures(score.records, thorough=False) if judge.task else []
    expected = [(x["value"], x["low"]) for x in measures if x["name"] == EXPECTED_AGREEMENT]
    counted = [percentage(sum(x.matches), x.samples)[:2] for x in vectors]
    return expected[0] if expected and len(vectors) == 1 else min(counted)


def _drop(judge: Judge, score: Score, most: float) -> Figure:
    if judge.task is None:
        raise QuantizeError(
            "--max-drop is in the measure of a task, and the outputs do not show one. Give --task, "
            "as in --task classify, or use --min-sqnr."
        )
    measures = judge.task.measures(score.records, thorough=False)
    if (drop := drop_of(measures)) is None:
        raise QuantizeError(
            "--max-drop has nothing to go by: the float model finds nothing in these samples, or "
            "the task's measure is in dB. Give samples with something to find, or use --min-sqnr."
        )
    # The interval of an mAP takes long, so it waits until it could decide.
    if drop[0] <= most and measures[0]["high"] is None:
        return drop_of(judge.task.measures(score.records, thorough=True)) or drop
    return drop


def budget_entries(
    budget: Budget, reached: BudgetResult | None, judge: Judge, score: Score, test: TestSet
) -> list[BudgetEntry]:
    """A goal is met if its whole interval is, and the test samples, with this `score`, agree."""
    if reached is None:
        return []
    tested = {} if test.used_for else _figures(budget, judge, score)
    on_test = {option: _finite(figure) for option, (figure, _) in tested.items()}
    on_test |= {} if reached.metric_on_test is None else {"min_metric": reached.metric_on_test}
    entries = []
    for option, bound in budget.goals.items():
        is_sure, figure = reached.is_sure(option, bound), on_test.get(option)
        holds = figure is None or is_within(option, figure, bound)
        entries.append(
            BudgetEntry(
                option=option,
                least=bound,
                reached=reached.figures[option],
                on_test=figure,
                met=is_sure and holds and _keeps_its_boxes(judge, score),
                samples=reached.samples,
                samples_needed=None if is_sure else _samples_needed(reached, option, bound),
            )
        )
    return entries


def _samples_needed(reached: BudgetResult, option: str, bound: float) -> int:
    """An interval narrows with the root of their number, or with no loss at all, with it."""
    figure, worst = reached.figures[option], reached.at_worst[option]
    ratio = 4.0 if worst is None else abs(worst - figure) / max(abs(bound - figure), 1e-9)
    needed = reached.samples * (ratio if figure in (0, 100) else ratio**2)
    digits = 1 - int(math.log10(needed := min(max(needed, reached.samples + 1), _MOST_NEEDED)))
    return int(math.ceil(needed * 10**digits) / 10**digits)


class BudgetGoal:
    """The planner's goal under a budget.

    Args:
        best: The most accurate plan that the planner may take.
    """

    reason = "the accuracy budget needs it"

    def __init__(self, budget: Budget, evaluator: Evaluator, best: Plan) -> None:
        self._budget, self._evaluator = budget, evaluator
        if not (reached := self.measure(best)).meets(budget, surely=False):
            raise QuantizeError(_unmet(budget, reached))
        if budget.min_sqnr is not None:
            higher = Budget(**{x.name: getattr(budget, x.name) for x in fields(Budget)})
            higher = replace(higher, min_sqnr=budget.min_sqnr + _MARGIN_DB)
            self._budget = higher if reached.meets(higher, surely=True) else budget
        self._surely = reached.meets(budget, surely=True)

    def measure(self, plan: Plan) -> BudgetResult:
        return measure_budget(plan, self._budget, self._evaluator)

    def is_met(self, plan: Plan) -> bool:
        # With too few samples to be sure of any plan, the measured figure is the best guide.
        return self.measure(plan).meets(self._budget, self._surely)


def _unmet(budget: Budget, best: BudgetResult) -> str:
    found = ", ".join(f"{best.figures[x]:.4g} for {x} {y:g}" for x, y in budget.goals.items())
    return (
        f"The budget cannot be met, even with every layer in float. The best on {best.samples} "
        f"samples was {found}. Ask for less."
    )
