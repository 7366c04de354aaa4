"""The stages from the float ncnn model on. Each returns a value, and changes nothing before it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from .._inputs.job import Job
from .._inputs.splits import Splits
from .._int8.flow import destinations
from .._int8.lower import lower
from .._int8.plan import Plan
from .._int8.selection import empty_plan
from .._int8.table import make_table
from .._measure.device import Pair, measure_there
from .._measure.fp16 import fp16_warning
from .._measure.judge import Judge
from .._measure.sensitivity import accumulated_error
from .._measure.surprises import range_warning, resizing_cost
from .._measure.timing import Times, time_layers, time_models
from .._measure.verify import verify
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._model.parallel import one_torch_thread
from .._model.sqnr import Meter
from .._ncnn.files import write_graph
from .._ncnn.table import format_table
from .._options import EFFORTS, Options
from .._precision.trial import load_unfused
from .._report.schema import Calibration, DeviceEntry, Report, SearchStep
from .._runtime.engine import Net
from .._runtime.remote import connect
from .._scales.choose import choose_source
from .._scales.qdq import departures
from .._scales.source import Scales, ScaleSource
from .._support.events import Events
from .._targets.releases import greatest_need
from .choose import Chosen, choose
from .convert import Converted
from .judging import make_judge, pictures
from .report import Measured, Provenance, make_report
from .targeting import estimates, require_release

WHOLE_ROUNDS = 5
_DEVICE_SAMPLES = 16


@dataclass(frozen=True)
class Built:
    """Attributes:
    files: The written ones, by the names that they ship under.
    """

    model: FloatModel
    plan: Plan
    report: Report
    pictures: list[tuple[str, Image.Image]]
    files: Mapping[str, Path]


def build(
    job: Job,
    given: Converted,
    events: Events,
    restrict: Callable[[FloatModel, Plan], Plan] = lambda _, plan: plan,
) -> Built:
    """`restrict` may take from the first plan what another tool could not build."""
    options, frontend, intake = job.options, given.frontend, given.intake
    require_release(given.conversion.model, options)
    source = choose_source(frontend, job.table, options, events)
    with one_torch_thread():
        scales = _first_scales(job, given, source, events)
        conversion, model = scales.conversion, scales.conversion.model
        first = restrict(model, scales.plan)
        searches = source.allows_search and options.effort != "fast" and bool(first.int8)
        ranges = _input_ranges(given, model, first)
        splits = intake.split(conversion.check, source.fits_samples, searches, ranges)
        about = splits.validation, job.task, frontend.card, intake.sources
        judge, task = make_judge(conversion, *about)
        chosen = choose(first, scales, source, judge, splits, given.shelf, options, events)
        conversion, plan, asked = chosen.conversion, chosen.plan, scales.asked
        model, unrotated = conversion.model, model.graph
        differences = departures(asked, model, plan, job.exact, events.warn) if asked else {}
        accumulated, times = _measure_layers(conversion, chosen, options)

        lowered = lower(model.graph, plan)
        param = write_graph(lowered, model.param.with_name("model.param"))
        need, estimated = greatest_need(lowered, model.shapes), estimates(model, lowered)
        del lowered
        if doubt := fp16_warning(model, plan):
            events.warn(doubt)
        table = make_table(unrotated, plan, first, conversion.floats.model.origins)
        param.with_suffix(".table").write_bytes(format_table(table.rows).encode())
        engine, baseline = conversion.net.engine, conversion.floats.model.param
        shipped = engine.load_ncnn(param, "the int8 model")
        with engine.load_ncnn(baseline, "the float model") as timed:  # As users load it.
            whole = Times(*time_models(model, [timed, shipped], chosen.ranking[0], WHOLE_ROUNDS))

        events.stage("Verifying in ncnn", splits.test_size)
        if conversion.baseline:
            judge, task = make_judge(conversion.baseline, *about)
        verified = verify(judge, shipped, events.count(splits.test), frontend.simulation())
        usual, foreign = splits.validation[: len(splits.foreign.kept)], splits.foreign.kept
        if foreign and (
            doubt := range_warning(conversion, plan, usual, foreign, splits.test_title)
        ):
            events.warn(doubt)
        devices = _on_the_device(judge, (baseline, param), shipped, splits, options, events)
        recipe = intake.recipe.planned
        drawn = pictures(judge, shipped, verified.unlike, recipe)
        measured = Measured(
            title=frontend.title,
            inputs=frontend.inputs,
            conversion=conversion,
            plan=plan,
            params=(baseline, param),
            recipe=recipe,
            resizing_cost=resizing_cost(judge, recipe, chosen.ranking),
            judge=judge,
            task=task,
            score=verified.score,
            input_ranges=intake.summary.ranges,
            test_title=splits.test_title,
            test_used_for=splits.test_used_for,
            is_random=intake.is_random,
            layer_samples=len(chosen.ranking),
            sensitivity=chosen.precision.sensitivity,
            accumulated=accumulated,
            times=times,
            whole=whole,
            need=need,
            devices=devices,
        )
    provenance = Provenance(
        scales_from=source.name,
        packages=scales.packages,
        calibration=_calibration(scales, intake.title, chosen.steps, options),
        budget=chosen.budget,
        unrounded=asked.elsewhere if asked else None,
        differences=differences,
        kernels=chosen.precision.kernels,
        table=table,
        options=options,
        estimates=estimated,
    )
    files = {f"model{end}": param.with_suffix(end) for end in (".param", ".bin", ".table")}
    files |= {f"float{end}": baseline.with_suffix(end) for end in (".param", ".bin")}
    return Built(model, plan, make_report(measured, provenance, events), drawn, files)


def _first_scales(job: Job, given: Converted, source: ScaleSource, events: Events) -> Scales:
    conversion, intake = given.conversion, given.intake
    start = empty_plan(conversion.model, job.keep_float, job.options)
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
    if qdq := given.frontend.onnx and given.frontend.onnx.qdq:
        return qdq.input_ranges
    return {
        spec.name: plan.int8[reader.name].qparams.range
        for spec, port in zip(given.frontend.inputs, model.inputs, strict=True)
        for reader in destinations(model.graph, port.blob)
        if reader and reader.name in plan.int8
    }


def _measure_layers(
    conversion: Conversion, chosen: Chosen, options: Options
) -> tuple[dict[str, Meter], Mapping[str, Times]]:
    """The error that has accumulated at each layer, and its times."""
    model, engine, plan = conversion.model, conversion.net.engine, chosen.plan
    int8, rounds = chosen.precision.unfused, EFFORTS[options.effort].layer_samples
    if plan.names != chosen.precision.tried.names or plan.per_token:
        int8.unload()
        int8 = load_unfused(conversion, plan)
    with int8, engine.load_ncnn(model.param, "the float model") as floats:
        accumulated = accumulated_error(conversion, int8, chosen.ranking)
        conversion.net.unload()  # To make room for the one that is timed.
        sample = chosen.ranking[0]
        times = chosen.times or time_layers(
            model, floats, (floats, int8), plan.names, sample, rounds
        )
    engine.trim()
    return accumulated, times


def _on_the_device(
    judge: Judge,
    params: tuple[Path, Path],
    int8: Net,
    splits: Splits,
    options: Options,
    events: Events,
) -> list[DeviceEntry]:
    if options.on is None:
        return []
    conversion, is_kept = judge.conversion, isinstance(splits.test, Sequence)
    names = zip(conversion.model.outputs, conversion.check.reference.outputs, strict=True)
    pair = Pair(
        model=conversion.model,
        params=params,
        floats=conversion.net,
        int8=int8,
        names={port.blob: name for port, name in names},
        named=conversion.named,
        task=judge.task,
    )
    # Evaluation data is read only once, and the validation samples show as well if the two agree.
    samples = list(splits.test if is_kept else splits.validation)[:_DEVICE_SAMPLES]
    title = splits.test_title if is_kept else "the validation split"
    events.stage("Verifying there", len(samples))
    with connect(options) as remote:
        return [measure_there(remote, pair, events.count(samples), title)]


def _calibration(
    scales: Scales, data: str, steps: list[SearchStep], options: Options
) -> Calibration | None:
    if scales.samples is None:
        return None
    effort = options.effort if steps else "fast"
    return Calibration(
        data=data, samples=scales.samples, method=options.method, effort=effort, steps=steps
    )
