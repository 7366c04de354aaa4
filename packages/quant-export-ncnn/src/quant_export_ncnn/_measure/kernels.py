"""Check ncnn's kernel for each int8 layer against a simulation of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._data.fitting import Sample
from .._frontends.onnx.rounding import Rounding
from .._int8.plan import Int8Layer, Plan
from .._model.float_model import FloatModel
from .._model.sqnr import Meter, one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._runtime.engine import Net, Runtime
from .._runtime.memory import give_back_memory

_ROUNDING_DB = 40  # Float rounding stays far above this, approximate reciprocals included.


@dataclass
class Finding:
    """One layer's results.

    Attributes:
        kernel: Its int8 output against what int8 arithmetic should give.
        asked: Its int8 output against what a Q/DQ model computes from the same input.
        miscomputed: Whether ncnn's kernel adds an error greater than quantization itself.
    """

    kernel: Meter = field(default_factory=Meter)
    asked: Meter = field(default_factory=Meter)
    miscomputed: bool = False


def probe(
    model: FloatModel,
    nets: tuple[Net, Net],
    plan: Plan,
    samples: Sequence[Sample],
    roundings: Mapping[str, Rounding],
) -> dict[str, Finding]:
    """`nets` are the float model and the `unfused` int8 one."""
    layers = [layer for layer in model.graph if layer.name in plan.int8]
    findings = {layer.name: Finding() for layer in layers}
    if not layers:
        return findings
    float_net, int8_net = nets
    simulation = _simulation(model, plan, float_net.runtime)
    give_back_memory()  # That of its weights, since each child is about to hold three models.

    def run(net: Net, layer: Layer, given: Array, sample: Sample) -> Array:
        return model.run_alone(net, layer, {layer.inputs[0]: given}, sample)[0]

    def check(layer: Layer, given: Array, sample: Sample) -> Finding:
        # Rounded beforehand, so that both versions see the same integers.
        on_grid, finding = plan.int8[layer.name].grid.rounded(given), Finding()
        actual, expected = (run(net, layer, on_grid, sample) for net in (int8_net, simulation))
        if actual.shape != expected.shape:
            actual = np.full_like(expected, np.nan)
        finding.kernel.add(expected, actual)
        if layer.name in roundings and (x := _as_asked(given, layer, roundings)) is not None:
            finding.asked.add(run(float_net, layer, x, sample), actual)
        return finding

    def check_all(sample: Sample) -> list[Finding]:
        blobs = model.trace(float_net, sample, (x.inputs[0] for x in layers))
        return [check(x, blobs[x.inputs[0]], sample) for x in layers]

    def quantization_noise(layer: Layer) -> float:
        meter, grid = Meter(), plan.int8[layer.name].grid
        for sample in samples:
            blobs = model.trace(float_net, sample, [*layer.inputs, *layer.outputs])
            expected = run(simulation, layer, grid.rounded(blobs[layer.inputs[0]]), sample)
            meter.add(blobs[layer.outputs[0]], expected)
        return meter.noise

    with simulation, one_torch_thread():
        for found in float_net.runtime.map(check_all, samples):
            for total, finding in zip(findings.values(), found, strict=True):
                total.kernel.absorb(finding.kernel)
                total.asked.absorb(finding.asked)
        for layer, total in zip(layers, findings.values(), strict=True):
            if total.kernel.db < _ROUNDING_DB:
                total.miscomputed = not total.kernel.noise <= quantization_noise(layer)
    return findings


def _simulation(model: FloatModel, plan: Plan, runtime: Runtime) -> Net:
    layers = (x for x in model.graph if x.name in plan.int8)
    rounded = {x.name: [_with_rounded_weights(x, plan.int8[x.name])] for x in layers}
    graph = model.graph.with_replaced(rounded)
    return model.load_variant(runtime, graph, "the simulated model", exact=True)


def _as_asked(values: Array, layer: Layer, roundings: Mapping[str, Rounding]) -> Array | None:
    """None where the steps belong to an axis other than the layer's channels."""
    rounding, axis = roundings[layer.name], -1 if layer.type == "InnerProduct" else 1
    if len(rounding.step) not in (1, values.shape[axis]):
        return None
    steps = np.rint(np.moveaxis(values, axis, -1) / rounding.step).clip(rounding.low, rounding.high)
    return np.ascontiguousarray(np.moveaxis(steps * rounding.step, -1, axis))


def _with_rounded_weights(layer: Layer, chosen: Int8Layer) -> Layer:
    layer = replace(layer, arrays={**layer.arrays, "weight": chosen.filters(layer).ravel()})
    layer = w.without_winograd(layer)  # For so few samples, loading it would take longer.
    if chosen.bias is None:
        return layer
    return replace(layer, arrays={**layer.arrays, "bias": chosen.bias}).with_params(
        {w.has_bias(layer): 1}
    )
