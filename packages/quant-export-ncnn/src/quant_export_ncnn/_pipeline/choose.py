"""From the first plan to the one that ships: the search, and then the layers to leave float."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._data.fitting import Sample
from .._data.shelf import Shelf
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge
from .._measure.timing import Times
from .._model.device import Device
from .._options import EFFORTS, Budget, Options
from .._report.schema import BudgetEntry, SearchStep
from .._scales.source import Scales, ScaleSource
from .._search.budget import Reached, meet, reached_by
from .._search.fitting import Fitter
from .._search.precision import Precision, fastest, select_precision
from .._search.sparing import spare
from .._search.steps import search
from .._support.events import Events
from .._tasks.detect import Detect
from .splits import Splits

_RANKING_SAMPLES = 12  # Where the layers' order decides anything, it needs steadier figures.


@dataclass(frozen=True)
class Chosen:
    """Attributes:
    ranking: The samples that each layer was measured on.
    times: Of each layer, if the choice needed them.
    """

    plan: Plan
    steps: list[SearchStep]
    precision: Precision
    ranking: Sequence[Sample]
    times: Mapping[str, Times] | None
    budget: list[BudgetEntry]


def choose(
    plan: Plan,
    scales: Scales,
    source: ScaleSource,
    judge: Judge,
    splits: Splits,
    shelf: Shelf,
    options: Options,
    events: Events,
) -> Chosen:
    conversion, budget, steps = judge.conversion, options.budget, list[SearchStep]()
    if splits.fit:
        layers = [layer for layer in conversion.model.graph if layer.name in plan.int8]
        fitter = Fitter(conversion, layers, splits.fit, Device(options.device, events.warn), events)
        plan, steps = search(plan, fitter, Evaluator(judge, splits.validation, shelf), options)

    events.stage("Checking each layer")
    spares = source.allows_search and isinstance(judge.task, Detect)
    ranks = budget.goals or (spares and options.effort != "fast")
    ranking = splits.validation[
        : _RANKING_SAMPLES if ranks else EFFORTS[options.effort].layer_samples
    ]
    roundings = scales.asked.roundings if scales.asked else {}
    precision = select_precision(judge, plan, splits.validation, len(ranking), roundings)
    plan, times = precision.plan, None
    if options.prefer == "speed":
        plan, times = fastest(conversion, precision, ranking[0])
    if spares:
        plan = spare(Evaluator(judge, splits.validation, shelf), plan, precision.sensitivity)
    if not budget.goals:
        return Chosen(plan, steps, precision, ranking, times, [])

    events.stage("Meeting the budget")
    evaluator = Evaluator(judge, splits.budget, shelf)
    plan, reached = meet(budget, evaluator, plan, precision.sensitivity, events)
    on_test = None
    if not splits.test_used_for and isinstance(splits.test, Sequence):
        on_test = reached_by(plan, budget, Evaluator(judge, splits.test, shelf))
    entries = _entries(budget, reached, on_test, len(splits.budget))
    return Chosen(plan, steps, precision, ranking, times, entries)


def _entries(
    budget: Budget, reached: Reached, on_test: Reached | None, samples: int
) -> list[BudgetEntry]:
    return [
        BudgetEntry(
            option=name,
            least=bound,
            reached=reached.figures[name],
            on_test=on_test.figures[name] if on_test else None,
            met=on_test is None or on_test.keeps_its_boxes,
            samples=samples,
        )
        for name, bound in budget.goals.items()
    ]
