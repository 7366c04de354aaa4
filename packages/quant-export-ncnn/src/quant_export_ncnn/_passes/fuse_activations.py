"""Fuses an activation into the layer before it, so that int8 can pass on from that layer."""

from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.layers import is_binary
from .._ncnn.schema import FLOAT_MAX
from .context import Context


def fuse_activations(graph: Graph, _: Context) -> Graph:
    parts: dict[str, list[Layer]] = {}
    for layer in (x for x in graph if x.type in w.STATIC_INT8 and not w.has_activation(x)):
        follower = graph.consumer.get(layer.outputs[0])
        if follower and (activation := _as_fused(follower)):
            fused = replace(w.with_activation(layer, *activation), outputs=follower.outputs)
            parts |= {layer.name: [fused], follower.name: []}
    return graph.with_replaced(parts)


def _as_fused(layer: Layer) -> tuple[str, tuple[float, ...]] | None:
    """The fused activation that does what `layer` does, and its arguments."""
    match layer.type:
        case "ReLU":
            slope = layer.number("slope")
            return ("leaky_relu", (slope,)) if slope else ("relu", ())
        case "Clip":
            return "clip", (layer.number("min"), layer.number("max"))
        case "Sigmoid" | "Mish":
            return layer.type.lower(), ()
        case "HardSwish":
            return "hardswish", (layer.number("alpha"), layer.number("beta"))
        case "BinaryOp" if layer.integer("with_scalar") and is_binary(layer, "max"):
            return "clip", (layer.number("b"), FLOAT_MAX)
        case "BinaryOp" if layer.integer("with_scalar") and is_binary(layer, "min"):
            return "clip", (-FLOAT_MAX, layer.number("b"))
    return None
