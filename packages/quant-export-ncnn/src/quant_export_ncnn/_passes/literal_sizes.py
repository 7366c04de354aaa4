"""Writes sizes as numbers where they are fixed, since only recent releases read expressions."""

import re
from dataclasses import replace

from .._ncnn.graph import Graph, Layer, tidy
from .._ncnn.schema import (
    SIZE_NAMES,
    size_params,
)
from .context import Context

_EXPRESSIONS = {
    "Reshape": ("shape_expr", "input_batch_axis", "output_batch_axis"),
    "Interp": ("size_expr",),
}


def literal_sizes(graph: Graph, context: Context) -> Graph:
    if any(shape[0] > 1 for shape in context.shapes.values()):
        return graph
    found = {x.name: [_literal(x, context)] for x in graph if _is_fixed_expression(x, context)}
    return tidy(graph.with_replaced(found), context.outputs) if found else graph


def _is_fixed_expression(layer: Layer, context: Context) -> bool:
    if layer.type not in _EXPRESSIONS or not layer.has(*_EXPRESSIONS[layer.type]):
        return False
    text = layer.get(_EXPRESSIONS[layer.type][0])
    return context.is_fixed or bool(text and not re.search(r"\d[whdc]|-1", str(text)))


def _literal(layer: Layer, context: Context) -> Layer:
    sizes = context.shapes[layer.outputs[0]][1:]
    layer = replace(layer, inputs=layer.inputs[:1]).without_params(*_EXPRESSIONS[layer.type])
    if layer.type == "Interp":
        return layer.with_params(output_height=sizes[-2], output_width=sizes[-1])
    return layer.without_params(*SIZE_NAMES[4]).with_params(**size_params(sizes))
