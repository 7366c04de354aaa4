"""The written model beside the two that it stands between: fp16, and int8 in every layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._data.states import Loop
from .._data.store import SampleStore
from .._inputs.splits import Splits
from .._int8.lower import lower
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge, Score
from .._ncnn.files import stored_size
from .._report.schema import ALL_INT8, FP16, WRITTEN, Alternative, Comparison, reported_db
from .._targets.target import DEVICES, TARGETS, Target
from .._targets.work import by_layer, estimate

_MOST_SAMPLES, _MOST_TOKENS = 32, 1024


def compare_plans(
    plans: Mapping[str, tuple[Judge, Plan]], splits: Splits, store: SampleStore, target: Target
) -> Comparison:
    """`plans` has each one's float model in its judge."""
    test = splits.test
    is_kept = isinstance(test.samples, Sequence)  # Evaluation data is read only once.
    samples = test.samples if isinstance(test.samples, Sequence) else splits.validation
    samples = samples.shortened() if isinstance(samples, Loop) else samples[:_MOST_SAMPLES]
    judges = {id(judge): judge for judge, _ in plans.values()}
    if decoder := plans[WRITTEN][0].conversion.model.decoder:
        samples = decoder.within(samples, _MOST_TOKENS)
    evaluators = {key: Evaluator(judge, samples, store) for key, judge in judges.items()}
    for judge in judges.values():
        judge.conversion.make_room()
    return Comparison(
        data=test.title if is_kept else "the validation split",
        samples=len(samples),
        target=target.planned_for[0].name,
        models=[
            _alternative(name, plan, evaluators[id(judge)], target, test.is_random)
            for name, (judge, plan) in plans.items()
        ],
    )


def three_plans(
    first: tuple[Judge, Plan], judge: Judge, plan: Plan, widest: Plan
) -> dict[str, tuple[Judge, Plan]]:
    """The plans to compare. `first` is the calibrated one, and `widest` the searched one."""
    names = frozenset(judge.conversion.model.origins)
    halves = Plan(halves=names, float32=plan.float32, float_gemm=plan.float_gemm)
    plans = {FP16: (judge, halves), WRITTEN: (judge, plan)}
    if judge is not first[0]:  # The search has changed the float model.
        return plans | {ALL_INT8: first}
    every = replace(
        widest, int8={**first[1].int8, **widest.int8}, halves=names, float32=plan.float32
    )
    return plans | {ALL_INT8: (judge, every)} if every.names else plans


def _alternative(
    name: str, plan: Plan, evaluator: Evaluator, target: Target, is_random: bool
) -> Alternative:
    model = evaluator.conversion.model
    graph, shapes = lower(model.graph, plan), by_layer(model.graph, model.shapes)
    names = *(x.name for x in target.planned_for), *target.must_gain_on
    works = {name: estimate(graph, shapes, TARGETS[name]) for name in names}
    milliseconds = {
        x.name: float(f"{(work.in_float * x.float_ns + work.in_int8 * x.int8_ns) / 1e6:.3g}")
        for x in DEVICES
        # A decoder's step waits for memory, which instructions do not show.
        if (work := works.get(x.target)) and not model.decoder
    }
    found = scored(name, evaluator.judge, evaluator.score(plan), stored_size(graph), is_random)
    return {**found, "work": round(works[names[0]].total), "milliseconds": milliseconds}


def scored(
    name: str, judge: Judge, score: Score, size: int, is_random: bool = False
) -> Alternative:
    """A model's accuracy and size, without estimates."""
    task = None if is_random else judge.task
    measures = task.measures(score.records, thorough=False) if task else []
    return Alternative(
        name=name,
        sqnr_db=reported_db(score.parts.db),
        measure=next((x for x in measures if x["grades"]), None),
        bytes=size,
        work=None,
        milliseconds={},
    )
