"""What can be told about a blob from the graph alone."""

from collections.abc import Iterable

from .._ncnn.graph import Graph, Layer, with_blobs_renamed
from .._ncnn.layers import keeps_sign, passes_int8, rectifies


def origin(graph: Graph, blob: str) -> str:
    """The earliest blob with these values. Layers with one origin share one input scale."""
    while passes_int8(graph.producer[blob]):
        blob = graph.producer[blob].inputs[0]
    return blob


def destinations(graph: Graph, blob: str) -> list[Layer | None]:
    """The layers that compute with these values, and None for each way out of the model."""
    layer = graph.consumer.get(blob)
    if layer is None or not passes_int8(layer):
        return [layer]
    return [end for output in layer.outputs for end in destinations(graph, output)]


def renamed_from(graph: Graph, changed: Iterable[str], suffix: str) -> Graph:
    """Rename these blobs and those that they are passed on to, since their values change.

    An application that extracts one then gets an error, and not other values.
    """
    blobs = set(changed)
    for layer in graph:
        if passes_int8(layer) and layer.inputs[0] in blobs:
            blobs.update(layer.outputs)
    while any(blob + suffix in graph.producer for blob in blobs):
        suffix += "_"
    return with_blobs_renamed(graph, {blob: blob + suffix for blob in blobs})


def never_negative(graph: Graph) -> set[str]:
    """The blobs that are at least 0 whatever the model's input."""
    blobs: set[str] = set()
    for layer in graph:
        inherits = keeps_sign(layer) and blobs.issuperset(layer.inputs)
        if inherits or rectifies(layer):
            blobs.update(layer.outputs)
    return blobs
