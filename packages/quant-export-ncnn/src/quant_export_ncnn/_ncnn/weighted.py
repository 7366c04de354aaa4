"""The geometry, weights and fused activation of the layers that multiply by weights."""

from collections.abc import Sequence

import numpy as np

from .graph import Array, Layer
from .layout import CONVOLUTIONS
from .schema import SAME_UPPER, WINOGRAD

STATIC_INT8 = frozenset({"Convolution", "ConvolutionDepthWise", "InnerProduct"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
_OTHERS = {"InnerProduct", "Gemm", "MatMul", "Einsum", "MultiHeadAttention", "SDPA", "Embed"}
# Every layer that a user could expect in int8. The report accounts for each of them.
WEIGHTED = CONVOLUTIONS | _OTHERS | RECURRENT
PAD_NAMES = ("pad_left", "pad_right", "pad_top", "pad_bottom")


def outputs(layer: Layer) -> int:
    """The number of output channels."""
    return layer.integer("num_output")


def weight_count(layer: Layer) -> int:
    return sum(x.size for role, x in layer.arrays.items() if role.startswith("weight"))


def filters(layer: Layer) -> Array:
    """The weights of a convolution or inner product, as one row per output channel."""
    return layer.arrays["weight"].reshape(outputs(layer), -1)


def groups(layer: Layer) -> int:
    return layer.integer("group") if "DepthWise" in layer.type else 1


def kernel(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, "kernel")


def dilations(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, "dilation")


def strides(layer: Layer) -> tuple[int, int]:
    return _width_and_height(layer, "stride")


def _width_and_height(layer: Layer, name: str) -> tuple[int, int]:
    if layer.type == "InnerProduct":
        return 1, 1
    return layer.integer(f"{name}_w"), layer.integer(f"{name}_h")


def pads(layer: Layer) -> tuple[int, ...]:
    """Left, right, top and bottom. A negative one stands for a rule, such as SAME_UPPER."""
    return (0, 0, 0, 0) if layer.type == "InnerProduct" else tuple(map(layer.integer, PAD_NAMES))


def pads_for(layer: Layer, *sizes: int) -> tuple[int, ...]:
    """The `pads`, with a rule worked out for an input of this width and height."""
    if (rule := pads(layer)[0]) >= 0:
        return pads(layer)
    sides: list[int] = []
    for size, k, step, gap in zip(
        sizes, kernel(layer), strides(layer), dilations(layer), strict=True
    ):
        total = max((k - 1) * gap - (size - 1) % step, 0)
        before = total // 2 if rule == SAME_UPPER else total - total // 2
        sides += before, total - before
    return tuple(sides)


def is_padded(layer: Layer) -> bool:
    return any(pads(layer))


def pad_value(layer: Layer) -> float:
    return 0.0 if layer.type == "InnerProduct" else layer.number("pad_value")


def inputs_per_group(layer: Layer) -> int:
    width, height = kernel(layer)
    return layer.integer("weight_data_size") // (outputs(layer) * width * height)


def input_channels(layer: Layer) -> int:
    return inputs_per_group(layer) * groups(layer)


def with_one_tap(layer: Layer) -> Layer:
    """A copy with the same params and next to no weights, for estimates of work."""
    if "weight" not in layer.arrays:
        return layer
    return layer.with_arrays(weight=np.ones(outputs(layer), np.float32))


def with_bias(layer: Layer, bias: Array) -> Layer:
    return layer.with_arrays(bias=bias).with_params(bias_term=1)


def activation(layer: Layer) -> tuple[str, tuple[float, ...]]:
    """The name of the fused activation, which may be "none", and its arguments."""
    return layer.choice("activation_type"), layer.numbers("activation_params")


def has_activation(layer: Layer) -> bool:
    return layer.choice("activation_type") != "none"


def with_activation(layer: Layer, kind: str, arguments: Sequence[float] = ()) -> Layer:
    layer = layer.without_params("activation_type", "activation_params")
    layer = layer if kind == "none" else layer.with_params(activation_type=kind)
    return layer.with_params(activation_params=tuple(arguments)) if arguments else layer


def is_depthwise(layer: Layer) -> bool:
    """Whether ncnn uses its depthwise kernels, rather than one convolution per group."""
    return (
        layer.type == "ConvolutionDepthWise"
        and groups(layer) == outputs(layer)
        and inputs_per_group(layer) == 1
    )


def may_use_winograd(layer: Layer) -> bool:
    """Whether any CPU could run this layer in int8 with Winograd."""
    is_plain = dilations(layer) == strides(layer) == (1, 1)
    return is_plain and kernel(layer) == (3, 3) and not is_depthwise(layer)


def without(layer: Layer, features: int) -> Layer:
    """A copy for which these bits of the `featmask` turn features off."""
    return layer.with_params(featmask=layer.integer("featmask") | features)


def goes_without(layer: Layer, feature: int) -> bool:
    return bool(layer.integer("featmask") & feature)


def without_winograd(layer: Layer) -> Layer:
    return without(layer, WINOGRAD)
