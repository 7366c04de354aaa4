"""The named params of the layers that multiply by weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .graph import Array, Layer
from .layout import CONVOLUTIONS

STATIC_INT8 = frozenset({"Convolution", "ConvolutionDepthWise", "InnerProduct"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
_OTHERS = {"InnerProduct", "Gemm", "MatMul", "Einsum", "MultiHeadAttention", "SDPA", "Embed"}
# Every layer that a user could expect in int8. The report accounts for each of them.
WEIGHTED = CONVOLUTIONS | _OTHERS | RECURRENT

ACTIVATION, ACTIVATION_ARGUMENTS, PAD_VALUE = 9, 10, 18
_FEATURES_OFF = 31
NARROW_FLOATS, VULKAN, WINOGRAD = 1 | 2 | 4, 16, 64
SAME_UPPER, SAME_LOWER = -233, -234
RELU, LEAKY_RELU, CLIP, SIGMOID, MISH, HARDSWISH = range(1, 7)


def outputs(layer: Layer) -> int:
    """The number of output channels."""
    return layer.integer(0)


def weight_count(layer: Layer) -> int:
    return sum(x.size for role, x in layer.arrays.items() if role.startswith("weight"))


def filters(layer: Layer) -> Array:
    """The weights of a convolution or inner product, as one row per output channel."""
    return layer.arrays["weight"].reshape(layer.integer(0), -1)


def groups(layer: Layer) -> int:
    return layer.integer(7, 1) if layer.type == "ConvolutionDepthWise" else 1


def kernel(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, 1)


def dilations(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, 2)


def strides(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, 3)


def pads(layer: Layer) -> tuple[int, int, int, int]:
    """Left, right, top and bottom. A negative one stands for a rule, such as SAME_UPPER."""
    left = layer.integer(4)
    top = layer.integer(14, left)
    return left, layer.integer(15, left), top, layer.integer(16, top)


def pads_for(layer: Layer, *sizes: int) -> tuple[int, ...]:
    """`pads`, with a rule worked out for an input of this width and height."""
    if (rule := pads(layer)[0]) >= 0:
        return pads(layer)
    axes = zip(sizes, kernel(layer), strides(layer), dilations(layer), strict=True)
    totals = [max((k - 1) * d - (size - 1) % s, 0) for size, k, s, d in axes]
    return tuple((x + (side == (rule == SAME_UPPER))) // 2 for x in totals for side in (0, 1))


def inputs_per_group(layer: Layer) -> int:
    width, height = kernel(layer)
    return layer.integer(6) // (layer.integer(0) * width * height)


def input_channels(layer: Layer) -> int:
    if layer.type == "InnerProduct":
        return layer.integer(2) // layer.integer(0)
    return inputs_per_group(layer) * groups(layer)


def is_padded(layer: Layer) -> bool:
    return layer.type != "InnerProduct" and any(pads(layer))


def with_arrays(layer: Layer, **arrays: Array) -> Layer:
    return replace(layer, arrays={**layer.arrays, **arrays})


def with_one_tap(layer: Layer) -> Layer:
    """With its params, and next to no weights."""
    return (
        with_arrays(layer, weight=np.ones(outputs(layer), np.float32))
        if "weight" in layer.arrays
        else layer
    )


def with_bias(layer: Layer, bias: Array) -> Layer:
    return with_arrays(layer, bias=bias).with_params({1 if layer.type == "InnerProduct" else 5: 1})


def with_pad_value(layer: Layer, value: float) -> Layer:
    return layer.with_params({PAD_VALUE: float(value)})


def activation(layer: Layer) -> tuple[int, tuple[float, ...]]:
    """The kind of the fused activation, which is 0 for none, and its arguments."""
    return layer.integer(ACTIVATION), layer.numbers(ACTIVATION_ARGUMENTS)


def with_activation(layer: Layer, kind: int, arguments: Sequence[float] = ()) -> Layer:
    params = {k: x for k, x in layer.params.items() if k not in (ACTIVATION, ACTIVATION_ARGUMENTS)}
    params |= {ACTIVATION: kind} if kind else {}
    params |= {ACTIVATION_ARGUMENTS: tuple(arguments)} if arguments else {}
    return replace(layer, params=params)


def is_depthwise(layer: Layer) -> bool:
    """Whether ncnn uses its depthwise kernels, rather than one convolution per group."""
    return (
        layer.type == "ConvolutionDepthWise"
        and groups(layer) == layer.integer(0)
        and inputs_per_group(layer) == 1
    )


def may_use_winograd(layer: Layer) -> bool:
    """Whether any CPU could run this layer in int8 with Winograd."""
    return (
        layer.type != "InnerProduct"
        and not is_depthwise(layer)
        and kernel(layer) == (3, 3)
        and dilations(layer) == strides(layer) == (1, 1)
    )


def without(layer: Layer, features: int) -> Layer:
    return layer.with_params({_FEATURES_OFF: layer.integer(_FEATURES_OFF) | features})


def goes_without(layer: Layer, feature: int) -> bool:
    return bool(layer.integer(_FEATURES_OFF) & feature)


def without_winograd(layer: Layer) -> Layer:
    return without(layer, WINOGRAD)


def _width_and_height(layer: Layer, key: int) -> tuple[int, int]:
    width = layer.integer(key, 1)
    return width, layer.integer(key + 10, width)
