"""Check ncnn's kernel for each int8 layer against a simulation of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from quant_observers import SqnrMeter

from .._data.fitting import Sample
from .._float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.files import write_graph
from .._ncnn.graph import Array, Layer, side_by_side
from .._onnx.rounding import Rounding
from .._runtime.client import Runtime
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

    modelled: SqnrMeter = field(default_factory=SqnrMeter)
    kernel: SqnrMeter = field(default_factory=SqnrMeter)
    asked: SqnrMeter = field(default_factory=SqnrMeter)

    @property
    def miscomputed(self) -> bool:
        """Whether ncnn's kernel adds an error greater than quantization itself."""
        return self.kernel.db < _ROUNDING_DB and not self.kernel.noise <= self.modelled.noise


def probe(
    runtime: Runtime,
    model: FloatModel,
    plan: Plan,
    samples: Sequence[Sample],
    folder: Path,
    roundings: Mapping[str, Rounding],
) -> dict[str, Finding]:
    layers = [layer for layer in model.graph if layer.name in plan.int8]
    findings = {layer.name: Finding() for layer in layers}
    if not layers:
        return findings
    float_net = model.load(runtime)
    int8_net = runtime.load_ncnn(
        write_graph(side_by_side(layers, replacements(model.graph, plan)), folder / "alone.param"),
        "the int8 layers",
    )
    rounded = [_with_rounded_weights(layer, plan.int8[layer.name]) for layer in layers]
    simulation = runtime.load_ncnn(
        write_graph(side_by_side(rounded, {}), folder / "simulated.param"),
        "the simulated layers",
        exact=True,
    )
    if roundings:
        param = write_graph(side_by_side(layers, {}), folder / "asked.param")
        asked_net = runtime.load_ncnn(param, "the Q/DQ layers", exact=True)
    wanted = [blob for x in layers for blob in (*x.inputs, *x.outputs)]
    for sample in samples:
        blobs = model.trace(float_net, sample, wanted)
        for layer in layers:
            # Rounded beforehand, so that both versions see the same integers.
            own, given = layer.renamed(f"{layer.name}:"), blobs[layer.inputs[0]]
            feed = {own.inputs[0]: plan.int8[layer.name].grid.rounded(given)}
            where = f"{sample.name}, layer {model.describe(layer)}"
            exact = torch.from_numpy(blobs[layer.outputs[0]])
            actual, expected = (
                torch.from_numpy(net.run(feed, own.outputs, where)[own.outputs[0]])
                for net in (int8_net, simulation)
            )
            if actual.shape != exact.shape:
                actual = torch.full_like(exact, torch.nan)
            finding = findings[layer.name]
            finding.modelled.update(exact, expected)
            finding.kernel.update(expected, actual)
            if layer.name in roundings and (x := _as_asked(given, layer, roundings)) is not None:
                asked = asked_net.run({own.inputs[0]: x}, own.outputs, where)
                finding.asked.update(torch.from_numpy(asked[own.outputs[0]]), actual)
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
