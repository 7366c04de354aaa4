"""Marks each `InnerProduct` of the rows of a matrix, which is then written in a faster form."""

from dataclasses import replace

from .._ncnn.graph import Graph, Layer
from .context import Context


def mark_rows(graph: Graph, context: Context) -> Graph:
    def is_over_rows(layer: Layer) -> bool:
        shape = context.shapes[layer.outputs[0]][1:]
        may_grow = 0 in context.dynamic_axes.get(layer.outputs[0], ())
        return len(shape) == 2 and (shape[0] > 1 or may_grow or context.is_stepwise)

    return Graph(
        replace(x, over_rows=True) if x.type == "InnerProduct" and is_over_rows(x) else x
        for x in graph
    )
