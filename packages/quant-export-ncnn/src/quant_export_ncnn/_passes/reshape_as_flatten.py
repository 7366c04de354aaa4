"""Writes `Flatten` before an inner product, since it passes int8 on and `Reshape` does not."""

from dataclasses import replace

from .._ncnn.graph import Graph, Layer
from .context import Context


def reshape_as_flatten(graph: Graph, _: Context) -> Graph:
    def flattens(layer: Layer) -> bool:
        if layer.type != "Reshape" or len(layer.params) != 1 or not layer.has("w"):
            return False
        follower = graph.consumer.get(layer.outputs[0])
        return follower is not None and follower.type == "InnerProduct"

    return Graph(replace(x, type="Flatten", params={}) if flattens(x) else x for x in graph)
