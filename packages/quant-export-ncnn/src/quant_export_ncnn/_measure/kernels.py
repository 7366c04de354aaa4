"""Check ncnn's kernel for each int8 layer against a simulation of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._data.fitting import Sample
from .._frontends.onnx.qdq.rounding import Rounding
from .._int8.plan import Int8Layer, Plan
from .._model.conversion import Conversion
from .._model.parallel import each
from .._model.sqnr import Meter
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer, part_of
from .._runtime.engine import Net
from .._runtime.memory import give_back_memory

_ROUNDING_DB = 40  # Float rounding stays far above this, approximate reciprocals included.


@dataclass
class KernelCheck:
    """One layer's results.

    Attributes:
        kernel: Its int8 output against what int8 arithmetic should give.
        asked: Its int8 output against what a Q/DQ model computes from the same input.
        miscomputed: Whether ncnn's kernel adds an error greater than quantization itself.
    """

    kernel: Meter = field(default_factory=Meter)
    asked: Meter = field(default_factory=Meter)
    miscomputed: bool = False


def check_kernels(
    conversion: Conversion,
    plan: Plan,
    int8: Net,
    samples: Sequence[Sample],
    roundings: Mapping[str, Rounding],
) -> dict[str, KernelCheck]:
    """Compare each layer of the `unfused` model `int8` with its simulation."""
    model, floats, engine = conversion.model, conversion.net, int8.engine
    layers = [layer for layer in model.graph if layer.name in plan.int8]
    checks = {layer.name: KernelCheck() for layer in layers}
    if not layers:
        return checks
    if model.decoder:  # It repeats a few shapes, and those decide which kernel runs.
        layers = list({(x.type, w.filters(x).shape): x for x in layers}.values())
    rounded = {x.name: [_with_rounded_weights(x, plan.int8[x.name])] for x in layers}
    graph = part_of(model.graph.with_replaced(rounded), rounded)
    layers = [layer for layer in model.graph if layer.name in rounded]
    totals = [checks[layer.name] for layer in layers]
    simulation = model.load_variant(engine, graph, "the simulated model", exact=True)
    del rounded, graph
    give_back_memory()  # That of its weights, since each child is about to hold three models.

    def run(net: Net, layer: Layer, given: Array, sample: Sample) -> Array:
        return model.run_alone(net, layer, {layer.inputs[0]: given}, sample)[0]

    def check(layer: Layer, given: Array, sample: Sample) -> KernelCheck:
        # Rounded beforehand, so that both versions see the same integers.
        on_grid, found = plan.int8[layer.name].qparams.rounded(given), KernelCheck()
        actual = run(int8, layer, on_grid, sample)
        found.kernel.add(run(simulation, layer, on_grid, sample), actual)
        if layer.name in roundings and (x := _as_asked(given, layer, roundings)) is not None:
            found.asked.add(run(floats, layer, x, sample), actual)
        return found

    def check_all(sample: Sample) -> list[KernelCheck]:
        states = zip(layers, model.states(floats, sample, [x.inputs for x in layers]), strict=True)
        return [check(layer, blobs[layer.inputs[0]], sample) for layer, blobs in states]

    def quantization_noise(layer: Layer) -> float:
        meter, qparams = Meter(), plan.int8[layer.name].qparams
        for sample in samples:
            [blobs] = model.states(floats, sample, [(*layer.inputs, *layer.outputs)])
            expected = run(simulation, layer, qparams.rounded(blobs[layer.inputs[0]]), sample)
            meter.add(blobs[layer.outputs[0]], expected)
        return meter.noise

    with simulation:
        for found in each(engine, check_all, samples):
            for total, one in zip(totals, found, strict=True):
                total.kernel.absorb(one.kernel)
                total.asked.absorb(one.asked)
        for layer, total in zip(layers, totals, strict=True):
            if total.kernel.db < _ROUNDING_DB:
                total.miscomputed = not total.kernel.noise <= quantization_noise(layer)
    return checks


def _as_asked(values: Array, layer: Layer, roundings: Mapping[str, Rounding]) -> Array | None:
    """The input as the model rounds it.

    None where the scales belong to an axis other than the layer's channels.
    """
    rounding, axis = roundings[layer.name], -1 if layer.type == "InnerProduct" else 1
    if len(rounding.scale) not in (1, values.shape[axis]):
        return None
    q = np.rint(np.moveaxis(values, axis, -1) / rounding.scale).clip(rounding.low, rounding.high)
    return np.ascontiguousarray(np.moveaxis(q * rounding.scale, -1, axis))


def _with_rounded_weights(layer: Layer, chosen: Int8Layer) -> Layer:
    layer = layer.with_arrays(weight=chosen.filters(layer).ravel())
    layer = w.without_winograd(layer)  # For so few samples, loading it would take longer.
    return layer if chosen.bias is None else w.with_bias(layer, chosen.bias)
