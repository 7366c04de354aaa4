"""Folds a product or sum with one number into the layer before it."""

from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph
from .._ncnn.layers import is_binary
from .context import Context


def fold_constants(graph: Graph, _: Context) -> Graph:
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if (
            layer.type not in w.STATIC_INT8
            or w.has_activation(layer)
            or "weight" not in layer.arrays
        ):
            continue
        while (after := graph.consumer.get(layer.outputs[0])) and is_binary(after, "add", "mul"):
            if not after.integer("with_scalar"):
                break
            number, arrays = np.float32(after.number("b")), dict(layer.arrays)
            bias = arrays.get("bias", np.zeros(w.outputs(layer), np.float32))
            if is_product := is_binary(after, "mul"):
                arrays["weight"] = arrays["weight"] * number
            bias = bias * number if is_product else bias + number
            layer = replace(layer, outputs=after.outputs, arrays=arrays)
            layer = layers[layer.name] = w.with_bias(layer, bias)
            del layers[after.name]
    return Graph(layers.values())
