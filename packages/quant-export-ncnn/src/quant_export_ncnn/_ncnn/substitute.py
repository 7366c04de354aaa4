"""Layers that ncnn has no static int8 form of, written as layers that it has one of.

The layer with the weights keeps its name, and the float result stays the same.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from . import weighted as w
from .graph import Graph, Layer, chain, helper

_HEIGHT = {3: (1,)}  # The axis that `ExpandDims` adds and `Squeeze` takes away.
_TO_THE_END = 2**31 - 1
# A transposed convolution pays in int8 unless it has few inputs, or mostly multiplies zeros.
_LEAST_INPUTS, _MOST_WASTE = 4, 2.0


def substitute(graph: Graph, needed: Collection[str] = ()) -> Graph:
    """The layers named in `needed` are rewritten even where that is slower."""
    graph = Graph(part for x in graph for part in _substitute(x, x.name in needed))
    for layer in graph.layers:  # From one Conv1d to the next, the blob can keep its height.
        follower = graph.consumer.get(layer.outputs[0]) if layer.type == "Squeeze" else None
        if not follower or follower.type != "ExpandDims":
            continue
        reader = graph.consumer.get(follower.outputs[0])
        if layer.params == follower.params == _HEIGHT and reader and len(reader.inputs) == 1:
            graph = Graph(
                replace(x, inputs=layer.inputs) if x.name == reader.name else x
                for x in graph
                if x.name not in (layer.name, follower.name)
            )
    return graph


def _substitute(layer: Layer, needed: bool) -> Iterator[Layer]:
    kind = layer.type.replace("DepthWise", "")
    if kind == "Gemm" and _is_linear(layer):
        yield _as_inner_product(layer)
    elif kind == "Convolution1D" and "weight" in layer.arrays:
        yield from chain(layer, [_heightened(layer), _as_2d(layer), _lowered(layer)])
    elif kind in ("Deconvolution", "Deconvolution1D") and _can_shuffle(layer, needed):
        yield from chain(layer, list(_as_shuffled(layer)))
    else:
        yield layer


def _heightened(layer: Layer) -> Layer:
    return helper(layer, "ExpandDims", "expand", {**_HEIGHT})


def _lowered(layer: Layer) -> Layer:
    return helper(layer, "Squeeze", "squeeze", {**_HEIGHT})


def _is_linear(gemm: Layer) -> bool:
    """Whether it multiplies each row of its one input by constant weights."""
    plain = not any(map(gemm.integer, (2, 4, 11, 14))) and len(gemm.inputs) == 1
    return plain and "weight_b" in gemm.arrays and gemm.integer(10) in (-1, 0, 4)


def _as_inner_product(gemm: Layer) -> Layer:
    outputs, alpha = gemm.integer(8), np.float32(gemm.number(0, 1))
    weight = gemm.arrays["weight_b"] * alpha
    arrays = {"weight": weight if gemm.integer(3) else weight.reshape(-1, outputs).T.ravel()}
    if "bias" in gemm.arrays:
        factor = alpha * np.float32(gemm.number(1, 1))
        arrays["bias"] = np.broadcast_to(gemm.arrays["bias"], outputs) * factor
    params = {0: outputs, 1: len(arrays) - 1, 2: weight.size}
    return replace(gemm, type="InnerProduct", params=params, arrays=arrays)


def _as_2d(layer: Layer) -> Layer:
    vertical = min(layer.integer(4), 0)  # A negative one stands for a rule, such as SAME_UPPER.
    params = {11: 1, 12: 1, 13: 1, 14: vertical, 16: vertical}
    return replace(layer, type=layer.type.removesuffix("1D")).with_params(params)


def _can_shuffle(layer: Layer, needed: bool) -> bool:
    if "weight" not in layer.arrays or layer.integer(20) or layer.integer(21):
        return False
    is_1d = layer.type.endswith("1D")
    stride, vertical = w.strides(layer)
    width, height = w.kernel(_as_2d(layer) if is_1d else layer)
    if stride != vertical or w.dilations(layer) != (1, 1) or min(w.pads(layer)) < 0:
        return False
    sizes = [width] if is_1d else [width, height]
    waste = np.prod([-(-size // stride) * stride / size for size in sizes])
    inputs = layer.integer(6) // (layer.integer(0) * width * height)
    return needed or bool(inputs >= _LEAST_INPUTS and waste <= _MOST_WASTE)


def _as_shuffled(layer: Layer) -> Iterator[Layer]:
    """Each output pixel's place within a stride becomes a channel, which is then moved there."""
    is_1d, stride, outputs = layer.type.endswith("1D"), layer.integer(3, 1), layer.integer(0)
    flat = _as_2d(layer) if is_1d else layer
    (width, height), (left, right, top, bottom) = w.kernel(flat), w.pads(flat)
    extra_right = layer.integer(18)
    extra_bottom, rows = (0, 1) if is_1d else (layer.integer(19, extra_right), stride)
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
    params = {key: value for key, value in layer.params.items() if key in (5, 7, 9, 10)}
    params |= {0: outputs * rows * stride, 1: across, 11: down, 6: weight.size}
    params |= dict(zip((4, 15, 14, 16), (*left_right, *top_bottom), strict=True))
    kind = flat.type.replace("Deconvolution", "Convolution")

    if is_1d:
        yield _heightened(layer)
    yield replace(layer, type=kind, params=params, arrays=arrays)
    if is_1d:
        yield helper(layer, "Reshape", "places", {0: -1, 1: stride, 2: outputs})
        yield helper(layer, "Permute", "shuffle", {0: 1})
        yield helper(layer, "Reshape", "join", {0: -1, 1: outputs})
    elif stride > 1:
        yield helper(layer, "PixelShuffle", "shuffle", {0: stride})
    cuts = [cut_x] if is_1d else [cut_y, cut_x]
    if any(map(any, cuts)):
        starts, ends = tuple(a for a, _ in cuts), tuple(-b or _TO_THE_END for _, b in cuts)
        yield helper(layer, "Crop", "crop", {9: starts, 10: ends, 11: (1, 2)[: len(cuts)]})


def _axis(
    size: int, stride: int, before: int, after: int
) -> tuple[int, tuple[int, int], tuple[int, int]]:
    """The convolution's kernel size and padding, and what is left to cut off after the shuffle."""
    taps = -(-size // stride)
    after += taps * stride - size
    first, last = (min(cut // stride, taps - 1) for cut in (before, after))
    pads = taps - 1 - first, taps - 1 - last
    return taps, pads, (before - first * stride, after - last * stride)
