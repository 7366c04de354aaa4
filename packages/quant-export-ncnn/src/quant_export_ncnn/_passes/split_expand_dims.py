"""Adds new axes one at a time, since old releases put several of them in other places."""

from .._ncnn.graph import Graph, chain, helper
from .context import Context


def split_expand_dims(graph: Graph, _: Context) -> Graph:
    parts = {}
    for layer in (x for x in graph if x.type == "ExpandDims"):
        axes = sorted(map(int, layer.numbers("axes")))
        if len(axes) > 1 and axes[0] >= 0:
            steps = [helper(layer, layer.type, f"axis{axis}", axes=(axis,)) for axis in axes]
            parts[layer.name] = chain(layer, steps)
    return graph.with_replaced(parts)
