"""Makes some layers compute in float32, on devices where ncnn would use fp16."""

from collections.abc import Collection
from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer
from .._ncnn.layers import is_float32
from .._ncnn.schema import NARROW_FLOATS, VULKAN

_SOURCES = ("Input", "MemoryData")  # They give float32 on every device.


def in_float32(graph: Graph, names: Collection[str]) -> Graph:
    """Turn fp16 and Vulkan off for the layers with these names, and for the `Split`s between."""
    exact = {x.name for x in graph if x.name in names or x.type in _SOURCES or is_float32(x)}
    for layer in graph:
        is_split = layer.type == "Split" and graph.producer[layer.inputs[0]].name in exact
        exact |= {layer.name} if is_split and _feeds(graph, layer, names) else set()
    parts = {}
    for layer in (x for x in graph if x.name in exact and x.inputs and not is_float32(x)):
        # Such a layer would read an fp16 blob as float32, past its end. ncnn widens a blob only for
        # a layer that has no fp16 code at all, such as a `Squeeze` of no axis.
        narrow = [blob for blob in layer.inputs if graph.producer[blob].name not in exact]
        names_of = {blob: f"{blob}+float32" for blob in narrow}
        wideners = [new_layer("Squeeze", new, [old], [new]) for old, new in names_of.items()]
        widened = replace(layer, inputs=tuple(names_of.get(blob, blob) for blob in layer.inputs))
        parts[layer.name] = [*wideners, w.without(widened, NARROW_FLOATS | VULKAN)]
    return graph.with_replaced(parts)


def _feeds(graph: Graph, split: Layer, names: Collection[str]) -> bool:
    readers = filter(None, map(graph.consumer.get, split.outputs))
    return any(_feeds(graph, x, names) if x.type == "Split" else x.name in names for x in readers)
