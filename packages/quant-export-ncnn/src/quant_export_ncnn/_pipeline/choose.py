"""From the first plan to the one that ships: the search, and then the layers to leave float."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from .._data.fitting import Sample
from .._data.reservoir import within
from .._data.store import SampleStore
from .._inputs.splits import Splits
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge
from .._measure.timing import Times
from .._model.conversion import Conversion
from .._options import EFFORTS, Options
from .._precision.budget import BudgetResult, measure_budget, meet
from .._precision.detectors import float_sensitive_layers
from .._precision.forms import per_token, with_fastest_rows, with_half_floats
from .._precision.speed import fastest, least_work
from .._precision.trial import Precision, select_precision
from .._report.schema import SearchStep
from .._runtime.remote import connect
from .._scales.source import Scales, ScaleSource
from .._support.events import Events
from .._targets.releases import INT8, first_release
from .._targets.target import TARGETS
from .searching import search_plan

_RANKING_SAMPLES = 12  # Where the layers' order decides anything, it needs steadier figures.
_RANKING_BYTES = 2**24
_FORM_SAMPLES = 16


@dataclass(frozen=True)
class Choice:
    """The plan that ships, and what was learnt while choosing it.

    Attributes:
        conversion: The float model that the plan is for.
        ranking: The samples that each layer was measured on.
        times: Of each layer, if the choice needed them.
    """

    conversion: Conversion
    plan: Plan
    steps: list[SearchStep]
    precision: Precision
    ranking: Sequence[Sample]
    times: Mapping[str, Times] | None
    budget: BudgetResult | None


def choose(
    plan: Plan,
    scales: Scales,
    source: ScaleSource,
    judge: Judge,
    splits: Splits,
    store: SampleStore,
    options: Options,
    events: Events,
) -> Choice:
    conversion, budget, steps = judge.conversion, options, list[SearchStep]()
    model, target = conversion.model, TARGETS[options.target]
    by_costs = options.prefer == "speed" and target.unit is not None and options.on is None
    has_gemm = options.has(first_release("Gemm", INT8))
    may_use_gemm = source.allows_search and target.has_int8_gemm and has_gemm
    few = cache(lambda: Evaluator(judge, splits.validation[:_FORM_SAMPLES], store))
    if by_costs and splits.fit:  # So that the search is spent on the layers that will be int8.
        events.stage("Estimating the work")
        hoped = least_work(model, per_token(model.graph, plan) if may_use_gemm else plan, target)
        plan = replace(hoped, int8={name: plan.int8[name] for name in hoped.int8}, per_token=False)
    if splits.fit and plan.int8:
        found = search_plan(plan, source, judge, splits, store, options, events)
        judge, plan, steps = found.judge, found.plan, found.steps
        conversion, model = judge.conversion, judge.conversion.model

    events.stage("Checking each layer")
    spares = source.allows_search and bool(judge.task and judge.task.has_sensitive_layers)
    ranks = budget.goals or (spares and options.effort != "fast")
    count = _RANKING_SAMPLES if ranks else EFFORTS[options.effort].layer_samples
    ranking = within(splits.validation[:count], _RANKING_BYTES, count // 2)
    roundings = scales.requested.roundings if scales.requested else {}
    precision = select_precision(judge, plan, splits.validation, len(ranking), roundings, events)
    plan, times = precision.plan, None
    if may_use_gemm:
        plan = with_fastest_rows(model.graph, plan, few)
    if by_costs:
        plan = least_work(model, plan, target)
    elif options.prefer == "speed":
        plan, times = _by_the_clock(conversion, plan, ranking[0], options, events)
    if spares:
        plan = float_sensitive_layers(
            Evaluator(judge, splits.validation, store), plan, precision.sensitivity
        )
    if not budget.goals:
        plan = with_half_floats(model.graph, plan, few) if source.allows_search else plan
        return Choice(conversion, plan, steps, precision, ranking, times, None)

    events.stage("Meeting the budget")
    evaluator = Evaluator(judge, splits.budget, store)
    plan, reached = meet(budget, evaluator, plan, precision.sensitivity, events)
    if source.allows_search and (halved := with_half_floats(model.graph, plan, few)) is not plan:
        still = measure_budget(halved, budget, evaluator)
        if still.meets(budget, surely=reached.meets(budget, surely=True)):
            plan, reached = halved, still
    if budget.metric and not splits.test.used_for and isinstance(splits.test.samples, Sequence):
        on_test = measure_budget(plan, budget, Evaluator(judge, splits.test.samples, store))
        reached = replace(reached, metric_on_test=on_test.figures["min_metric"])
    return Choice(conversion, plan, steps, precision, ranking, times, reached)


def _by_the_clock(
    conversion: Conversion, plan: Plan, sample: Sample, options: Options, events: Events
) -> tuple[Plan, Mapping[str, Times] | None]:
    """The fastest plan by measurement, and the layers' times if they are this CPU's."""
    if options.on is not None:
        events.stage("Timing the layers there")
        with connect(options) as remote:
            return fastest(conversion, plan, sample, remote)[0], None
    if options.target == "vulkan":
        events.warn(
            "We have no costs for a GPU, so --prefer speed went by this CPU. To go by the GPU's "
            "own times, add --on."
        )
    return fastest(conversion, plan, sample)
