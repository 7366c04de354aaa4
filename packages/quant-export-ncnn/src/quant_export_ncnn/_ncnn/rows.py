"""The fast forms of a linear layer over the rows of a matrix, such as tokens.

Plans hold it as an `InnerProduct`, which ncnn computes several times more slowly than any of these.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from . import weighted as w
from .builder import BINARY, Sizes
from .graph import Array, Graph, Layer, Param, chain, helper
from .int8 import as_int8

_ACTIVATIONS = {
    w.RELU: "ReLU",
    w.LEAKY_RELU: "ReLU",
    w.CLIP: "Clip",
    w.SIGMOID: "Sigmoid",
    w.MISH: "Mish",
    w.HARDSWISH: "HardSwish",
}
_NO_BIAS, _BIAS_BY_COLUMN = -1, 4
_MOST_BIAS = 2**12  # Well within fp16.


def in_fast_forms(graph: Graph, per_token: bool = False) -> Graph:
    """If `per_token`, int8 layers round each row by its own range, and not by their scale."""

    def parts(layer: Layer) -> Iterator[Layer]:
        if "input_inv_scale" not in layer.arrays:
            gemm = _gemm(layer, layer.arrays.get("bias"))
            return chain(layer, [gemm, *_activation(layer)], "rows")
        return _as_int8_gemm(layer) if per_token else _as_convolution(layer)

    return graph.with_replaced({layer.name: parts(layer) for layer in graph if layer.over_rows})


def _gemm(layer: Layer, bias: Array | None) -> Layer:
    params = {3: 1, 5: 1, 6: 1, 8: w.outputs(layer), 9: w.input_channels(layer)}
    params[10] = _NO_BIAS if bias is None else _BIAS_BY_COLUMN
    arrays = {"weight_b": layer.arrays["weight"]} | ({} if bias is None else {"bias": bias})
    return Layer("Gemm", layer.name, (), (), params, arrays)


def _activation(layer: Layer) -> list[Layer]:
    kind, arguments = w.activation(layer)
    return (
        [helper(layer, _ACTIVATIONS[kind], "activation", dict(enumerate(arguments)))]
        if kind
        else []
    )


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
        name = f"{layer.name}_{kind}_data"
        yield Layer("MemoryData", name, (), (name,), {0: len(data), 1: 1}, {"data": data})
        parts.append(Layer("BinaryOp", f"{layer.name}_{kind}", ("", name), (), {0: BINARY[kind]}))
    yield from chain(layer, [*parts, *_activation(layer)], "rows")


def _as_convolution(layer: Layer) -> Iterator[Layer]:
    """It computes the very same integers, between two transpositions."""
    params: dict[int, Param] = {k: x for k, x in layer.params.items() if k not in (1, 2)}
    params |= {1: 1, 5: layer.integer(1), 6: layer.integer(2)}
    parts = [
        helper(layer, "Permute", "columns", {0: 1}),
        helper(layer, "Reshape", "image", {0: -1, 1: 1, 2: w.input_channels(layer)}),
        replace(layer, type="Convolution", params=params, over_rows=False),
        helper(layer, "Reshape", "matrix", {0: -1, 1: w.outputs(layer)}),
        helper(layer, "Permute", "rows", {0: 1}),
    ]
    return chain(layer, parts, "rows")


def with_rows_marked(graph: Graph, shapes: Mapping[str, Sizes]) -> Graph:
    """`shapes` are by blob, with the batch first."""

    def is_over_rows(layer: Layer) -> bool:
        shape = shapes[layer.inputs[0]][1:]
        return len(shape) == 2 and shape[0] > 1 and shape[1] == w.input_channels(layer)

    return Graph(
        replace(x, over_rows=True) if x.type == "InnerProduct" and is_over_rows(x) else x
        for x in graph
    )
