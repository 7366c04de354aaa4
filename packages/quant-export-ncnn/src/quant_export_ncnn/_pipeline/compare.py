"""The report for a float and an int8 ncnn model that any tool made."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from .._data.dataset import Dataset
from .._data.files import PhotoList
from .._data.preprocess import Recipe
from .._data.summary import InputSummary
from .._errors import QuantizeError, as_path, file_errors
from .._frontends.ncnn import NcnnFrontend, load_as_given, load_graph
from .._inputs.sources import Sources, find_sources
from .._inputs.splits import PeekedDataset, TestSet
from .._int8.plan import Int8Layer, Plan
from .._int8.qparams import ActivationQParams
from .._int8.qspec import INT8
from .._measure.sensitivity import layer_sensitivity
from .._model.float_model import FloatModel
from .._model.parallel import one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import is_int8, with_float_output
from .._options import CompareArguments, TaskOptions
from .._report.schema import FILE_NAME, PICTURES_NAME, Report
from .._runtime.engine import WorkerPool
from .._support.events import Events
from .._targets.releases import greatest_need
from .folder import OutputFolder, is_deployed
from .judging import Material, make_judge
from .measure import Int8Model, measure, measure_layers
from .report import Provenance, Subject, make_report
from .rivals import SideBySide, output_folders, with_their_preprocessing
from .run import WrittenModel


def compare_models(arguments: CompareArguments, events: Events) -> Report:
    """The work of `compare`."""
    floats = as_path("The float model", arguments.float_param)
    int8, out = as_path("The int8 model", arguments.int8_param), as_path("--out", arguments.out)
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        if rivals := output_folders(floats, int8):
            floats, int8 = rivals[1].file("float.param"), rivals[1].file("model.param")
            arguments = with_their_preprocessing(arguments, rivals)
        folder = OutputFolder(out, [PICTURES_NAME] * (arguments.pictures or not is_deployed(out)))
        protect = folder.protect
        protect(floats, int8, *(file for x in rivals for file in x.files))
        if all((out / file).exists() for file in ("model.table", FILE_NAME)):
            raise QuantizeError(f"{out} has the report of a written model. Choose another --out.")
        folder.require_ours()
        with WorkerPool(arguments.jobs) as engine, one_torch_thread():
            events.stage("Reading the models")
            frontend = NcnnFrontend(engine, floats, arguments.shape, Path(name))
            sources = find_sources(
                None, arguments.data, arguments, frontend.metadata, protect, events
            )
            usual = frontend.metadata.photos if frontend.metadata else None
            recipe = Recipe(arguments, usual, frontend.inputs, events.warn)
            assert sources.eval_data is not None
            data = PeekedDataset(
                Dataset(sources.eval_data, frontend.inputs, recipe, events.warn, "data", protect)
            )
            recipe.require_used(data.title)
            report, drawn = _compare(
                frontend, int8, data, recipe, arguments, sources, rivals, events
            )
        return folder.write(report, drawn, {}, {})


def _compare(
    frontend: NcnnFrontend,
    param: Path,
    data: PeekedDataset,
    recipe: Recipe,
    options: TaskOptions,
    sources: Sources,
    rivals: Sequence[WrittenModel],
    events: Events,
) -> tuple[Report, list[tuple[str, Image.Image]]]:
    model, theirs, first = frontend.given, load_graph(param), list(data.ahead)
    ports = (*model.inputs, *model.outputs)
    if missing := [port.blob for port in ports if port.blob not in theirs.producer]:
        raise QuantizeError(
            f"{param} lacks the blobs {missing} of {frontend.title}. Give the float model that it "
            "was made from."
        )
    plan, replacements = _match(model, theirs, Events() if rivals else events)
    conversion = frontend.as_read(first)

    def photos(paths: Sequence[Path]) -> Dataset:
        return Dataset(PhotoList(data.title, [*paths]), frontend.inputs, recipe, events.warn)

    material = Material(
        samples=first,
        kept=(),
        photos=photos,
        options=options,
        metadata=frontend.metadata,
        sources=sources,
    )
    judge, task = make_judge(conversion, material)
    engine, summary = conversion.net.engine, InputSummary(frontend.inputs)

    events.stage("Comparing in ncnn", data.total)
    samples = summary.watching(conversion.check.watching(data))
    net = load_as_given(engine, param, theirs, model.param.with_name("int8.param"), exact=False)
    side_by_side = SideBySide(judge, rivals)
    test = TestSet(samples=side_by_side.watching(samples), title=data.title, size=data.total)
    whole = measure(judge, net, test, first, recipe.planned, events)

    events.stage("Checking each layer")
    unfused = model.load_variant(engine, model.graph.with_replaced(replacements), "their layers")
    sensitivity = layer_sensitivity(judge, unfused, replacements, first, events)
    layers = measure_layers(conversion, unfused, replacements, first, sensitivity, len(first))
    if len(replacements) + len(plan.float_reasons) != len(model.origins):
        layers = replace(layers, accumulated={})  # It lacks the errors of some layers.
    title = f"{param} against {frontend.title}"
    subject = Subject(
        title, frontend.inputs, summary.ranges, recipe.planned, task, frontend.files[0]
    )
    int8 = Int8Model(conversion, plan, param, net, greatest_need(theirs))
    made = Provenance(comparison=side_by_side.comparison(whole))
    return make_report(subject, int8, layers, whole, made, events), whole.pictures


def _match(model: FloatModel, theirs: Graph, events: Events) -> tuple[Plan, dict[str, list[Layer]]]:
    """Their int8 layers by name, each made to take and give floats."""
    int8, floats, replacements, rebuilt = {}, [], {}, []
    by_name = {layer.name: layer for layer in theirs}
    for layer in model.weighted:
        other = by_name.get(layer.name)
        if other is not None and not is_int8(other):
            floats.append(layer.name)
            continue
        if other is None or other.type != layer.type:
            rebuilt.append(layer.name)
            continue
        other = replace(other, inputs=layer.inputs, outputs=layer.outputs)
        if layer.type in w.STATIC_INT8:
            other, stored = with_float_output(other), other.arrays["weight_inv_scales"]
            inv_scales = stored.repeat(w.outputs(other) // len(stored))
            qparams = ActivationQParams(float(other.arrays["input_inv_scale"][0]))
            if not _is_rounded(layer, other, inv_scales) or not qparams.inv_scale > 0:
                rebuilt.append(layer.name)
                continue
            int8[layer.name] = Int8Layer(w.filters(other), inv_scales, qparams)
        elif "inv_scales_weight_b" in other.arrays and not _is_rounded_gemm(layer, other):
            rebuilt.append(layer.name)
            continue
        replacements[layer.name] = [other]
    if len(floats) == len(model.origins):
        events.warn("The second model has no int8 layer. Give the float model first.")
    if rebuilt:
        events.warn(
            f"{len(rebuilt)} layers, such as {rebuilt[0]!r}, are missing from the int8 model or "
            "are not the float ones rounded, so they have no figures of their own. Give the very "
            "float model that it was made from; for a model of ours, see the report beside it."
        )
    return Plan(int8).with_float("the int8 model has it in float", *floats), replacements


def _is_rounded_gemm(layer: Layer, other: Layer) -> bool:
    exact, stored = layer.arrays.get("weight_b", np.zeros(0)), other.arrays["weight_b"]
    steps = exact * other.arrays["inv_scales_weight_b"]
    return exact.size == stored.size and bool((np.abs(steps - stored) < 0.75).all())


def _is_rounded(layer: Layer, other: Layer, inv_scales: np.ndarray) -> bool:
    exact, stored = layer.arrays.get("weight"), other.arrays["weight"]
    if exact is None or exact.size != stored.size or w.outputs(layer) != w.outputs(other):
        return False
    biases = [x.arrays.get("bias", np.zeros(1)) for x in (layer, other)]
    alive = np.isfinite(inv_scales)  # ncnn2table gives a filter of zeros the scale inf.
    steps = (w.filters(layer)[alive] * inv_scales[alive, None]).clip(INT8.qmin, INT8.qmax)
    is_near = stored.dtype != np.int8 or (np.abs(steps - w.filters(other)[alive]) < 0.75).all()
    same_activation = w.activation(layer)[0] == w.activation(other)[0]
    return bool(is_near and same_activation and np.allclose(biases[0], biases[1], 1e-3, 1e-6))
