"""The stages from the float ncnn model on. Each returns a value, and changes nothing before it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._int8.flow import destinations
from .._int8.lower import lower
from .._int8.plan import Plan
from .._int8.selection import empty_plan
from .._int8.table import make_table
from .._measure.evaluator import Evaluator
from .._measure.outputs import score_outputs
from .._measure.sensitivity import accumulated_error
from .._measure.timing import Times, time_layers, time_models
from .._model.conversion import Conversion
from .._model.device import Device
from .._model.float_model import FloatModel
from .._model.parallel import one_torch_thread
from .._ncnn.files import write_graph
from .._ncnn.table import format_table
from .._options import EFFORTS, Options
from .._report.schema import BudgetEntry, Calibration, Report, SearchStep
from .._runtime.engine import Net
from .._scales.choose import choose_source
from .._scales.qdq import departures
from .._scales.source import Scales, ScaleSource
from .._search.budget import budget_figures, meet
from .._search.fitting import Fitter
from .._search.precision import Precision, fastest, load_unfused, select_precision
from .._search.steps import search
from .._support.events import Events
from .convert import Converted
from .job import Job
from .report import Measured, Provenance, make_report
from .splits import Splits

_BUDGET_LAYER_SAMPLES = 12  # A budget ranks the layers, and so needs steadier figures.
WHOLE_ROUNDS = 5


@dataclass(frozen=True)
class Built:
    """Attributes:
    files: The written ones, by the names that they ship under.
    """

    model: FloatModel
    plan: Plan
    report: Report
    files: Mapping[str, Path]


def build(
    job: Job,
    given: Converted,
    events: Events,
    restrict: Callable[[FloatModel, Plan], Plan] = lambda _, plan: plan,
) -> Built:
    """`restrict` may take from the first plan what another tool could not build."""
    options, intake = job.options, given.intake
    source = choose_source(given.frontend, job.table, options, events)
    with one_torch_thread():
        scales = _first_scales(job, given, source, events)
        conversion, model = scales.conversion, scales.conversion.model
        first = restrict(model, scales.plan)
        searches = source.allows_search and options.effort != "fast" and bool(first.int8)
        ranges = _input_ranges(given, model, first)
        splits = intake.split(conversion.check, source.fits_samples, searches, ranges)
        searched, steps = _search(conversion, first, splits, given, options, events)

        events.stage("Checking each layer")
        rounds = EFFORTS[options.effort].layer_samples
        ranking = splits.validation[: _BUDGET_LAYER_SAMPLES if options.budget.goals else rounds]
        roundings = scales.asked.roundings if scales.asked else {}
        precision = select_precision(
            conversion, searched, splits.validation, len(ranking), roundings
        )
        floats = conversion.net.engine.load_ncnn(model.param, "the float model")  # As users do.
        plan, times = precision.plan, None
        if options.prefer == "speed":
            plan, times = fastest(conversion, precision, floats, ranking[0])
        plan, budget = _meet_budget(conversion, plan, precision, splits, given, options, events)
        asked = scales.asked
        differences = departures(asked, model, plan, job.exact, events.warn) if asked else {}

        with _unfused(conversion, plan, precision) as int8:
            accumulated = accumulated_error(conversion, int8, ranking)
            conversion.net.unload()  # To make room for the one that is timed.
            times = times or time_layers(model, (floats, int8), plan.names, ranking[0], rounds)
        floats.engine.trim()
        param = write_graph(lower(model.graph, plan), model.param.with_name("model.param"))
        table = make_table(model.graph, plan, first, conversion.floats.model.origins)
        param.with_suffix(".table").write_bytes(format_table(table.rows).encode())

        shipped = floats.engine.load_ncnn(param, "the int8 model")
        floats.unload()
        baseline = conversion.floats.model.param
        with shipped.engine.load_ncnn(baseline, "the float model") as timed:
            whole = Times(*time_models(model, [timed, shipped], ranking[0], WHOLE_ROUNDS))
        events.stage("Verifying in ncnn", splits.test_size)
        test, simulation = events.count(splits.test), given.frontend.simulation()
        measured = Measured(
            title=given.frontend.title,
            inputs=given.frontend.inputs,
            conversion=conversion,
            plan=plan,
            params=(baseline, param),
            recipe=intake.recipe.planned,
            scores=score_outputs(conversion.floats, shipped, test, simulation),
            input_ranges=intake.summary.ranges,
            test_title=splits.test_title,
            test_used_for=splits.test_used_for,
            is_random=intake.is_random,
            layer_samples=len(ranking),
            sensitivity=precision.sensitivity,
            accumulated=accumulated,
            times=times,
            whole=whole,
        )
    provenance = Provenance(
        scales_from=source.name,
        packages=scales.packages,
        calibration=_calibration(scales, intake.title, steps, options),
        budget=budget,
        unrounded=asked.elsewhere if asked else None,
        differences=differences,
        kernels=precision.kernels,
        table=table,
    )
    files = {f"model{end}": param.with_suffix(end) for end in (".param", ".bin", ".table")}
    files |= {f"float{end}": baseline.with_suffix(end) for end in (".param", ".bin")}
    return Built(model, plan, make_report(measured, provenance, events), files)


def _first_scales(job: Job, given: Converted, source: ScaleSource, events: Events) -> Scales:
    conversion, intake = given.conversion, given.intake
    start = empty_plan(conversion.model, job.keep_float)
    events.stage("Calibrating" if source.fits_samples else "Taking the given scales", intake.total)
    samples = intake.stream(conversion.check, source.fits_samples)
    scales = source.scales(conversion, start, samples)
    deque(samples, maxlen=0)  # Given scales leave them unread.
    conversion.net.engine.trim()
    return scales


def _input_ranges(
    given: Converted, model: FloatModel, plan: Plan
) -> dict[str, tuple[float, float]]:
    """What int8 covers of each input, by name."""
    qdq = given.frontend.onnx and given.frontend.onnx.qdq
    return (
        qdq.input_ranges
        if qdq
        else {
            spec.name: plan.int8[reader.name].qparams.range
            for spec, port in zip(given.frontend.inputs, model.inputs, strict=True)
            for reader in destinations(model.graph, port.blob)
            if reader and reader.name in plan.int8
        }
    )


def _search(
    conversion: Conversion,
    plan: Plan,
    splits: Splits,
    given: Converted,
    options: Options,
    events: Events,
) -> tuple[Plan, list[SearchStep]]:
    if not splits.fit:
        return plan, []
    layers = [layer for layer in conversion.model.graph if layer.name in plan.int8]
    fitter = Fitter(conversion, layers, splits.fit, Device(options.device, events.warn), events)
    return search(plan, fitter, Evaluator(conversion, splits.validation, given.shelf), options)


def _meet_budget(
    conversion: Conversion,
    plan: Plan,
    precision: Precision,
    splits: Splits,
    given: Converted,
    options: Options,
    events: Events,
) -> tuple[Plan, list[BudgetEntry]]:
    if not (budget := options.budget).goals:
        return plan, []
    events.stage("Meeting the budget")
    evaluator = Evaluator(conversion, splits.budget, given.shelf)
    plan, reached = meet(budget, evaluator, plan, precision.sensitivity, events)
    on_test: Mapping[str, float] = {}
    if not splits.test_used_for and isinstance(splits.test, Sequence):
        on_test = budget_figures(budget, Evaluator(conversion, splits.test, given.shelf), plan)
    return plan, [
        BudgetEntry(
            option=name,
            least=least,
            reached=reached[name],
            on_test=on_test.get(name),
            samples=len(splits.budget),
        )
        for name, least in budget.goals.items()
    ]


def _unfused(conversion: Conversion, plan: Plan, precision: Precision) -> Net:
    if plan.names == precision.tried.names:
        return precision.unfused
    precision.unfused.unload()
    return load_unfused(conversion, plan)


def _calibration(
    scales: Scales, data: str, steps: list[SearchStep], options: Options
) -> Calibration | None:
    if scales.samples is None:
        return None
    effort = options.effort if steps else "fast"
    return Calibration(
        data=data, samples=scales.samples, method=options.method, effort=effort, steps=steps
    )
