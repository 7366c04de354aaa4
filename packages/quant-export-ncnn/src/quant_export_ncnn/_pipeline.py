"""The stages of `quantize`, in order."""

import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quant_observers import get_qconfig

from . import _report, _reporting
from ._advice import MADE_UP, POOR_DB
from ._choice import Choice, Wishes
from ._conversion import Conversion, convert
from ._data.dataset import Data, Dataset
from ._data.fitting import Sample
from ._data.made_up import made_up
from ._data.preprocess import PhotoOptions, Recipe
from ._data.survey import Survey
from ._errors import QuantizeError, file_errors
from ._events import Events
from ._html.page import write_page
from ._int8.adopt import Adoption, adopt
from ._int8.calibrate import calibrate
from ._int8.lower import lower
from ._int8.plan import Plan, make_plan
from ._int8.selection import float_reasons
from ._int8.table import make_table
from ._ncnn.files import write_graph
from ._ncnn.weighted import STATIC_INT8
from ._onnx.reference import Reference
from ._onnx.signature import ShapeOption
from ._onnx.source import Source, load_source
from ._output import publish, require_writable
from ._runtime.client import Runtime
from ._search.bench import Outputs
from ._search.steps import EFFORTS
from ._verify import score_outputs, time_models

FILES = (
    *("model.param", "model.bin", "model.table", "float.param", "float.bin"),
    *(_report.FILE_NAME, _report.PAGE_NAME),
)
_FLOAT_CHECK_SAMPLES = 4


@dataclass(frozen=True, kw_only=True)
class Job:
    """Attributes:
    data: It may be None for a Q/DQ model.
    exported: What to call a PyTorch model, which must ship just as it was simulated.
    """

    model: Path
    data: Data | None
    eval_data: Data | None
    out: Path
    photos: PhotoOptions
    shape: ShapeOption | None
    keep_float: Sequence[str]
    wishes: Wishes = field(default_factory=Wishes)
    exported: str | None = None


def run_job(job: Job, events: Events) -> _report.Report:
    with file_errors():
        require_writable(job.out, FILES, "--out")
        with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name, Runtime() as runtime:
            report = _build(job, runtime, Path(name), events)
            _report.write_report(report, Path(name))
            write_page(report, Path(name))
            publish([Path(name, file) for file in FILES], job.out)
    return report


def _build(job: Job, runtime: Runtime, folder: Path, events: Events) -> _report.Report:
    events.stage("Reading the model and data")
    source = load_source(job.model, job.shape, folder)
    source = replace(source, path=Path(job.exported or job.model))
    signature, wishes = source.signature, job.wishes
    recipe = Recipe(job.photos, signature.inputs, events.warn)
    data = _dataset(job, source, recipe, events)
    first, samples = _peek(data, _FLOAT_CHECK_SAMPLES)
    judged = data
    judged_samples: Iterable[Sample] = ()
    if job.eval_data is not None and job.data is not None:
        judged = Dataset(job.eval_data, signature.inputs, recipe, events.warn, "eval_data")
        _, judged_samples = _peek(judged, 1)
    recipe.require_used(data.title)

    events.stage("Converting to float ncnn")
    conversion = convert(runtime, source, first, folder / "float.param", events)
    model = conversion.model

    events.stage("Taking the model's scales" if source.requests else "Calibrating", data.total)
    effort = EFFORTS["fast" if source.requests else wishes.effort]
    survey = Survey(signature.inputs, effort.samples, effort.sample_bytes)
    samples = survey.watching(events.count(samples))
    if source.requests:
        adoption = adopt(model, source.requests, float_reasons(model, job.keep_float))
        deque(conversion.checking(samples), maxlen=0)
    else:
        adoption = Adoption(_plan(conversion, job.keep_float, samples))
        survey.require_variety(data.title)

    choice = Choice(runtime, model, adoption, survey.kept, folder, events)
    if not source.requests:
        choice.search(wishes)
    elif wishes.effort != "default":
        events.warn(f"--effort has no effect, since {source.path} brings its own scales.")
    held: list[Sample] = []
    if wishes.budget.goals and judged is not data:  # They are needed again and again.
        keeper = Survey(signature.inputs, EFFORTS["best"].samples, EFFORTS["best"].sample_bytes)
        deque(keeper.watching(conversion.checking(judged_samples)), maxlen=0)
        judged_samples = held = keeper.kept
    choice.settle(wishes, held, lambda outputs: _as_in_onnx(source, conversion, outputs))
    plain, adoption.plan = adoption.plan, choice.plan
    if source.requests:
        adoption.account_for(model, source.requests, bool(job.exported), events.warn)
    int8_param = write_graph(lower(model.graph, choice.plan), folder / "model.param")
    table = make_table(model.graph, choice.plan, plain)
    (folder / "model.table").write_bytes(table.text.encode())

    total = len(choice.set_aside) if judged is data else len(held) or judged.total
    events.stage("Verifying in ncnn", total)
    runtime.restart()
    verified = conversion.checking(choice.set_aside if judged is data else judged_samples)
    simulation = Reference(runtime, source, source.simulation) if source.simulation else None
    scores = score_outputs(
        runtime, model, conversion.net, int8_param, events.count(verified), simulation
    )

    events.stage("Timing")
    runtime.restart()
    report = _reporting.new_report(
        title=str(source.path),
        ports=(
            _reporting.input_entries(signature.inputs, conversion.input_shapes, model, survey),
            _reporting.output_entries(signature.outputs, conversion.output_shapes, model, scores),
        ),
        recipe=recipe.planned,
        verification={
            "data": judged.title,
            "samples": scores["out0"].samples,
            "used_in_calibration": judged is data and not source.requests,
            "layer_samples": choice.layer_samples,
        },
        params=(model.param, int8_param),
        seconds=time_models(runtime, model, int8_param, survey.kept[0]),
        layers=_reporting.layer_entries(model, choice.plan, choice.profiles),
        profiles=choice.profiles,
    )
    for entry in report["layers"]:
        name = entry["ncnn_name"]
        entry["table_difference"] = table.differences.get(name)
        entry["qdq_difference"] = adoption.differences.get(name)
        if name in choice.plan.int8:
            entry["qdq_sqnr_db"] = _reporting.measured(choice.findings[name].asked)
    if source.requests:
        report["qdq"] = {"unrounded": source.requests.elsewhere}
    else:
        report["calibration"] = {
            "data": data.title,
            "samples": survey.count,
            "effort": wishes.effort if choice.steps else "fast",
            "steps": choice.steps,
        }
    worst = _reporting.decibels(conversion.worst_sqnr_db)
    report["float_check"] = {"samples": conversion.checked, "worst_sqnr_db": worst}
    report["budget"] = choice.budget
    _warn_of_poor_results(conversion, choice.plan, report, events)
    report["warnings"] = list(events.warnings)
    return report


def _as_in_onnx(source: Source, conversion: Conversion, outputs: Outputs) -> dict[str, Any]:
    return {
        name: port.from_ncnn(outputs[port.blob], conversion.output_shapes[port.blob])
        for name, port in zip(source.signature.outputs, conversion.model.outputs, strict=True)
    }


def _dataset(job: Job, source: Source, recipe: Recipe, events: Events) -> Dataset:
    inputs, data, title = source.signature.inputs, job.data, "data"
    if data is None and not source.requests:
        raise QuantizeError(
            f"{source.path} is a float model, so its scales must be calibrated. Give --data, with "
            "a hundred samples like those that it will see."
        )
    if data is None and job.eval_data is not None:
        data, title = job.eval_data, "eval_data"
    if data is None:
        if goals := job.wishes.budget.goals:
            raise QuantizeError(f"{next(iter(goals))} needs real samples. Give --eval-data.")
        if job.photos.given():
            recipe()  # For the report, and for `run`.
        ranges = source.requests.input_ranges if source.requests else {}
        data, title = made_up(inputs, ranges), MADE_UP
    return Dataset(data, inputs, recipe, events.warn, title)


def _peek(data: Dataset, count: int) -> tuple[list[Sample], Iterator[Sample]]:
    """The first samples, which shows most faults of the data early; and all of them."""
    rest = iter(data)
    first = list(itertools.islice(rest, count))
    return first, itertools.chain(first, rest)


def _plan(conversion: Conversion, keep_float: Sequence[str], samples: Iterable[Sample]) -> Plan:
    model, qconfig = conversion.model, get_qconfig("ncnn")
    reasons = float_reasons(model, keep_float)
    layers = [x for x in model.graph if x.type in STATIC_INT8 and x.name not in reasons]
    steps = calibrate(model, conversion.net, layers, conversion.checking(samples), qconfig)
    return make_plan(model.graph, reasons, steps)


def _warn_of_poor_results(
    conversion: Conversion, plan: Plan, report: _report.Report, events: Events
) -> None:
    if not plan.names:
        events.warn("No layer became int8: the written model is the float one.")
    data = report["verification"]["data"]
    for output in report["outputs"]:
        if (figure := output["qdq_sqnr_db"]) is not None and figure < POOR_DB:
            events.warn(
                f"On {data}, the output {output['onnx_name']!r} has an SQNR of only {figure:.1f} "
                "dB against the Q/DQ model. Check it on real samples, with --eval-data."
            )
        if data == MADE_UP:
            continue
        if output["onnx_name"] in conversion.unproven:
            events.warn(
                f"The output {output['onnx_name']!r} is about zero on all {conversion.checked} "
                "samples compared with ONNX Runtime, so its conversion is unproven. Use samples "
                "that the model responds to."
            )
        elif output["sqnr_db"] < POOR_DB:
            events.warn(
                f"The output {output['onnx_name']!r} has an SQNR of only "
                f"{output['sqnr_db']:.1f} dB, so the int8 model is probably not usable. "
                "Check the preprocessing, then try --keep-float on the worst layers."
            )
