"""Writes a transposed convolution as a convolution and a shuffle, which can be int8."""

import math
from collections.abc import Iterator

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, chain, helper, new_layer
from .._ncnn.schema import (
    TO_THE_END,
)
from .context import Context
from .conv1d_as_conv2d import add_height, as_2d

_TYPES = {f"Deconvolution{form}{rank}" for form in ("", "DepthWise") for rank in ("", "1D")}
# It pays in int8 unless it has few inputs, or would mostly multiply zeros.
_LEAST_INPUTS, _MOST_WASTE = 4, 2.0


def deconvolution_as_convolution(graph: Graph, context: Context) -> Graph:
    found = (x for x in graph if x.type in _TYPES and _can_shuffle(x))
    wanted = (x for x in found if x.name in context.must_be_int8 or _pays(x))
    return graph.with_replaced({x.name: chain(x, list(_as_shuffled(x))) for x in wanted})


def _can_shuffle(layer: Layer) -> bool:
    if "weight" not in layer.arrays or layer.integer("output_w") or layer.integer("output_h"):
        return False
    stride, vertical = w.strides(layer)
    return stride == vertical and w.dilations(layer) == (1, 1) and min(w.pads(layer)) >= 0


def _pays(layer: Layer) -> bool:
    stride = layer.integer("stride_w")
    sizes = w.kernel(layer)[:1] if layer.type.endswith("1D") else w.kernel(layer)
    waste = math.prod(math.ceil(size / stride) * stride / size for size in sizes)
    return w.filters(layer).shape[1] // math.prod(sizes) >= _LEAST_INPUTS and waste <= _MOST_WASTE


def _as_shuffled(layer: Layer) -> Iterator[Layer]:
    """Each output pixel's place within a stride becomes a channel, which is then moved there."""
    is_1d, stride, outputs = layer.type.endswith("1D"), layer.integer("stride_w"), w.outputs(layer)
    flat = as_2d(layer) if is_1d else layer
    (width, height), (left, right, top, bottom) = w.kernel(flat), w.pads(flat)
    extra_right = layer.integer("output_pad_right")
    extra_bottom, rows = (0, 1) if is_1d else (layer.integer("output_pad_bottom"), stride)
    across, left_right, cut_x = _axis(width, stride, left, right - extra_right)
    down, top_bottom, cut_y = _axis(height, rows, top, bottom - extra_bottom)

    weight = layer.arrays["weight"].reshape(outputs, -1, height, width)
    weight = np.pad(
        weight, [(0, 0), (0, 0), (0, down * rows - height), (0, across * stride - width)]
    )
    weight = weight.reshape(outputs, -1, down, rows, across, stride)[:, :, ::-1, :, ::-1]
    arrays = {"weight": weight.transpose(0, 3, 5, 1, 2, 4).ravel()}
    if "bias" in layer.arrays:
        arrays["bias"] = layer.arrays["bias"].repeat(rows * stride)
    kept = ("bias_term", "group", "activation_type", "activation_params")
    convolution = new_layer(
        flat.type.replace("Deconvolution", "Convolution"),
        layer.name,
        (),
        (),
        num_output=outputs * rows * stride,
        kernel_w=across,
        kernel_h=down,
        weight_data_size=weight.size,
        **dict(zip(w.PAD_NAMES, (*left_right, *top_bottom), strict=True)),
        **{name: layer.get(name) for name in kept if layer.has(name)},
    )
    if is_1d:
        yield add_height(layer)
    yield convolution.with_arrays(**arrays)
    if is_1d:
        yield helper(layer, "Reshape", "places", w=-1, h=stride, c=outputs)
        yield helper(layer, "Permute", "shuffle", order_type=1)
        yield helper(layer, "Reshape", "join", w=-1, h=outputs)
    elif stride > 1:
        yield helper(layer, "PixelShuffle", "shuffle", upscale_factor=stride)
    cuts = [cut_x] if is_1d else [cut_y, cut_x]
    if any(map(any, cuts)):
        starts, ends = tuple(a for a, _ in cuts), tuple(-b or TO_THE_END for _, b in cuts)
        yield helper(layer, "Crop", "crop", starts=starts, ends=ends, axes=(1, 2)[: len(cuts)])


def _axis(
    size: int, stride: int, before: int, after: int
) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """The convolution's kernel size and padding, and what is left to cut off after the shuffle."""
    taps = -(-size // stride)
    after += taps * stride - size
    first, last = (min(cut // stride, taps - 1) for cut in (before, after))
    pads = taps - 1 - first, taps - 1 - last
    return taps, pads, (before - first * stride, after - last * stride)
