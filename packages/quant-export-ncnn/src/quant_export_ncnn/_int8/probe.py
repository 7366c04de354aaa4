"""Check ncnn's kernel for each int8 layer against a simulation of it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._data.fitting import Sample
from .._float_model import FloatModel
from .._meter import Meter, one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer, side_by_side
from .._onnx.rounding import Rounding
from .._runtime.client import Net
from .lower import replacements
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

    def absorb(self, other: "Finding") -> None:
        self.modelled.absorb(other.modelled)
        self.kernel.absorb(other.kernel)
        self.asked.absorb(other.asked)

    @property
    def miscomputed(self) -> bool:
        """Whether ncnn's kernel adds an error greater than quantization itself."""
        return self.kernel.db < _ROUNDING_DB and not self.kernel.noise <= self.modelled.noise


def probe(
    model: FloatModel,
    float_net: Net,
    plan: Plan,
    samples: Sequence[Sample],
    roundings: Mapping[str, Rounding],
) -> dict[str, Finding]:
    layers = [layer for layer in model.graph if layer.name in plan.int8]
    findings = {layer.name: Finding() for layer in layers}
    if not layers:
        return findings
    load = functools.partial(model.load_variant, float_net.runtime)
    int8_net = load(side_by_side(layers, replacements(model.graph, plan)), "the int8 layers")
    rounded = (_with_rounded_weights(layer, plan.int8[layer.name]) for layer in layers)
    simulation = load(side_by_side(rounded, {}), "the simulated layers", exact=True)
    asked_net = (
        load(side_by_side(layers, {}), "the float layers", exact=True) if roundings else None
    )
    wanted = [blob for x in layers for blob in (*x.inputs, *x.outputs)]

    def check(layer: Layer, blobs: Mapping[str, Array], sample: Sample) -> Finding:
        own, where = (
            layer.renamed(f"{layer.name}:"),
            f"{sample.name}, layer {model.describe(layer)}",
        )

        def run(net: Net, x: Array) -> Array:
            return net.run({own.inputs[0]: x}, own.outputs, where)[own.outputs[0]]

        given, exact, finding = blobs[layer.inputs[0]], blobs[layer.outputs[0]], Finding()
        # Rounded beforehand, so that both versions see the same integers.
        on_grid = plan.int8[layer.name].grid.rounded(given)
        actual, expected = run(int8_net, on_grid), run(simulation, on_grid)
        if actual.shape != exact.shape:
            actual = np.full_like(exact, np.nan)
        finding.modelled.add(exact, expected)
        finding.kernel.add(expected, actual)
        as_asked = _as_asked(given, layer, roundings) if layer.name in roundings else None
        if asked_net and as_asked is not None:
            finding.asked.add(run(asked_net, as_asked), actual)
        return finding

    def check_all(sample: Sample) -> list[Finding]:
        blobs = model.trace(float_net, sample, wanted)
        return [check(layer, blobs, sample) for layer in layers]

    with one_torch_thread():
        for found in float_net.runtime.map(check_all, samples):
            for total, finding in zip(findings.values(), found, strict=True):
                total.absorb(finding)
    for net in filter(None, (int8_net, simulation, asked_net)):
        net.unload()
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
    if chosen.bias is None:
        return layer
    return replace(layer, arrays={**layer.arrays, "bias": chosen.bias}).with_params(
        {w.has_bias(layer): 1}
    )
