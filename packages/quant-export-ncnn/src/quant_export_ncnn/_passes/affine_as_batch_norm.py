"""Writes a product and a sum by channel as one `BatchNorm`, which passes over the blob once."""

from dataclasses import replace

from .._ncnn.graph import Graph, Layer, tidy
from .._ncnn.layers import by_channel, may_be_callers_memory
from .context import Context
from .patterns import affine_after, shape_of


def affine_as_batch_norm(graph: Graph, context: Context) -> Graph:
    parts: dict[str, list[Layer]] = {}
    for blob in graph.consumer:
        # Old releases skip four axes, and it would crash working in place on the caller's Mat.
        if len(shape_of(graph, blob, context)) not in (2, 3) or may_be_callers_memory(graph, blob):
            continue
        first = affine_after(graph, blob, 0, context)
        second = first and affine_after(graph, first.layer.outputs[0], 0, context)
        if not (first and second) or first.is_sum == second.is_sum or first.layer.name in parts:
            continue
        if first.is_scalar and second.is_scalar:  # The first axis may then have any size.
            continue
        factors = second.values if first.is_sum else first.values
        offsets = first.values * factors if first.is_sum else second.values
        layer = by_channel(second.layer.name, factors, offsets)
        parts[first.layer.name] = []
        parts[layer.name] = [replace(layer, inputs=(blob,), outputs=second.layer.outputs)]
    return tidy(graph.with_replaced(parts), context.outputs) if parts else graph
