"""The report for a float and an int8 ncnn model that any tool made."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._data.dataset import Data, Dataset
from .._data.preprocess import PhotoOptions, Recipe
from .._data.reservoir import Survey
from .._errors import QuantizeError, file_errors
from .._frontends.ncnn import Original, load_graph, load_ncnn_source
from .._int8.plan import Int8Layer, Plan
from .._int8.qparams import InputGrid
from .._measure.outputs import score_outputs
from .._measure.sensitivity import Profiler
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.files import write_graph
from .._ncnn.graph import Graph, Layer
from .._ncnn.ports import ShapeOption
from .._ncnn.qspec import INT8
from .._report import schema as _report
from .._report.html import write_page
from .._runtime.engine import Runtime
from .._support.events import Events
from .._support.output import publish, require_writable
from . import report as _reporting

_LAYER_SAMPLES = 4
_FILES = (_report.FILE_NAME, _report.PAGE_NAME)


def compare_models(
    params: tuple[Path, Path],
    data: Data,
    out: Path,
    photos: PhotoOptions,
    shape: ShapeOption | None,
    events: Events,
) -> _report.Report:
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        require_writable(out, _FILES, "--out")
        if all((out / file).exists() for file in ("model.table", _report.FILE_NAME)):
            raise QuantizeError(f"{out} has the report of a written model. Choose another --out.")
        folder = Path(name)
        with Runtime() as runtime:
            report = _measure(runtime, params, data, photos, shape, folder, events)
        _report.write_report(report, folder)
        write_page(report, folder)
        publish({out / file: folder / file for file in _FILES})
    return report


def _measure(
    runtime: Runtime,
    params: tuple[Path, Path],
    data: Data,
    photos: PhotoOptions,
    shape: ShapeOption | None,
    folder: Path,
    events: Events,
) -> _report.Report:
    events.stage("Reading the models")
    source = load_ncnn_source(params[0], shape, folder / "float.param")
    model, inputs, original = source.model, source.inputs, Original(runtime, source)
    theirs = load_graph(params[1])
    copy = write_graph(theirs, folder / "int8.param")
    if missing := [
        x.blob for x in (*model.inputs, *model.outputs) if x.blob not in theirs.producer
    ]:
        raise QuantizeError(
            f"{params[1]} lacks the blobs {missing} of {params[0]}. Give the float model that it "
            "was made from."
        )
    plan, replacements = _match(model, theirs, events)
    recipe = Recipe(photos, inputs, events.warn)
    samples, survey = Dataset(data, inputs, recipe, events.warn), Survey(inputs)

    events.stage("Comparing in ncnn", samples.total)
    watched = survey.watching(events.count(map(original.require_fit, samples)))
    shipped = runtime.load_ncnn(copy, str(params[1]))
    scores = score_outputs(model, original.net, shipped, watched, None)
    recipe.require_used(samples.title)
    events.stage("Checking each layer")
    profiler = Profiler(model, original.net, survey.kept[:_LAYER_SAMPLES])
    int8 = model.load_variant(runtime, model.graph.with_replaced(replacements), "their layers")
    profiler.alone(int8, replacements)
    if len(replacements) == len(model.origins) - len(plan.float_reasons):
        profiler.together(int8)
    profiler.time(int8, replacements, _LAYER_SAMPLES)
    names = [port.blob for port in model.outputs]
    shapes = {blob: score.shape for blob, score in scores.items()}
    report = _reporting.new_report(
        title=f"{params[1]} against {params[0]}",
        ports=(
            _reporting.input_entries(inputs, [x.shape for x in inputs], model, survey),
            _reporting.output_entries(names, shapes, model, scores),
        ),
        recipe=recipe.planned,
        verification={
            "data": samples.title,
            "samples": survey.count,
            "used_in_calibration": False,
            "layer_samples": len(survey.kept[:_LAYER_SAMPLES]),
        },
        params=params,
        seconds=profiler.time_whole(shipped),
        layers=_reporting.layer_entries(model, plan, profiler.layers),
        profiles=profiler.layers,
    )
    report["warnings"] = list(events.warnings)
    return report


def _match(model: FloatModel, theirs: Graph, events: Events) -> tuple[Plan, dict[str, list[Layer]]]:
    """Their int8 layers by name, each made to take and give floats."""
    plan, replacements, rebuilt = Plan(), {}, []
    by_name = {layer.name: layer for layer in theirs}
    for layer in (x for x in model.graph if x.name in model.origins):
        other = by_name.get(layer.name)
        if other is not None and not w.is_int8(other):
            plan.keep_float(layer.name, "the int8 model has it in float")
            continue
        if other is None or other.type != layer.type:
            rebuilt.append(layer.name)
            continue
        other = replace(other, inputs=layer.inputs, outputs=layer.outputs)
        if layer.type in w.STATIC_INT8:
            other = other.with_params({8: other.integer(8) % 100})
            scales = other.arrays["weight_scales"]
            scales = scales.repeat(other.integer(0) // len(scales))
            grid = InputGrid(float(other.arrays["input_scale"][0]))
            if not _is_rounded(layer, other, scales) or not grid.scale > 0:
                rebuilt.append(layer.name)
                continue
            plan.int8[layer.name] = Int8Layer(w.filters(other), scales, grid)
        replacements[layer.name] = [other]
    if len(plan.float_reasons) == len(model.origins):
        events.warn("The second model has no int8 layer. Give the float model first.")
    if rebuilt:
        events.warn(
            f"{len(rebuilt)} layers, such as {rebuilt[0]!r}, are missing from the int8 model or "
            "are not the float ones rounded, so they have no figures of their own. Give the very "
            "float model that it was made from; for a model of ours, see the report beside it."
        )
    return plan, replacements


def _is_rounded(layer: Layer, other: Layer, scales: np.ndarray) -> bool:
    exact, stored = layer.arrays.get("weight"), other.arrays["weight"]
    if exact is None or exact.size != stored.size or layer.integer(0) != other.integer(0):
        return False
    biases = [x.arrays.get("bias", np.zeros(1)) for x in (layer, other)]
    alive = np.isfinite(scales)  # ncnn2table gives a filter of zeros the scale inf.
    steps = (w.filters(layer)[alive] * scales[alive, None]).clip(INT8.qmin, INT8.qmax)
    is_near = stored.dtype != np.int8 or (np.abs(steps - w.filters(other)[alive]) < 0.75).all()
    same_activation = layer.integer(w.ACTIVATION) == other.integer(w.ACTIVATION)
    return bool(is_near and same_activation and np.allclose(biases[0], biases[1], 1e-3, 1e-6))
