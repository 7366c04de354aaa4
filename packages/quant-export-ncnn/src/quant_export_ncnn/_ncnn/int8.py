"""ncnn's int8 forms of a layer. Its files hold inverse scales: ``q = round(x * inv_scale)``."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from . import weighted as w
from .graph import Array, Layer

_TERM, _DYNAMIC_TERM = 8, 18  # The params that make a layer int8.
_INT8_OUTPUT = 100  # Added to the term.
_EQUAL_SHARE = -233
# The weights that have a row in a table, in the order of those rows.
TABLE_ROLES = {
    "Embed": ("weight",),
    "MultiHeadAttention": ("weight_q", "weight_k", "weight_v", "weight_out"),
    **dict.fromkeys(w.RECURRENT, ("weight_input", "weight_hidden")),
}
DYNAMIC_INT8 = frozenset({"Gemm", "SDPA", *TABLE_ROLES})


def weight_rows(layer: Layer, role: str) -> Array:
    """With a row for each scale."""
    count = 1
    if layer.type in w.RECURRENT:
        count = layer.arrays["weight_hidden"].size // layer.integer(0)
    elif role in ("weight_q", "weight_k", "weight_v", "weight_a"):
        count = layer.integer(7 if role == "weight_a" else 0)
    return layer.arrays[role].reshape(count, -1)


def _term(layer: Layer) -> int:
    return _TERM if layer.type in w.STATIC_INT8 | w.RECURRENT else _DYNAMIC_TERM


def is_int8(layer: Layer) -> bool:
    return layer.type in w.STATIC_INT8 | DYNAMIC_INT8 and bool(layer.integer(_term(layer)))


def as_int8(layer: Layer, **arrays: Array) -> Layer:
    """`arrays` are the integer weights and the inverse scales, by role."""
    return w.with_arrays(layer, **arrays).with_params({_term(layer): 2})


def with_int8_output(layer: Layer, inv_scale: float) -> Layer:
    layer = w.with_arrays(layer, output_inv_scale=np.array([inv_scale], np.float32))
    return layer.with_params({_TERM: layer.integer(_TERM) + _INT8_OUTPUT})


def has_int8_output(layer: Layer) -> bool:
    return "output_inv_scale" in layer.arrays


def with_float_output(layer: Layer) -> Layer:
    return layer.with_params({_TERM: layer.integer(_TERM) % _INT8_OUTPUT})


def with_a_by_row(gemm: Layer) -> Layer:
    """The scales of a constant A go by row, so it must not be stored transposed."""
    if "weight_a" not in gemm.arrays or not gemm.integer(2):
        return gemm
    by_row = gemm.arrays["weight_a"].reshape(gemm.integer(9), -1).T.ravel()
    return w.with_arrays(gemm, weight_a=by_row).with_params({2: 0})


def ungrouped(layer: Layer) -> Iterator[Layer]:
    # ncnn's grouped kernel has one weight scale per group, and with a multiple of 8 outputs per
    # group it returns garbage. So only true depthwise layers stay grouped.
    if layer.type != "ConvolutionDepthWise" or "input_inv_scale" not in layer.arrays:
        yield layer
    elif w.is_depthwise(layer):
        yield layer.with_params({_TERM: 1})
    elif w.inputs_per_group(layer) == 1:
        yield from _as_depthwise(layer)
    else:
        yield from _as_convolutions(layer)


def _as_depthwise(layer: Layer) -> Iterator[Layer]:
    """A channel multiplier of m is a depthwise layer over each channel repeated m times."""
    name, multiplier = layer.name, layer.integer(0) // w.groups(layer)
    copies = tuple(f"{name}_copy{i}" for i in range(multiplier))
    stacked, repeated = (f"{name}_stacked",), (f"{name}_repeated",)
    yield Layer("Split", f"{name}_split", layer.inputs, copies)
    yield Layer("Concat", f"{name}_concat", copies, stacked)
    yield Layer("ShuffleChannel", f"{name}_shuffle", stacked, repeated, {0: multiplier})
    yield replace(layer, inputs=repeated).with_params({7: layer.integer(0), _TERM: 1})


def _as_convolutions(layer: Layer) -> Iterator[Layer]:
    """One convolution per group, which is also how ncnn runs the grouped layer inside."""
    name, count = layer.name, w.groups(layer)
    inputs = tuple(f"{name}_in{i}" for i in range(count))
    outputs = tuple(f"{name}_out{i}" for i in range(count))
    params = {key: value for key, value in layer.params.items() if key != 7}
    params |= {0: layer.integer(0) // count, 6: layer.integer(6) // count}
    yield Layer("Slice", f"{name}_slice", layer.inputs, inputs, {0: (_EQUAL_SHARE,) * count})
    for i in range(count):
        arrays = {
            role: array if role == "input_inv_scale" else array.reshape(count, -1)[i]
            for role, array in layer.arrays.items()
        }
        yield Layer("Convolution", f"{name}_group{i}", (inputs[i],), (outputs[i],), params, arrays)
    yield Layer("Concat", f"{name}_concat", outputs, layer.outputs)
