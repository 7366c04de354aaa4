"""Which arrays each type of layer keeps in the .bin file, which has no names or lengths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .graph import Layer

# The param that says the weights come from an input, where the type has one.
_DYNAMIC_WEIGHT = {
    **{f"Convolution{kind}": 19 for kind in ("", "1D", "DepthWise", "DepthWise1D")},
    **{f"Deconvolution{kind}": 28 for kind in ("", "1D", "DepthWise", "DepthWise1D")},
}
CONVOLUTIONS = frozenset(_DYNAMIC_WEIGHT) | {
    "Convolution3D",
    "ConvolutionDepthWise3D",
    "Deconvolution3D",
    "DeconvolutionDepthWise3D",
    "DeformableConv2D",
}


class Slot(NamedTuple):
    role: str
    length: int
    tagged: bool = False  # Preceded by a word that gives its type. Otherwise it is float32.


def slots(layer: Layer) -> Iterator[Slot]:
    """The layer's arrays in file order."""
    p = layer.integer
    match layer.type:
        case kind if kind in CONVOLUTIONS:
            if kind not in _DYNAMIC_WEIGHT or not p(_DYNAMIC_WEIGHT[kind]):
                yield from _weight_and_bias(layer, length=p(6), has_bias=p(5))
        case "InnerProduct":
            yield from _weight_and_bias(layer, length=p(2), has_bias=p(1))
        case "Embed":
            yield from _weight_and_bias(layer, length=p(3), has_bias=p(2))
            yield from _scales(p(18), weight=1)
        case "Gemm":
            yield from _gemm(layer)
        case "MultiHeadAttention":
            yield from _attention(layer)
        case "LSTM" | "GRU" | "RNN":
            yield from _recurrent(layer)
        case "MemoryData":
            if sizes := [p(key) for key in (0, 1, 11, 2) if p(key)]:
                yield Slot("data", math.prod(sizes), tagged=p(21, 1) == 0)
        case _:
            yield from (
                Slot(role, length) for role, length in _vectors(layer).items() if length > 0
            )


def _weight_and_bias(layer: Layer, length: int, has_bias: int) -> Iterator[Slot]:
    yield Slot("weight", length, tagged=True)
    if has_bias:
        yield Slot("bias", layer.integer(0))
    if term := layer.integer(8):
        count = layer.integer(0)
        if layer.type == "ConvolutionDepthWise":
            count = layer.integer(7, 1) if term % 100 == 1 else 1
        yield Slot("weight_inv_scales", count)
        yield Slot("input_inv_scale", 1)
        if term > 100:
            yield Slot("output_inv_scale", 1)


def _gemm(layer: Layer) -> Iterator[Slot]:
    p = layer.integer
    m, n, k = p(7), p(8), p(9)
    if not -1 <= p(10) <= 4:
        raise ValueError(f"layer {layer.name!r} has the unknown form {p(10)} of C")
    if p(4):
        yield Slot("weight_a", m * k, tagged=True)
    if p(5):
        yield Slot("weight_b", n * k, tagged=True)
    if p(6) and p(10) != -1:
        yield Slot("bias", (1, m, m, m * n, n)[p(10)], tagged=True)
    yield from _scales(p(18), weight_a=m * p(4), weight_b=p(5))


def _attention(layer: Layer) -> Iterator[Slot]:
    p = layer.integer
    if (width := p(0)) < 1:
        raise ValueError(f"layer {layer.name!r} has no width")
    for part, length in (("q", p(2)), ("k", width * p(3, width)), ("v", width * p(4, width))):
        yield Slot(f"weight_{part}", length, tagged=True)
        yield Slot(f"bias_{part}", width)
    yield Slot("weight_out", p(2), tagged=True)
    yield Slot("bias_out", p(2) // width)
    yield from _scales(p(18), weight_q=width, weight_k=width, weight_v=width, weight_out=1)


def _recurrent(layer: Layer) -> Iterator[Slot]:
    outputs = layer.integer(0)
    hidden = layer.integer(3, outputs) if layer.type == "LSTM" else outputs
    rows = hidden * (2 if layer.integer(2) == 2 else 1)
    gates, biases = {"LSTM": (4, 4), "GRU": (3, 4), "RNN": (1, 1)}[layer.type]
    yield Slot("weight_input", layer.integer(1), tagged=True)
    yield Slot("bias", biases * rows, tagged=True)
    yield Slot("weight_hidden", gates * rows * outputs, tagged=True)
    if hidden != outputs:
        yield Slot("weight_projection", rows * outputs, tagged=True)
    yield from _scales(layer.integer(8), weight_input=gates * rows, weight_hidden=gates * rows)


def _scales(term: int, **lengths: int) -> Iterator[Slot]:
    if term >= 400:
        raise ValueError(f"it has block-quantized weights (term {term}), which are not supported")
    if term:
        yield from (
            Slot(f"inv_scales_{role}", length) for role, length in lengths.items() if length
        )


def _vectors(layer: Layer) -> dict[str, int]:
    """The lengths of a layer's plain float vectors. Those below 1 are absent."""
    p = layer.integer
    match layer.type:
        case "BatchNorm":
            return dict.fromkeys(("gamma", "mean", "variance", "beta"), p(0))
        case "LayerNorm" | "InstanceNorm":
            return dict.fromkeys(("gamma", "beta"), p(0) if p(2, 1) else 0)
        case "GroupNorm":
            return dict.fromkeys(("gamma", "beta"), p(1) if p(3, 1) else 0)
        case "RMSNorm":
            return {"gamma": p(0) if p(2, 1) else 0}
        case "Scale":
            return {"scale": p(0), "bias": p(0) if p(1) else 0}
        case "Bias" | "PReLU":
            return {"data": p(0)}
        case "Normalize":
            return {"scale": p(3)}
        case "Padding":
            return {"data": p(6)}
        case "Quantize":
            return {"scale": p(0, 1)}
        case "Dequantize":
            return {"scale": p(0, 1), "bias": p(1)}
        case "Requantize":
            return {"in_scale": p(0, 1), "out_scale": p(1, 1), "bias": p(2)}
    return {}
