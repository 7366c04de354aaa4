"""Writes `Scale` as a `BatchNorm`, since it gives garbage on ARM in the releases of 2024."""

from .._ncnn.graph import Graph, chain
from .._ncnn.layers import by_channel
from .context import Context


def scale_as_batch_norm(graph: Graph, _: Context) -> Graph:
    parts = {}
    for layer in (x for x in graph if x.type == "Scale" and "scale" in x.arrays):
        factors = layer.arrays["scale"]
        offsets = layer.arrays.get("bias", 0 * factors)
        parts[layer.name] = chain(layer, [by_channel(layer.name, factors, offsets)])
    return graph.with_replaced(parts)
