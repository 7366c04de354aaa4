"""The stages of `quantize`, in order."""

import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import cast

from quant_observers import get_qconfig

from . import _report, _reporting
from ._conversion import Conversion, convert
from ._data import made_up
from ._data.dataset import Data, Dataset
from ._data.fitting import Sample
from ._data.ncnn_calls import ncnn_calls
from ._data.preprocess import PhotoOptions, Preprocess, plan_preprocess
from ._data.survey import Survey
from ._errors import QuantizeError, file_errors
from ._events import Events
from ._int8.adopt import Adoption, adopt
from ._int8.calibrate import calibrate
from ._int8.lower import lower
from ._int8.plan import Plan, make_plan
from ._int8.probe import probe
from ._int8.selection import float_reasons
from ._int8.table import make_table
from ._interface import Input
from ._ncnn.files import write_graph
from ._onnx.reference import Reference
from ._onnx.signature import ShapeOption
from ._onnx.source import Source, load_source
from ._output import publish, require_writable
from ._runtime.client import Runtime
from ._verify import score_outputs, time_models

FILES = ("model.param", "model.bin", "model.table", "float.param", "float.bin", _report.FILE_NAME)
_FLOAT_CHECK_SAMPLES = 4
_LAYER_SAMPLES = 4
_POOR_SQNR_DB = 10.0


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
    exported: str | None = None


def run_job(job: Job, events: Events) -> _report.Report:
    with file_errors():
        require_writable(job.out, FILES, "--out")
        with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name, Runtime() as runtime:
            report = _build(job, runtime, Path(name), events)
            _report.write_report(report, Path(name))
            publish([Path(name, file) for file in FILES], job.out)
    return report


class _Recipe:
    """The preprocessing, planned when the first photo needs it."""

    def __init__(self, options: PhotoOptions, inputs: Sequence[Input], events: Events) -> None:
        self._arguments = options, inputs, events.warn
        self.planned: Preprocess | None = None

    def __call__(self) -> Preprocess:
        self.planned = self.planned or plan_preprocess(*self._arguments)
        return self.planned


def _build(job: Job, runtime: Runtime, folder: Path, events: Events) -> _report.Report:
    events.stage("Reading the model and data")
    source = load_source(job.model, job.shape, folder)
    source = replace(source, path=Path(job.exported or job.model))
    signature = source.signature
    recipe = _Recipe(job.photos, signature.inputs, events)
    data = _dataset(job, source, recipe, events)
    first, samples = _peek(data, _FLOAT_CHECK_SAMPLES)
    judged, judged_samples = data, None
    if job.eval_data is not None and job.data is not None:
        judged = Dataset(job.eval_data, signature.inputs, recipe, events.warn, "eval_data")
        _, judged_samples = _peek(judged, 1)
    if not recipe.planned and (unused := job.photos.given()):
        raise QuantizeError(
            f"{data.title} holds arrays, which go to the model as they are, and "
            f"{', '.join(unused)} would apply only to photos. Drop that, or give photos."
        )

    events.stage("Converting to float ncnn")
    conversion = convert(runtime, source, first, folder / "float.param", events)
    model = conversion.model

    events.stage("Taking the model's scales" if source.requests else "Calibrating", data.total)
    survey = Survey(signature.inputs)
    samples = survey.watching(events.count(samples))
    if source.requests:
        adoption = adopt(model, source.requests, float_reasons(model, job.keep_float))
        deque(samples, maxlen=0)
    else:
        adoption = Adoption(_plan(conversion, job.keep_float, samples))
        survey.require_variety(data.title)
    plan = adoption.plan

    events.stage("Checking each layer")
    layer_samples = survey.kept[:_LAYER_SAMPLES]
    runtime.restart()
    findings = probe(runtime, model, plan, layer_samples, folder, adoption.roundings)
    for name, finding in findings.items():
        if finding.miscomputed:
            plan.keep_float(name, "ncnn's int8 kernel gave a wrong result for it on this CPU")
    if source.requests:
        adoption.account_for(model, source.requests, bool(job.exported), events.warn)
    int8_param = write_graph(lower(model.graph, plan.int8), folder / "model.param")
    table = make_table(model.graph, plan)
    (folder / "model.table").write_bytes(table.text.encode())

    events.stage("Verifying in ncnn", judged.total if judged_samples else len(survey.kept))
    runtime.restart()
    verified = events.count(conversion.checking(judged_samples or survey.kept))
    simulation = Reference(runtime, source, source.simulation) if source.simulation else None
    scores = score_outputs(runtime, model, conversion.net, int8_param, verified, simulation)

    events.stage("Timing")
    runtime.restart()
    float_seconds, int8_seconds = time_models(runtime, model, int8_param, survey.kept[0])

    outputs = _reporting.output_entries(signature, conversion, scores)
    _warn_of_poor_results(conversion, plan, [] if data.title == made_up.TITLE else outputs, events)
    for output in outputs:
        if (figure := output["qdq_sqnr_db"]) is not None and figure < _POOR_SQNR_DB:
            events.warn(
                f"On {judged.title}, the output {output['onnx_name']!r} has an SQNR of only "
                f"{figure:.1f} dB against the Q/DQ model. Check it on real samples (--eval-data)."
            )
    return _report.Report(
        format=_report.FORMAT,
        version=_report.VERSION,
        packages={name: version(name) for name in ("quant-export-ncnn", "ncnn", "pnnx")},
        model=str(source.path),
        inputs=_reporting.input_entries(signature, conversion, survey),
        outputs=outputs,
        preprocessing=cast(_report.Preprocessing, asdict(recipe.planned))
        if recipe.planned
        else None,
        ncnn_calls=ncnn_calls(recipe.planned) if recipe.planned else None,
        calibration=None if source.requests else {"data": data.title, "samples": survey.count},
        qdq={"unrounded": source.requests.elsewhere} if source.requests else None,
        float_check={
            "samples": conversion.checked,
            "worst_sqnr_db": _reporting.decibels(conversion.worst_sqnr_db),
        },
        verification={
            "data": judged.title,
            "samples": scores["out0"].samples,
            "used_in_calibration": judged is data and not source.requests,
            "layer_samples": len(layer_samples),
        },
        size={
            "float_bytes": (folder / "float.bin").stat().st_size,
            "int8_bytes": (folder / "model.bin").stat().st_size,
        },
        layers=_reporting.layer_entries(model, plan, findings, table, adoption.differences),
        warnings=list(events.warnings),
        timing={"float_ms": 1000 * float_seconds, "int8_ms": 1000 * int8_seconds},
    )


def _dataset(job: Job, source: Source, recipe: _Recipe, events: Events) -> Dataset:
    inputs, data, title = source.signature.inputs, job.data, "data"
    if data is None and not source.requests:
        raise QuantizeError(
            f"{source.path} is a float model, so its scales must be calibrated. Give --data, with "
            "a hundred samples like those that it will see."
        )
    if data is None and job.eval_data is not None:
        data, title = job.eval_data, "eval_data"
    if data is None:
        if job.photos.given():
            recipe()  # For the report, and for `run`.
        ranges = source.requests.input_ranges if source.requests else {}
        data, title = made_up.made_up(inputs, ranges), made_up.TITLE
    return Dataset(data, inputs, recipe, events.warn, title)


def _peek(data: Dataset, count: int) -> tuple[list[Sample], Iterator[Sample]]:
    """The first samples, which shows most faults of the data early; and all of them."""
    rest = iter(data)
    first = list(itertools.islice(rest, count))
    return first, itertools.chain(first, rest)


def _plan(conversion: Conversion, keep_float: Sequence[str], samples: Iterable[Sample]) -> Plan:
    model, qconfig = conversion.model, get_qconfig("ncnn")
    reasons = float_reasons(model, keep_float)
    layers = [x for x in model.graph if x.name in model.origins and x.name not in reasons]
    steps = calibrate(model, conversion.net, layers, conversion.checking(samples), qconfig)
    return make_plan(model.graph, reasons, steps, qconfig)


def _warn_of_poor_results(
    conversion: Conversion, plan: Plan, outputs: list[_report.OutputEntry], events: Events
) -> None:
    if not plan.int8:
        events.warn("No layer became int8: the written model is the float one.")
    for output in outputs:
        if output["onnx_name"] in conversion.unproven:
            events.warn(
                f"The output {output['onnx_name']!r} is about zero on all {conversion.checked} "
                "samples compared with ONNX Runtime, so its conversion is unproven. Use samples "
                "that the model responds to."
            )
        elif output["sqnr_db"] < _POOR_SQNR_DB:
            events.warn(
                f"The output {output['onnx_name']!r} has an SQNR of only "
                f"{output['sqnr_db']:.1f} dB, so the int8 model is probably not usable. "
                "Check the preprocessing, then try --keep-float on the worst layers."
            )
