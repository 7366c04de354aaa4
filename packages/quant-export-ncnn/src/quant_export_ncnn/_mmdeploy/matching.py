"""Pairs the layers of an ncnn model with the nodes of the ONNX model that it was converted from.

Converters may drop the names, so the weights decide.
"""

import numpy as np
import onnx_ir as ir

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph
from .graphs import table_filters

_LEAST_COSINE = 1 - 1e-6


def match_nodes(graph: Graph, onnx: ir.Graph) -> dict[str, ir.Node]:
    """The node with the same filters, by the name of each layer that a table can make int8."""
    left = {node: filters for node in onnx if (filters := table_filters(node)) is not None}
    matches = {}
    for layer in (x for x in graph if x.type in w.STATIC_INT8 and "weight" in x.arrays):
        # Nodes that share their weights are told apart by their order.
        if node := next((x for x in left if _are_multiples(w.filters(layer), left[x])), None):
            matches[layer.name] = node
            del left[node]
    return matches


def _are_multiples(ours: Array, theirs: Array) -> bool:
    """Whether each filter is a multiple of the other's, as after folding a BatchNorm."""
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    # In sum, since float16 leaves little of a filter that is nearly zero.
    return bool(np.abs((ours * theirs).sum(1)).sum() >= lengths.sum() * _LEAST_COSINE)
