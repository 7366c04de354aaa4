"""Check ncnn's kernel for each int8 layer against a simulation of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._data.fitting import Sample
from .._float_model import FloatModel
from .._meter import Meter, one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._onnx.rounding import Rounding
from .._runtime.client import Net
from .plan import Int8Layer, Plan

_ROUNDING_DB = 40  # Float rounding stays far above this, approximate reciprocals included.


@dataclass
class Finding:
    """One layer's results.

    Attributes:
        modelled: What int8 arithmetic should give, against its float output.
        kernel: Its int8 output against what int8 arithmetic should give.
        asked: Its int8 output against what a Q/DQ model computes from the same input.
    """

    modelled: Meter = field(default_factory=Meter)
    kernel: Meter = field(default_factory=Meter)
    asked: Meter = field(default_factory=Meter)

    @property
    def miscomputed(self) -> bool:
        """Whether ncnn's kernel adds an error greater than quantization itself."""
        return self.kernel.db < _ROUNDING_DB and not self.kernel.noise <= self.modelled.noise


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
    rounded = {x.name: [_with_rounded_weights(x, plan.int8[x.name])] for x in layers}
    graph = model.graph.with_replaced(rounded)
    simulation = model.load_variant(float_net.runtime, graph, "the simulated model", exact=True)
    wanted = [blob for x in layers for blob in (*x.inputs, *x.outputs)]

    def check(layer: Layer, blobs: Mapping[str, Array], sample: Sample) -> None:
        def run(net: Net, x: Array) -> Array:
            return model.run_alone(net, layer, {layer.inputs[0]: x}, sample)[0]

        given, exact, finding = (
            blobs[layer.inputs[0]],
            blobs[layer.outputs[0]],
            findings[layer.name],
        )
        # Rounded beforehand, so that both versions see the same integers.
        on_grid = plan.int8[layer.name].grid.rounded(given)
        actual, expected = run(int8_net, on_grid), run(simulation, on_grid)
        if actual.shape != exact.shape:
            actual = np.full_like(exact, np.nan)
        finding.modelled.add(exact, expected)
        finding.kernel.add(expected, actual)
        if layer.name in roundings and (x := _as_asked(given, layer, roundings)) is not None:
            finding.asked.add(run(float_net, x), actual)

    with simulation, one_torch_thread():  # In one child, which then holds three models.
        for sample in samples:
            blobs = model.trace(float_net, sample, wanted)
            for layer in layers:
                check(layer, blobs, sample)
    return findings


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
