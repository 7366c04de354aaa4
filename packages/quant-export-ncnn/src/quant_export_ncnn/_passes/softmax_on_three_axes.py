"""Merges two of four axes around a `Softmax`, which old releases would skip."""

from .._ncnn.graph import Graph, chain, helper
from .._ncnn.schema import size_params
from .context import Context


def softmax_on_three_axes(graph: Graph, context: Context) -> Graph:
    parts = {}
    for layer in (x for x in graph if x.type == "Softmax" and context.is_fixed):
        sizes, axis = context.shapes[layer.outputs[0]][1:], layer.integer("axis") % 4
        if len(sizes) == 4:
            # The first axis stays where it can, since ncnn packs along it.
            merged = (2, 2, 0, 1)[axis]
            three = (*sizes[:merged], sizes[merged] * sizes[merged + 1], *sizes[merged + 2 :])
            steps = [
                helper(layer, "Reshape", "merge", **size_params(three)),
                layer.with_params(axis=axis - 1 if axis > merged else axis),
                helper(layer, "Reshape", "part", **size_params(sizes)),
            ]
            parts[layer.name] = chain(layer, steps)
    return graph.with_replaced(parts)
