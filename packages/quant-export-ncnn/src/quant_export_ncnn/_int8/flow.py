"""What can be told about a blob from the graph alone."""

from .._ncnn.graph import Graph, Layer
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


def never_negative(graph: Graph) -> set[str]:
    """The blobs that are at least 0 whatever the model's input."""
    blobs: set[str] = set()
    for layer in graph:
        inherits = keeps_sign(layer) and blobs.issuperset(layer.inputs)
        if inherits or rectifies(layer):
            blobs.update(layer.outputs)
    return blobs
