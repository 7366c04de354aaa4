"""Fold a factor or an offset for each channel into the layer before, as a BatchNorm or bias is."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...._ncnn import weighted as w
from ...._ncnn.graph import Array, Graph, Layer
from ...._ncnn.layout import CONVOLUTIONS
from ...._ncnn.schema import Sizes

_NORMS = {"LayerNorm": ("gamma", "beta"), "RMSNorm": ("gamma",)}


def fold_affine(graph: Graph, shapes: Mapping[str, Sizes]) -> list[Layer]:
    """`shapes` has those of the blobs that layers other than `Split` make. `tidy` must follow."""
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if layer.type not in {*CONVOLUTIONS, "InnerProduct", *_NORMS}:
            continue
        shape = shapes[graph.producer[layer.outputs[0]].outputs[0]]
        axis = 0 if layer.type in CONVOLUTIONS else len(shape) - 1
        while (after := graph.consumer.get(layer.outputs[0])) and after.type == "BinaryOp":
            values = _by_channel(graph, after, shapes, axis, shape[axis])
            if values is None or not (folded := _folded(layer, after.choice("op_type"), values)):
                break
            layer = layers[layer.name] = replace(folded, outputs=after.outputs)
            del layers[after.name]
    return list(layers.values())


def _by_channel(
    graph: Graph, binary: Layer, shapes: Mapping[str, Sizes], axis: int, count: int
) -> Array | None:
    """Its second operand, if that is a constant which varies along no other axis."""
    if len(binary.inputs) == 1:
        return np.full(count, binary.number("b"), np.float32)
    source = graph.producer[binary.inputs[1]]
    while source.type == "Split":
        source = graph.producer[source.inputs[0]]
    if source.type != "MemoryData":
        return None
    data = source.arrays["data"]
    return data if data.size == shapes[source.outputs[0]][axis] == count else None


def _folded(layer: Layer, kind: str, values: Array) -> Layer | None:
    if kind == "div":
        with np.errstate(divide="ignore"):
            kind, values = "mul", 1 / values
    elif kind == "sub":
        kind, values = "add", -values
    is_product = kind == "mul"
    # A mask is no weight: it would overflow where ncnn computes in fp16.
    if not (is_product or kind == "add") or not np.abs(values).max() < 2**15:
        return None
    roles = _NORMS.get(layer.type, ("weight", "bias"))
    if not is_product and len(roles) < 2:
        return None
    weight = layer.arrays.get(roles[0], np.ones_like(values)).reshape(len(values), -1)
    bias = layer.arrays.get(roles[-1], np.zeros_like(values))
    weight, bias = (
        (weight * values[:, None], bias * values) if is_product else (weight, bias + values)
    )
    if layer.type in _NORMS:
        arrays = dict(zip(roles, (weight.ravel(), bias), strict=False))
        return layer.with_arrays(**arrays).with_params(affine=1)
    return w.with_bias(layer.with_arrays(weight=weight.ravel()), bias)
