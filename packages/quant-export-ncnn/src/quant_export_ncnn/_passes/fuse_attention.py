"""Writes attention's two products and its softmax as one `SDPA`, where that is less work.

It is on x86. On ARM, ncnn's `SDPA` takes more instructions than the layers that it replaces.
"""

import numpy as np

from .._ncnn.graph import Graph, Layer, new_layer
from .._ncnn.layers import is_binary
from .._targets.releases import first_release
from .context import Context
from .patterns import shape_of


def fuse_attention(graph: Graph, context: Context) -> Graph:
    if context.target.is_arm or not context.has_release(first_release("SDPA")):
        return graph
    parts: dict[str, list[Layer]] = {}
    for scores in (x for x in graph if x.type == "MatMul" and x.integer("trans_b")):
        if found := _attention(graph, scores, context):
            *before, last = found[0]
            parts |= {layer.name: [] for layer in before} | {last.name: [found[1]]}
    return graph.with_replaced(parts)


def _attention(graph: Graph, scores: Layer, context: Context) -> tuple[list[Layer], Layer] | None:
    """The layers of an attention that begins with `scores`, and the one that replaces them."""
    layers, scale, masks = [scores], 1.0, list[str]()
    shape = shape_of(graph, scores.outputs[0], context)

    def following() -> Layer | None:
        return graph.consumer.get(layers[-1].outputs[0])

    while (step := following()) and is_binary(step, "mul", "div") and step.integer("with_scalar"):
        if not step.number("b") > 0:
            return None
        scale = scale * step.number("b") if is_binary(step, "mul") else scale / step.number("b")
        layers.append(step)
    if (step := following()) and is_binary(step, "add") and len(step.inputs) == 2:
        masks = [blob for blob in step.inputs if blob != layers[-1].outputs[0]]
        # SDPA repeats a mask for each head, but not for each row.
        if shape_of(graph, masks[0], context) not in (shape, (1, *shape[1:])) or 1 in shape[1:]:
            return None
        layers.append(step)
    if not (step := following()) or step.type != "Softmax" or step.integer("axis") not in (2, -1):
        return None
    layers.append(step)
    if not (last := following()) or last.type != "MatMul" or last.integer("trans_b"):
        return None
    inputs = (*scores.inputs, last.inputs[1])
    heads = {shape_of(graph, blob, context)[:-2] for blob in inputs}
    if len(shape) != 3 or heads != {shape[:1]} or last.inputs[0] != step.outputs[0]:
        return None
    params = {"attn_mask": len(masks), "scale": float(np.float32(scale))}
    return [*layers, last], new_layer("SDPA", last.name, (*inputs, *masks), last.outputs, **params)
