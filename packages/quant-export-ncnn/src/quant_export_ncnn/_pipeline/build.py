"""The stages from the float ncnn model on. Each returns a value, and changes nothing before it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from .._inputs.job import Job
from .._inputs.splits import DataReader, Splits
from .._int8.flow import destinations
from .._int8.lower import lower
from .._int8.plan import Plan
from .._int8.selection import empty_plan
from .._int8.table import make_table
from .._measure.device import Pair, measure_there
from .._measure.generation import run_free
from .._measure.judge import Judge
from .._measure.range_check import range_warning
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._model.parallel import one_torch_thread
from .._model.peaks import Peaks
from .._ncnn.files import write_graph
from .._ncnn.graph import Graph
from .._ncnn.table import format_table
from .._options import EFFORTS, Options
from .._precision.budget import budget_entries
from .._precision.cancellation import cancelling_layers
from .._precision.fp16 import float32_layers
from .._precision.trial import load_unfused
from .._report.schema import Calibration, DeviceEntry, Report, SearchStep
from .._runtime.engine import Net
from .._runtime.remote import connect
from .._scales.choose import choose_source
from .._scales.qdq import departures
from .._scales.source import Scales, ScaleSource
from .._support.events import Events
from .._targets.target import TARGETS
from .choose import Chooser, Chosen
from .comparison import compare_plans, three_plans
from .convert import OpenJob
from .judging import Material, make_judge
from .measure import Int8Model, LayerFigures, measure, measure_layers
from .report import Provenance, Subject, make_report
from .rewriting import with_less_work
from .targeting import estimates, require_release

_DEVICE_SAMPLES = 16
_RECORDED_SAMPLES = 16  # Enough for `verify` to know the calibration data again.


@dataclass(frozen=True)
class BuildResult:
    """The int8 model in a temporary folder, with its report.

    Attributes:
        files: The written ones, by the names that they ship under.
    """

    model: FloatModel
    plan: Plan
    report: Report
    pictures: list[tuple[str, Image.Image]]
    files: Mapping[str, Path]


def build(
    job: Job,
    given: OpenJob[Any],
    events: Events,
    restrict: Callable[[FloatModel, Plan], Plan] = lambda _, plan: plan,
) -> BuildResult:
    """Find the scales, choose each layer's form, and write and measure the model.

    `restrict` may take from the first plan what another tool could not build.
    """
    options, frontend, reader = job.options, given.frontend, given.reader
    require_release(given.conversion.model.graph, given.conversion.model, options)
    source = choose_source(frontend, options, job.data is not None, events)
    searches = source.allows_search and source.fits_samples and options.effort != "fast"
    # A decoder has no fixed ranges to search for, and its outliers are in the tokens.
    searches = searches and not reader.decoder
    with one_torch_thread():
        given = replace(
            given, conversion=with_less_work(given.conversion, reader.first, source, options)
        )
        scales = _first_scales(given, source, options, searches, events)
        conversion, model = scales.conversion, scales.conversion.model
        first = restrict(model, scales.plan)
        ranges = _input_ranges(given, model, first)
        splits = reader.split(conversion.check, source.fits_samples, searches, ranges)
        material = Material(
            samples=splits.validation,
            kept=reader.kept,
            photos=reader.photos,
            options=options,
            metadata=frontend.metadata,
            sources=reader.sources,
            states=model.decoder.side_outputs if model.decoder else [x.name for x in reader.states],
        )
        judge, task = make_judge(conversion, material)
        peaks = _measure_peaks(conversion, scales.peaks, splits)
        coarse = set() if splits.test.is_random else cancelling_layers(judge, splits.validation)
        first = replace(first, float32=float32_layers(model.graph, peaks, first, coarse))
        chosen = Chooser(
            scales=scales,
            source=source,
            splits=splits,
            states=list(material.states),
            store=given.store,
            options=options,
            events=events,
        ).choose(first, judge)
        conversion, plan, requested = chosen.judge.conversion, chosen.plan, scales.requested
        model = conversion.model
        in_float = coarse - plan.int8.keys()  # The sums of int8 are exact.
        plan = replace(plan, float32=float32_layers(model.graph, peaks, plan, in_float))
        differences = (
            departures(requested, model, plan, job.exact, events.warn) if requested else {}
        )
        layers = _measure_layers(chosen, options)
        plans = three_plans((judge, first), chosen.judge, plan, chosen.widest)
        comparison = compare_plans(plans, splits, given.store, TARGETS[options.target])

        floats, lowered = _safe_floats(model, peaks, plan, coarse), lower(model.graph, plan)
        need = require_release(lowered, model, options)
        estimated = estimates(model, floats, lowered)
        param = _write(model, lowered, "model.param")
        if unrounded := conversion.baseline:
            its_peaks = _measure_peaks(unrounded, None, splits)
            floats = _safe_floats(unrounded.model, its_peaks, plan, coarse)
        baseline = _write(conversion.floats.model, floats, "shipped-float.param")
        del floats, lowered
        table = make_table(model.graph, plan, first, conversion.floats.model.origins)
        param.with_suffix(".table").write_bytes(format_table(table.rows).encode())
        net = conversion.net.engine.load_ncnn(param, "the int8 model")

        events.stage("Verifying in ncnn", splits.test.size)
        if conversion.baseline:
            judge, task = make_judge(conversion.baseline, material)
        recipe, simulation = reader.recipe.planned, frontend.simulation()
        whole = measure(judge, net, splits.test, layers.samples, recipe, events, simulation)
        if model.decoder:
            held = whole.test.samples if isinstance(whole.test.samples, Sequence) else ()
            prompts = held or splits.range_check.kept or splits.validation
            times, measures = run_free(judge.conversion, param, prompts)
            whole = replace(whole, times=times or whole.times, further=measures)
        if others := splits.range_check.kept:
            usual = splits.validation[: len(others)]
            if warning := range_warning(conversion, plan, usual, others, splits.test.title):
                events.warn(warning)
        devices = _on_the_device(judge, (baseline, param), net, splits, options, events)
    provenance = Provenance(
        job=job,
        scales_from=source.name,
        packages=scales.packages,
        calibration=_calibration(scales, reader, chosen.steps, options),
        budget=budget_entries(options, chosen.budget, whole.judge, whole.score, splits.test),
        unrounded=requested.elsewhere if requested else None,
        differences=differences,
        kernels=chosen.kernels,
        table=table,
        estimates=estimated,
        comparison=comparison,
        devices=devices,
    )
    states = {state.input: state.name for state in reader.states}
    states |= model.decoder.all_caches if model.decoder else {}
    subject = Subject(
        frontend.title,
        frontend.inputs,
        reader.summary.ranges,
        reader.recipe.planned,
        task,
        baseline,
        states,
    )
    int8 = Int8Model(conversion, plan, param, net, need)
    report = make_report(subject, int8, layers, whole, provenance, events)
    files = {f"model{end}": param.with_suffix(end) for end in (".param", ".bin", ".table")}
    files |= {f"float{end}": baseline.with_suffix(end) for end in (".param", ".bin")}
    return BuildResult(model, plan, report, whole.pictures, files)


def _first_scales(
    given: OpenJob[Any], source: ScaleSource, options: Options, searches: bool, events: Events
) -> Scales:
    conversion, reader = given.conversion, given.reader
    start = empty_plan(conversion.model, options)
    events.stage("Calibrating" if source.fits_samples else "Taking the given scales", reader.total)
    validates = searches and options.has_free_ranges
    samples = reader.stream(conversion.check, source.fits_samples, validates)
    scales = source.scales(conversion, start, samples)
    deque(samples, maxlen=0)  # Given scales leave them unread.
    conversion.check.reference.unload()
    conversion.net.engine.trim()
    return scales


def _measure_peaks(conversion: Conversion, peaks: Peaks | None, splits: Splits) -> dict[str, float]:
    """The peak of each blob, on the samples that `peaks` has seen and on all that are at hand."""
    peaks = peaks or Peaks(conversion.model)
    held = splits.test.samples if isinstance(splits.test.samples, Sequence) else ()
    peaks.add(conversion, chain(conversion.check.extremes, splits.validation, held))
    return peaks.by_blob()


def _safe_floats(
    model: FloatModel, peaks: Mapping[str, float], plan: Plan, cancelling: set[str]
) -> Graph:
    """The float model as it ships, which is safe in fp16 too."""
    float32 = float32_layers(model.graph, peaks, Plan(), cancelling)
    return lower(model.graph, Plan(float32=float32, float_gemm=plan.float_gemm))


def _write(model: FloatModel, graph: Graph, name: str) -> Path:
    return write_graph(Graph([*graph, *model.box_layers]), model.param.with_name(name))


def _input_ranges(
    given: OpenJob[Any], model: FloatModel, plan: Plan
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


def _measure_layers(chosen: Chosen, options: Options) -> LayerFigures:
    conversion, plan = chosen.judge.conversion, chosen.plan
    unfused, rounds = load_unfused(conversion, plan), EFFORTS[options.effort].layer_samples
    found = measure_layers(
        conversion, unfused, plan.names, chosen.ranking, chosen.sensitivity, rounds
    )
    return replace(found, times=chosen.times or found.times)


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
    conversion, is_kept = judge.conversion, isinstance(splits.test.samples, Sequence)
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
    samples = list(splits.test.samples if is_kept else splits.validation)[:_DEVICE_SAMPLES]
    title = splits.test.title if is_kept else "the validation split"
    events.stage("Verifying there", len(samples))
    with connect(options) as remote:
        return [measure_there(remote, pair, events.count(samples), title)]


def _calibration(
    scales: Scales, reader: DataReader, steps: list[SearchStep], options: Options
) -> Calibration | None:
    if scales.samples is None:
        return None
    effort = options.effort if steps else "fast"
    return Calibration(
        data=reader.title,
        samples=scales.samples + reader.withheld,
        method=options.method,
        effort=effort,
        steps=steps,
        checksums=[sample.checksum for sample in reader.kept[:_RECORDED_SAMPLES]],
    )
