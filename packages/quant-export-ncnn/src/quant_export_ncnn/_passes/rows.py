"""The fast forms of a linear layer over the rows of a matrix, such as tokens.

Plans hold it as an `InnerProduct`, which ncnn computes several times more slowly than any of these.
"""

from collections.abc import Collection, Iterator

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer, chain, helper, new_layer
from .._ncnn.int8 import as_int8
from .._ncnn.layers import activation_layers, constant
from .._ncnn.schema import BLOCK, BLOCK_TERMS, PARAMS

_NO_BIAS = -1
_MOST_BIAS = 2**12  # Well within fp16.


def in_fast_forms(graph: Graph, per_token: bool = False, float_gemm: bool = True) -> Graph:
    """Write linear layers over rows in the forms that ncnn runs fastest.

    If `per_token`, int8 layers round each row by its own range, and not by their scale. Without
    `float_gemm`, float layers stay as they are.
    """

    def parts(layer: Layer) -> Iterator[Layer]:
        if "input_inv_scale" not in layer.arrays:
            gemm = _gemm(layer, layer.arrays.get("bias"))
            return chain(layer, [gemm, *activation_layers(layer)], "rows")
        if layer.arrays["weight_inv_scales"].ndim == 2:
            return _as_gemm_of_blocks(layer)
        return _as_int8_gemm(layer) if per_token else _as_convolution(layer)

    layers = (x for x in graph if x.over_rows and (float_gemm or "input_inv_scale" in x.arrays))
    return graph.with_replaced({layer.name: parts(layer) for layer in layers})


def _gemm(layer: Layer, bias: Array | None) -> Layer:
    gemm = new_layer("Gemm", layer.name, (), (), trans_b=1, constant_b=1, constant_c=1)
    gemm = gemm.with_params(n=w.outputs(layer), k=w.input_channels(layer))
    gemm = gemm.with_arrays(weight_b=layer.arrays["weight"])
    if bias is None:
        return gemm.with_params(broadcast_type_c=_NO_BIAS)
    return gemm.with_params(broadcast_type_c="by column").with_arrays(bias=bias)


def _as_int8_gemm(layer: Layer) -> Iterator[Layer]:
    """Gemm has one scale for all weights, so a product after it gives each output its own."""
    inv_scales, is_alive = layer.arrays["weight_inv_scales"], w.filters(layer).any(1)
    shared = np.median(inv_scales[is_alive] if is_alive.any() else inv_scales, keepdims=True)
    factors = np.where(is_alive, shared / inv_scales, np.float32(1))
    bias, columns = layer.arrays.get("bias"), {"mul": factors}
    if bias is not None and np.abs(bias / factors).max() > _MOST_BIAS:
        columns["add"] = bias
        bias = None
    gemm = _gemm(layer, None if bias is None else bias / factors)
    parts = [as_int8(gemm, inv_scales_weight_b=shared)]
    for kind, data in columns.items():
        name = f"{layer.name}+{kind}_data"
        yield constant(name, data[None])
        parts.append(new_layer("BinaryOp", f"{layer.name}+{kind}", ("", name), (), op_type=kind))
    yield from chain(layer, [*parts, *activation_layers(layer)], "rows")


def _as_gemm_of_blocks(layer: Layer) -> Iterator[Layer]:
    gemm = _gemm(layer, layer.arrays.get("bias")).with_params(int8_scale_term=BLOCK_TERMS[BLOCK])
    gemm = gemm.with_arrays(inv_scales_weight_b=layer.arrays["weight_inv_scales"].ravel())
    return chain(layer, [gemm, *activation_layers(layer)], "rows")


def with_vectors_convolved(graph: Graph, names: Collection[str]) -> Graph:
    """Write these `InnerProduct` layers, where they are int8, as convolutions of one pixel.

    Only that has ARM's dot products, so it takes a third of the work.
    """

    def parts(layer: Layer) -> Iterator[Layer]:
        pixel = helper(layer, "Reshape", "pixel", w=1, h=1, c=w.input_channels(layer))
        vector = helper(layer, "Reshape", "vector", w=w.outputs(layer))
        return chain(layer, [pixel, _convolution(layer), vector], "pixel")

    int8 = (x for x in graph if x.name in names and "input_inv_scale" in x.arrays)
    return graph.with_replaced({layer.name: parts(layer) for layer in int8})


def _convolution(layer: Layer) -> Layer:
    names = (*PARAMS[layer.type], "featmask")
    params = {name: layer.get(name) for name in names if layer.has(name) or name == "bias_term"}
    convolution = new_layer("Convolution", layer.name, (), (), kernel_w=1, **params)
    return convolution.with_arrays(**layer.arrays)


def _as_convolution(layer: Layer) -> Iterator[Layer]:
    """A 1 x 1 convolution between two transpositions, which computes the very same integers."""
    parts = [
        helper(layer, "Permute", "columns", order_type=1),
        helper(layer, "Reshape", "image", w=-1, h=1, c=w.input_channels(layer)),
        _convolution(layer),
        helper(layer, "Reshape", "matrix", w=-1, h=w.outputs(layer)),
        helper(layer, "Permute", "rows", order_type=1),
    ]
    return chain(layer, parts, "rows")
