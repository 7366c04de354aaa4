"""The report for a float and an int8 ncnn model that any tool made."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from .._data.dataset import Dataset
from .._data.preprocess import Recipe
from .._data.reservoir import SampleReservoir
from .._data.shelf import Shelf
from .._data.summary import InputSummary
from .._errors import QuantizeError, file_errors
from .._frontends.ncnn import NcnnFrontend, load_as_given, load_graph
from .._inputs.job import Job
from .._inputs.sources import Sources, find_sources
from .._inputs.splits import Peeked
from .._int8.plan import Int8Layer, Plan
from .._int8.qparams import ActivationQParams
from .._int8.qspec import INT8
from .._measure.sensitivity import accumulated_error, layer_sensitivity
from .._measure.surprises import resizing_cost
from .._measure.timing import Times, time_layers, time_models
from .._measure.verify import verify
from .._model.float_model import FloatModel
from .._model.parallel import one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import is_int8, with_float_output
from .._ncnn.ports import ShapeOption
from .._report.schema import FILE_NAME, Report
from .._runtime.engine import Engine
from .._support.events import Events
from .._support.output import Outputs
from .._targets.releases import greatest_need
from .build import WHOLE_ROUNDS
from .judging import make_judge, pictures
from .quantize import REPORT_FILES, write_folder
from .report import Measured, Provenance, make_report

_LAYER_SAMPLES = 4


def compare_models(
    params: tuple[Path, Path], shape: ShapeOption | None, out: Path, job: Job, events: Events
) -> Report:
    """Of the `job`, only the data and how to read and judge it count."""
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        outputs, folder = Outputs({out / file: "--out" for file in REPORT_FILES}), Path(name)
        outputs.spare(*params)
        if all((out / file).exists() for file in ("model.table", FILE_NAME)):
            raise QuantizeError(f"{out} has the report of a written model. Choose another --out.")
        with Engine(job.options.jobs) as engine, one_torch_thread():
            events.stage("Reading the models")
            frontend = NcnnFrontend(engine, params[0], shape, folder)
            sources = find_sources(None, job.data, job.labels, frontend.card, outputs.spare, events)
            usual = frontend.card.photos if frontend.card else None
            recipe = Recipe(job.photos, usual, frontend.inputs, events.warn)
            assert sources.eval_data is not None
            data = Dataset(
                sources.eval_data, frontend.inputs, recipe, events.warn, "data", outputs.spare
            )
            measured, drawn = _measure(frontend, params, Peeked(data), recipe, job, sources, events)
        write_folder(out, report := make_report(measured, Provenance(), events), drawn, {}, {})
    return report


def _measure(
    frontend: NcnnFrontend,
    params: tuple[Path, Path],
    samples: Peeked,
    recipe: Recipe,
    job: Job,
    sources: Sources,
    events: Events,
) -> tuple[Measured, list[tuple[str, Image.Image]]]:
    recipe.require_used(samples.title)
    model, theirs, folder = frontend.given, load_graph(params[1]), frontend.given.param.parent
    if missing := [
        x.blob for x in (*model.inputs, *model.outputs) if x.blob not in theirs.producer
    ]:
        raise QuantizeError(
            f"{params[1]} lacks the blobs {missing} of {params[0]}. Give the float model that it "
            "was made from."
        )
    plan, replacements = _match(model, theirs, events)
    conversion = frontend.as_read(list(samples.ahead))
    judge, task = make_judge(conversion, list(samples.ahead), job.task, frontend.card, sources)
    engine, summary = conversion.net.engine, InputSummary(frontend.inputs)
    reservoir = SampleReservoir(Shelf(folder, 0), _LAYER_SAMPLES, 0)

    events.stage("Comparing in ncnn", samples.total)
    watched = reservoir.watching(summary.watching(conversion.check.watching(events.count(samples))))
    shipped = load_as_given(engine, params[1], theirs, folder / "int8.param", exact=False)
    verified = verify(judge, shipped, watched)
    events.stage("Checking each layer")
    ranking, floats = reservoir.kept, engine.load_ncnn(model.param, "the float model")
    int8 = model.load_variant(engine, model.graph.with_replaced(replacements), "their layers")
    is_whole = len(replacements) == len(model.origins) - len(plan.float_reasons)
    measured = Measured(
        title=f"{params[1]} against {params[0]}",
        inputs=frontend.inputs,
        conversion=conversion,
        plan=plan,
        params=params,
        recipe=recipe.planned,
        resizing_cost=resizing_cost(judge, recipe.planned, ranking),
        judge=judge,
        task=task,
        score=verified.score,
        input_ranges=summary.ranges,
        test_title=samples.title,
        layer_samples=len(ranking),
        sensitivity=layer_sensitivity(judge, int8, replacements, ranking, events),
        accumulated=accumulated_error(conversion, int8, ranking) if is_whole else {},
        times=time_layers(model, floats, (floats, int8), replacements, ranking[0], _LAYER_SAMPLES),
        whole=Times(*time_models(model, [floats, shipped], ranking[0], WHOLE_ROUNDS)),
        need=greatest_need(theirs),
    )
    return measured, pictures(judge, shipped, verified.unlike, recipe.planned)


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
