"""Small patterns of layers that several passes look for."""

from typing import NamedTuple

import numpy as np

from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.layers import constant_sizes, is_binary
from .._ncnn.schema import Sizes
from .context import Context

# A mask is no weight: it would overflow where ncnn computes in fp16.
_MOST_FOLDED = 2.0**15


class Affine(NamedTuple):
    """A `BinaryOp` that multiplies each channel by one of `values`, or adds it."""

    layer: Layer
    is_sum: bool
    values: Array

    @property
    def is_scalar(self) -> bool:
        return len(self.layer.inputs) == 1


def source_of(graph: Graph, blob: str) -> str:
    """The blob that this one is a copy of, past any `Split`."""
    while (layer := graph.producer[blob]).type == "Split":
        blob = layer.inputs[0]
    return blob


def shape_of(graph: Graph, blob: str, context: Context) -> Sizes:
    """The blob's shape without the batch. It is empty for a blob that a pass has added."""
    return context.shapes.get(source_of(graph, blob), (1,))[1:]


def constant_of(graph: Graph, blob: str) -> Array | None:
    """The blob's values, if it is a constant."""
    layer = graph.producer[source_of(graph, blob)]
    if layer.type != "MemoryData" or not layer.arrays:
        return None
    return layer.arrays["data"].reshape(constant_sizes(layer))


def affine_after(graph: Graph, blob: str, axis: int, context: Context) -> Affine | None:
    """The reader of `blob`, if it applies a constant that varies along no axis but this one."""
    layer, shape = graph.consumer.get(blob), shape_of(graph, blob, context)
    if not (layer and shape and is_binary(layer, "add", "sub", "mul", "div")):
        return None
    if layer.integer("with_scalar"):
        values = np.full(shape[axis], layer.number("b"), np.float32)
    else:
        is_first = layer.inputs[0] == blob
        found = constant_of(graph, layer.inputs[1 if is_first else 0])
        if found is None or not (is_first or is_binary(layer, "add", "mul")):
            return None
        # ncnn lines a vector up with the outermost axis, if their sizes agree.
        is_lined_up = found.ndim == len(shape) or (found.ndim == 1 and axis == 0)
        if not is_lined_up or not found.size == found.shape[axis] == shape[axis]:
            return None
        values = found.ravel()
    with np.errstate(divide="ignore"):
        values = {"sub": np.negative, "div": np.reciprocal}.get(
            layer.choice("op_type"), np.asarray
        )(values)
    if not np.abs(values).max() < _MOST_FOLDED:
        return None
    return Affine(layer, is_binary(layer, "add", "sub"), values)
