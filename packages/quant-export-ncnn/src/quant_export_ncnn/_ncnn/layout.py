"""Which arrays each type of layer keeps in the .bin file, which has no names or lengths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .graph import Layer
from .schema import BLOCK_TERMS, PARAMS, SIZE_NAMES

CONVOLUTIONS = frozenset(kind for kind, fields in PARAMS.items() if "dilation_w" in fields)


class Slot(NamedTuple):
    role: str
    length: int
    tagged: bool = False  # Preceded by a word that gives its type.
    dtype: str = "<f4"  # Its type otherwise.


def slots(layer: Layer) -> Iterator[Slot]:
    """The layer's arrays in file order."""
    p = layer.integer
    match layer.type:
        case kind if kind in CONVOLUTIONS:
            if not ("dynamic_weight" in PARAMS[kind] and p("dynamic_weight")):
                yield from _weight_and_bias(layer)
                yield from _static_scales(layer)
        case "InnerProduct":
            yield from _weight_and_bias(layer)
            yield from _static_scales(layer)
        case "Embed":
            yield from _weight_and_bias(layer)
            yield from _scales(layer, weight=1)
        case "Gemm":
            yield from _gemm(layer)
        case "MultiHeadAttention":
            yield from _attention(layer)
        case "LSTM" | "GRU" | "RNN":
            yield from _recurrent(layer)
        case "MemoryData":
            if sizes := [p(name) for name in SIZE_NAMES[4] if p(name)]:
                yield Slot("data", math.prod(sizes), tagged=p("load_type") == 0)
        case _:
            yield from (
                Slot(role, length) for role, length in _vectors(layer).items() if length > 0
            )


def _weight_and_bias(layer: Layer) -> Iterator[Slot]:
    yield Slot("weight", layer.integer("weight_data_size"), tagged=True)
    if layer.integer("bias_term"):
        yield Slot("bias", layer.integer("num_output"))


def _static_scales(layer: Layer) -> Iterator[Slot]:
    if term := layer.integer("int8_scale_term"):
        count = layer.integer("num_output")
        if layer.type == "ConvolutionDepthWise":
            count = layer.integer("group") if term % 100 == 1 else 1
        yield Slot("weight_inv_scales", count)
        yield Slot("input_inv_scale", 1)
        if term > 100:
            yield Slot("output_inv_scale", 1)


def _gemm(layer: Layer) -> Iterator[Slot]:
    p = layer.integer
    m, n, k, form = p("m"), p("n"), p("k"), p("broadcast_type_c")
    if not -1 <= form <= 4:
        raise ValueError(f"layer {layer.name!r} has the unknown form {form} of C")
    if p("constant_a"):
        yield Slot("weight_a", m * k, tagged=True)
    block = block_size(layer)
    if p("constant_b"):
        yield Slot("weight_b", n * k, tagged=not block, dtype="i1" if block else "<f4")
    if p("constant_c") and form != -1:
        yield Slot("bias", (1, m, m, m * n, n)[form], tagged=True)
    if block:
        yield Slot("inv_scales_weight_b", n * -(-k // block))
    else:
        yield from _scales(layer, weight_a=m * p("constant_a"), weight_b=p("constant_b"))


def block_size(layer: Layer) -> int:
    """How many inputs share a scale in a `Gemm` of 8-bit blocks, or 0 for any other layer."""
    term = layer.integer("int8_scale_term") if layer.type == "Gemm" else 0
    return next((size for size, known in BLOCK_TERMS.items() if term == known), 0)


def _attention(layer: Layer) -> Iterator[Slot]:
    p = layer.integer
    width, size = p("embed_dim"), p("weight_data_size")
    if width < 1:
        raise ValueError(f"layer {layer.name!r} has no width")
    for part, length in (("q", size), ("k", width * p("kdim")), ("v", width * p("vdim"))):
        yield Slot(f"weight_{part}", length, tagged=True)
        yield Slot(f"bias_{part}", width)
    yield Slot("weight_out", size, tagged=True)
    yield Slot("bias_out", size // width)
    yield from _scales(layer, weight_q=width, weight_k=width, weight_v=width, weight_out=1)


def _recurrent(layer: Layer) -> Iterator[Slot]:
    outputs = layer.integer("num_output")
    hidden = layer.integer("hidden_size") if layer.type == "LSTM" else outputs
    rows = hidden * (2 if layer.choice("direction") == "bidirectional" else 1)
    gates, biases = {"LSTM": (4, 4), "GRU": (3, 4), "RNN": (1, 1)}[layer.type]
    yield Slot("weight_input", layer.integer("weight_data_size"), tagged=True)
    yield Slot("bias", biases * rows, tagged=True)
    yield Slot("weight_hidden", gates * rows * outputs, tagged=True)
    if hidden != outputs:
        yield Slot("weight_projection", rows * outputs, tagged=True)
    yield from _scales(layer, weight_input=gates * rows, weight_hidden=gates * rows)


def _scales(layer: Layer, **lengths: int) -> Iterator[Slot]:
    if (term := layer.integer("int8_scale_term")) >= 400:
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
            return dict.fromkeys(("gamma", "mean", "variance", "beta"), p("channels"))
        case "LayerNorm" if p("affine"):
            return dict.fromkeys(("gamma", "beta"), p("affine_size"))
        case "GroupNorm" | "InstanceNorm" if p("affine"):
            return dict.fromkeys(("gamma", "beta"), p("channels"))
        case "RMSNorm" if p("affine"):
            return {"gamma": p("affine_size")}
        case "Scale":
            return dict.fromkeys(
                ("scale", "bias") if p("bias_term") else ("scale",), p("scale_data_size")
            )
        case "Bias":
            return {"data": p("bias_data_size")}
        case "PReLU":
            return {"data": p("num_slope")}
        case "Padding":
            return {"data": p("per_channel_pad_data_size")}
        case "Normalize" | "Quantize":
            return {"scale": p("scale_data_size")}
        case "Dequantize":
            return {"scale": p("scale_data_size"), "bias": p("bias_data_size")}
        case "Requantize":
            sizes = p("scale_in_data_size"), p("scale_out_data_size"), p("bias_data_size")
            return dict(zip(("in_scale", "out_scale", "bias"), sizes, strict=True))
    return {}
