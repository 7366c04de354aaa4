"""What can be told about a blob from the graph alone."""

from .._ncnn import weighted as w
from .._ncnn.graph import MOVING, Graph, Layer

# Their outputs are some of their inputs, or averages of them.
_SIGN_KEEPING = MOVING | {"Concat", "ShuffleChannel", "PixelShuffle", "Reorg", "Pooling"}


def passes_int8(layer: Layer) -> bool:
    """Whether the layer takes an int8 blob and gives the same integers."""
    if layer.type == "Padding":
        # Only the sides, and with no value but zero, which int8 padding would leave unscaled.
        return not any(layer.params.get(key) for key in (5, 6, 7, 8))
    return layer.type in ("Split", "Flatten")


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
        inherits = _keeps_sign(layer) and blobs.issuperset(layer.inputs)
        if inherits or _rectifies(layer):
            blobs.update(layer.outputs)
    return blobs


def _rectifies(layer: Layer) -> bool:
    if layer.type in w.STATIC_INT8:
        kind = layer.integer(w.ACTIVATION)
        if kind == w.CLIP:
            return min(layer.numbers(w.ACTIVATION_ARGUMENTS)) >= 0
        return kind in (w.RELU, w.SIGMOID)
    if layer.type == "Clip":
        return min(layer.number(0, -1), layer.number(1)) >= 0
    return layer.type == "Sigmoid" or (layer.type == "ReLU" and not layer.number(0))


def _keeps_sign(layer: Layer) -> bool:
    if layer.type == "Interp":
        return layer.integer(0) in (1, 2)  # Nearest and bilinear. Bicubic overshoots.
    return layer.type in _SIGN_KEEPING or passes_int8(layer)
