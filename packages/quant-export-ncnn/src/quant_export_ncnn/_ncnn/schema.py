"""The params of each type of ncnn layer: their names, ids and defaults.

A .param file has only the ids. The names are those of ncnn's source, and only the params that we
read or write are listed. Any other is kept as it is.
"""

from collections.abc import Mapping
from typing import NamedTuple

Sizes = tuple[int, ...]
# ncnn seldom converts, so whether a number is an int or a float is part of its value.
Param = int | float | str | tuple[int | float, ...]

# A Gemm's `int8_scale_term` for 8 bits with a scale for each block of so many inputs.
BLOCK_TERMS = {32: 800, 64: 801, 128: 802}
BLOCK = 64  # The size that we write. 32 is slower, and 128 no faster.
QMAX = 127  # ncnn's int8 runs from -127 to 127.
FLOAT_MAX = 3.4028234663852886e38
FP16_MAX = 65504.0
MOST_AXES = 4
# These give a row for each box that they find: the class from 1 on, the score, and four corners.
BOX_LAYERS, BOX_VALUES = ("DetectionOutput", "YoloDetectionOutput", "Yolov3DetectionOutput"), 6
SIZE_READERS = ("Reshape", "Crop", "Interp")  # Of all inputs but the first, they read the sizes.
TO_THE_END = 2**31 - 1  # The end of a `Crop` that cuts nothing off.
EQUAL_SHARE = -233  # The size of a part of a `Slice` that shares what is left with the later ones.
SAME_UPPER, SAME_LOWER = -233, -234  # A convolution's pads that stand for these rules of ONNX.
# The bits of `featmask`, each of which turns a feature off for one layer.
NARROW_FLOATS, VULKAN, WINOGRAD = 1 | 2 | 4, 16, 64
# By rank, the params in which a layer states a blob's sizes, outermost first.
SIZE_NAMES = {1: ("w",), 2: ("h", "w"), 3: ("c", "h", "w"), 4: ("c", "d", "h", "w")}


class Field(NamedTuple):
    """One param of a type of layer.

    Attributes:
        same_as: The param whose value is this one's default.
        choices: For a param that selects a mode, the name of each value from 0 on.
    """

    id: int
    default: Param = 0
    same_as: str | None = None
    choices: tuple[str, ...] = ()


def _fields(**given: int | Field) -> dict[str, Field]:
    return {name: x if isinstance(x, Field) else Field(x) for name, x in given.items()}


ACTIVATIONS = ("none", "relu", "leaky_relu", "clip", "sigmoid", "mish", "hardswish")
_BINARY = ("add", "sub", "mul", "div", "max", "min", "pow", "rsub", "rdiv", "rpow")
_UNARY = (
    *("abs", "neg", "floor", "ceil", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "reciprocal", "tanh", "log10", "round", "trunc"),
)
_REDUCTIONS = ("sum", "sum of magnitudes", "sum of squares", "mean", "max", "min", "prod")
# What `constant_broadcast_type_C` says of a Gemm's bias. With -1 there is none.
_GEMM_BIASES = ("scalar", "by row", "column", "matrix", "by column")

_SIZES = _fields(w=0, h=1, d=11, c=2)
_FUSED = _fields(
    int8_scale_term=8,
    activation_type=Field(9, choices=ACTIVATIONS),
    activation_params=Field(10, ()),
)
_WINDOW = _FUSED | _fields(
    num_output=0,
    kernel_w=Field(1, 1),
    kernel_h=Field(11, same_as="kernel_w"),
    dilation_w=Field(2, 1),
    dilation_h=Field(12, same_as="dilation_w"),
    stride_w=Field(3, 1),
    stride_h=Field(13, same_as="stride_w"),
    pad_left=4,
    pad_right=Field(15, same_as="pad_left"),
    pad_top=Field(14, same_as="pad_left"),
    pad_bottom=Field(16, same_as="pad_top"),
    bias_term=5,
    weight_data_size=6,
    group=Field(7, 1),
)
_DEPTH = _fields(kernel_d=21, dilation_d=22, stride_d=23, pad_front=24, pad_behind=17)
_OUTPUT_PADS = _fields(output_pad_right=18, output_pad_bottom=Field(19, same_as="output_pad_right"))
_CONVOLUTION = _WINDOW | _fields(pad_value=18, dynamic_weight=19)
_DECONVOLUTION = _WINDOW | _OUTPUT_PADS | _fields(output_w=20, output_h=21, dynamic_weight=28)
_RECURRENT = _fields(
    num_output=0,
    weight_data_size=1,
    direction=Field(2, choices=("forward", "reverse", "bidirectional")),
    int8_scale_term=8,
)
_ROW_NORM = _fields(affine_size=0, eps=Field(1, 0.001), affine=Field(2, 1))
_HARD_CURVE = _fields(alpha=Field(0, 0.2), beta=Field(1, 0.5))


def _with_depthwise(
    kind: str, fields: dict[str, Field], *ranks: str
) -> dict[str, dict[str, Field]]:
    return {f"{kind}{form}{rank}": fields for form in ("", "DepthWise") for rank in ranks}


PARAMS: Mapping[str, Mapping[str, Field]] = {
    **_with_depthwise("Convolution", _CONVOLUTION, "", "1D"),
    **_with_depthwise("Convolution", _WINDOW | _DEPTH, "3D"),
    **_with_depthwise("Deconvolution", _DECONVOLUTION, "", "1D"),
    **_with_depthwise(
        "Deconvolution", _WINDOW | _DEPTH | _OUTPUT_PADS | _fields(output_pad_behind=20), "3D"
    ),
    "BatchNorm": _fields(channels=0, eps=1),
    "Bias": _fields(bias_data_size=0),
    "BinaryOp": _fields(op_type=Field(0, choices=_BINARY), with_scalar=1, b=2),
    "Clip": _fields(min=Field(0, -FLOAT_MAX), max=Field(1, FLOAT_MAX)),
    "Concat": _fields(axis=0),
    "Crop": _fields(
        starts=Field(9, ()),
        ends=Field(10, ()),
        axes=Field(11, ()),
        starts_expr=19,
        ends_expr=20,
        axes_expr=21,
    ),
    "CumulativeSum": _fields(axis=0),
    "DeformableConv2D": _WINDOW,
    "Dequantize": _fields(scale_data_size=Field(0, 1), bias_data_size=1),
    "Dropout": _fields(scale=Field(0, 1.0)),
    "ELU": _fields(alpha=Field(0, 0.1)),
    "Eltwise": _fields(op_type=Field(0, choices=("mul", "add", "max")), coeffs=Field(1, ())),
    "Embed": _fields(
        num_output=0, input_dim=1, bias_term=2, weight_data_size=3, int8_scale_term=18
    ),
    "ExpandDims": _fields(axes=Field(3, ())),
    "Flip": _fields(axes=Field(0, ())),
    "GELU": _fields(fast_gelu=0),
    "Gemm": _fields(
        alpha=Field(0, 1.0),
        beta=Field(1, 1.0),
        trans_a=2,
        trans_b=3,
        constant_a=4,
        constant_b=5,
        constant_c=6,
        m=7,
        n=8,
        k=9,
        broadcast_type_c=Field(10, choices=_GEMM_BIASES),
        output_n1m=11,
        output_transpose=14,
        int8_scale_term=18,
    ),
    "GLU": _fields(axis=0),
    "GridSample": _fields(
        sample_type=Field(0, 1, choices=("", "linear", "nearest", "cubic")),
        padding_mode=Field(1, 1, choices=("", "zeros", "border", "reflection")),
        align_corner=2,
    ),
    "GroupNorm": _fields(group=Field(0, 1), channels=1, eps=Field(2, 0.001), affine=Field(3, 1)),
    "GRU": _RECURRENT,
    "HardSigmoid": _HARD_CURVE,
    "HardSwish": _HARD_CURVE,
    "InnerProduct": _FUSED | _fields(num_output=0, bias_term=1, weight_data_size=2),
    "Input": _SIZES,
    "InstanceNorm": _fields(channels=0, eps=Field(1, 0.001), affine=Field(2, 1)),
    "Interp": _fields(
        resize_type=Field(0, choices=("", "nearest", "linear", "cubic")),
        height_scale=Field(1, 1.0),
        width_scale=Field(2, 1.0),
        output_height=3,
        output_width=4,
        align_corner=6,
        size_expr=9,
    ),
    "LayerNorm": _ROW_NORM,
    "LSTM": _RECURRENT | _fields(hidden_size=Field(3, same_as="num_output")),
    "MatMul": _fields(trans_b=0),
    "MemoryData": _SIZES | _fields(load_type=Field(21, 1)),
    "MultiHeadAttention": _fields(
        embed_dim=0,
        num_heads=Field(1, 1),
        weight_data_size=2,
        kdim=Field(3, same_as="embed_dim"),
        vdim=Field(4, same_as="embed_dim"),
        attn_mask=5,
        scale=6,
        kv_cache=7,
        int8_scale_term=18,
    ),
    "Normalize": _fields(scale_data_size=3),
    "Padding": _fields(
        top=0,
        bottom=1,
        left=2,
        right=3,
        mode=Field(4, choices=("constant", "edge", "reflect")),
        value=5,
        per_channel_pad_data_size=6,
        front=7,
        behind=8,
    ),
    "Permute": _fields(order_type=0),
    "PixelShuffle": _fields(upscale_factor=Field(0, 1), mode=1),
    "Pooling": _fields(
        pooling_type=Field(0, choices=("max", "mean")),
        kernel_w=Field(1, 1),
        kernel_h=Field(11, same_as="kernel_w"),
        stride_w=Field(2, 1),
        stride_h=Field(12, same_as="stride_w"),
        pad_left=3,
        pad_right=Field(14, same_as="pad_left"),
        pad_top=Field(13, same_as="pad_left"),
        pad_bottom=Field(15, same_as="pad_top"),
        global_pooling=4,
        pad_mode=Field(5, choices=("full", "valid", "same upper", "same lower")),
        avgpool_count_include_pad=6,
        adaptive_pooling=7,
    ),
    "PReLU": _fields(num_slope=0),
    "Quantize": _fields(scale_data_size=Field(0, 1)),
    "Reduction": _fields(
        operation=Field(0, choices=_REDUCTIONS),
        reduce_all=Field(1, 1),
        coeff=Field(2, 1.0),
        axes=Field(3, ()),
        keepdims=4,
        fixbug0=5,
    ),
    "ReLU": _fields(slope=0),
    "Requantize": _fields(
        scale_in_data_size=Field(0, 1), scale_out_data_size=Field(1, 1), bias_data_size=2
    ),
    "Reorg": _fields(stride=Field(0, 1), mode=1),
    "Reshape": _SIZES | _fields(shape_expr=6, input_batch_axis=12, output_batch_axis=13),
    "RMSNorm": _ROW_NORM,
    "RNN": _RECURRENT,
    "ROIAlign": _fields(
        pooled_width=0, pooled_height=1, spatial_scale=2, sampling_ratio=3, aligned=4, version=5
    ),
    "Scale": _fields(scale_data_size=0, bias_term=1),
    "SDPA": _fields(attn_mask=5, scale=6, kv_cache=7, int8_scale_term=18),
    "SELU": _fields(alpha=0, gamma=1),
    "ShuffleChannel": _fields(group=Field(0, 1), reverse=1),
    "Slice": _fields(slices=Field(0, ()), axis=1),
    "Softmax": _fields(axis=0, fixbug0=1),
    "Squeeze": _fields(axes=Field(3, ())),
    "Tile": _fields(axis=0, tiles=Field(1, 1)),
    "UnaryOp": _fields(op_type=Field(0, choices=_UNARY)),
}
_OF_EVERY_LAYER = _fields(shape_hints=30, featmask=31)


def field_of(layer_type: str, name: str) -> Field:
    return _OF_EVERY_LAYER.get(name) or PARAMS[layer_type][name]


def encode(layer_type: str, named: Mapping[str, Param]) -> dict[int, Param]:
    """Turn params by name into params by id. A mode may be given by its name."""
    params = {}
    for name, value in named.items():
        field = field_of(layer_type, name)
        is_mode = isinstance(value, str) and bool(field.choices)
        params[field.id] = field.choices.index(value) if is_mode else value
    return params


def size_params(shape: Sizes) -> dict[str, Param]:
    """The params with which an `Input`, a `MemoryData` or a `Reshape` states this shape."""
    return dict(zip(SIZE_NAMES[len(shape)], map(int, shape), strict=True))
