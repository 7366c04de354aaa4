"""The nodes of an ONNX graph that have constant weights."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...._errors import QuantizeError
from ...._model.origin import Origin
from ...._ncnn.graph import Array

_WEIGHTED_OPS = {"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "Gather"}
_WEIGHTED_OPS |= {"LSTM", "GRU", "RNN"}
_REARRANGING_OPS = {"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}


def find_weights(graph: ir.Graph) -> Iterator[tuple[ir.Node, Origin, Array]]:
    """Each matrix or kernel of constant weights, with the node that reads it."""
    for node in (x for x in graph.all_nodes() if x.op_type in _WEIGHTED_OPS):
        output = node.outputs[0].name or ""
        name = node.name or output
        for weight_name, weight in _constant_inputs(node):
            if not np.isfinite(weight).all():
                raise QuantizeError(
                    f"The weights {weight_name!r} of node {name!r} hold NaN or infinity. "
                    "Export the model from a sound checkpoint."
                )
            if weight.ndim >= 2 and weight.size:
                yield node, Origin(name, weight_name, output, weight.size), weight


def as_filters(node: ir.Node, weight: Array) -> Array:
    """The node's weights with a row for each output channel, as ncnn keeps them."""
    if node.op_type == "ConvTranspose":
        grouped = weight.reshape(node.attributes.get_int("group", 1), -1, *weight.shape[1:])
        return grouped.swapaxes(1, 2).reshape(len(grouped) * weight.shape[1], -1)
    if node.op_type in ("Conv", "DeformConv") or node.attributes.get_int("transB"):
        return weight.reshape(len(weight), -1)
    return weight.reshape(-1, weight.shape[-1]).T


def _constant_inputs(node: ir.Node) -> Iterator[tuple[str, Array]]:
    # What follows is a bias.
    for value in node.inputs[: 3 if node.op_type in ("LSTM", "GRU", "RNN") else 2]:
        while value and (maker := value.producer()) and maker.op_type in _REARRANGING_OPS:
            value = maker.inputs[0]
        tensor = ir.convenience.get_const_tensor(value) if value else None
        if value and tensor is not None and tensor.dtype == ir.DataType.FLOAT:
            yield value.name or "", tensor.numpy()
