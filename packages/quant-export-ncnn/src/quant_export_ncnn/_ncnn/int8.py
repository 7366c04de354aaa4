"""ncnn's int8 forms of a layer. Its files hold inverse scales: ``q = round(x * inv_scale)``."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from . import weighted as w
from .graph import Array, Layer, new_layer
from .schema import EQUAL_SHARE

_INT8_OUTPUT = 100  # Added to the `int8_scale_term`.
# The weights that have a row in a table, in the order of those rows.
TABLE_ROLES = {
    "Embed": ("weight",),
    "MultiHeadAttention": ("weight_q", "weight_k", "weight_v", "weight_out"),
    **dict.fromkeys(w.RECURRENT, ("weight_input", "weight_hidden")),
}
DYNAMIC_INT8 = frozenset({"Gemm", "SDPA", *TABLE_ROLES})


def weight_rows(layer: Layer, role: str) -> Array:
    """A layer's weights, with a row for each scale."""
    count = 1
    if layer.type in w.RECURRENT:
        count = layer.arrays["weight_hidden"].size // w.outputs(layer)
    elif role in ("weight_q", "weight_k", "weight_v", "weight_a"):
        count = layer.integer("m" if role == "weight_a" else "embed_dim")
    return layer.arrays[role].reshape(count, -1)


def is_int8(layer: Layer) -> bool:
    return layer.type in w.STATIC_INT8 | DYNAMIC_INT8 and bool(layer.integer("int8_scale_term"))


def as_int8(layer: Layer, **arrays: Array) -> Layer:
    """The layer in its int8 form.

    `arrays` are the integer weights and the inverse scales, by role.
    """
    return layer.with_arrays(**arrays).with_params(int8_scale_term=2)


def with_int8_output(layer: Layer, inv_scale: float) -> Layer:
    layer = layer.with_arrays(output_inv_scale=np.array([inv_scale], np.float32))
    return layer.with_params(int8_scale_term=layer.integer("int8_scale_term") + _INT8_OUTPUT)


def has_int8_output(layer: Layer) -> bool:
    return "output_inv_scale" in layer.arrays


def with_float_output(layer: Layer) -> Layer:
    return layer.with_params(int8_scale_term=layer.integer("int8_scale_term") % _INT8_OUTPUT)


def with_a_by_row(gemm: Layer) -> Layer:
    """The scales of a constant A go by row, so it must not be stored transposed."""
    if "weight_a" not in gemm.arrays or not gemm.integer("trans_a"):
        return gemm
    by_row = gemm.arrays["weight_a"].reshape(gemm.integer("k"), -1).T.ravel()
    return gemm.with_arrays(weight_a=by_row).with_params(trans_a=0)


def ungrouped(layer: Layer) -> Iterator[Layer]:
    # ncnn's grouped kernel has one weight scale per group, and with a multiple of 8 outputs per
    # group it returns garbage. So only true depthwise layers stay grouped.
    if layer.type != "ConvolutionDepthWise" or "input_inv_scale" not in layer.arrays:
        yield layer
    elif w.is_depthwise(layer):
        yield layer.with_params(int8_scale_term=1)
    elif w.inputs_per_group(layer) == 1:
        yield from _as_depthwise(layer)
    else:
        yield from _as_convolutions(layer)


def _as_depthwise(layer: Layer) -> Iterator[Layer]:
    """A channel multiplier of m is a depthwise layer over each channel repeated m times."""
    name, multiplier = layer.name, w.outputs(layer) // w.groups(layer)
    copies = tuple(f"{name}+copy{i}" for i in range(multiplier))
    stacked, repeated = (f"{name}+stacked",), (f"{name}+repeated",)
    yield Layer("Split", f"{name}+split", layer.inputs, copies)
    yield Layer("Concat", f"{name}+concat", copies, stacked)
    yield new_layer("ShuffleChannel", f"{name}+shuffle", stacked, repeated, group=multiplier)
    yield replace(layer, inputs=repeated).with_params(group=w.outputs(layer), int8_scale_term=1)


def _as_convolutions(layer: Layer) -> Iterator[Layer]:
    """One convolution per group, which is also how ncnn runs the grouped layer inside."""
    name, count = layer.name, w.groups(layer)
    inputs = tuple(f"{name}+in{i}" for i in range(count))
    outputs = tuple(f"{name}+out{i}" for i in range(count))
    size = layer.integer("weight_data_size") // count
    one = layer.without_params("group")
    params = one.with_params(num_output=w.outputs(layer) // count, weight_data_size=size).params
    yield new_layer("Slice", f"{name}+slice", layer.inputs, inputs, slices=(EQUAL_SHARE,) * count)
    for i in range(count):
        arrays = {
            role: array if role == "input_inv_scale" else array.reshape(count, -1)[i]
            for role, array in layer.arrays.items()
        }
        yield Layer("Convolution", f"{name}+group{i}", (inputs[i],), (outputs[i],), params, arrays)
    yield Layer("Concat", f"{name}+concat", outputs, layer.outputs)
