"""Writes a 1 x 1 `Convolution` of a vector as the `InnerProduct` that ncnn runs in its place.

In int8, ncnn would compute the convolution wrongly.
"""

from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer
from .._ncnn.schema import PARAMS
from .context import Context
from .patterns import shape_of


def convolution_as_inner_product(graph: Graph, context: Context) -> Graph:
    def is_linear(layer: Layer) -> bool:
        if layer.type != "Convolution" or "weight" not in layer.arrays:
            return False
        ranks = {len(shape_of(graph, blob, context)) for blob in (*layer.inputs, *layer.outputs)}
        return ranks == {1} and tuple(w.kernel(layer)) == (1, 1)

    return Graph(as_inner_product(x) if is_linear(x) else x for x in graph)


def as_inner_product(layer: Layer) -> Layer:
    params = {name: layer.get(name) for name in PARAMS["InnerProduct"] if layer.has(name)}
    linear = new_layer("InnerProduct", layer.name, layer.inputs, layer.outputs, **params)
    return replace(layer, type=linear.type, params=linear.params)
