"""Writes a `Gemm` by constant weights as an `InnerProduct`, which has a static int8 form."""

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer
from .context import Context


def gemm_as_inner_product(graph: Graph, _: Context) -> Graph:
    return Graph(_as_inner_product(x) if _is_linear(x) else x for x in graph)


def _is_linear(layer: Layer) -> bool:
    """Whether it is a Gemm that multiplies each row of its one input by constant weights."""
    if layer.type != "Gemm" or len(layer.inputs) != 1 or "weight_b" not in layer.arrays:
        return False
    is_plain = not any(
        map(layer.integer, ("trans_a", "constant_a", "output_n1m", "output_transpose"))
    )
    return is_plain and layer.choice("broadcast_type_c") in ("-1", "scalar", "by column")


def _as_inner_product(gemm: Layer) -> Layer:
    outputs, alpha = gemm.integer("n"), np.float32(gemm.number("alpha"))
    weight = gemm.arrays["weight_b"] * alpha
    weight = weight if gemm.integer("trans_b") else weight.reshape(-1, outputs).T.ravel()
    sizes = {"num_output": outputs, "bias_term": 0, "weight_data_size": weight.size}
    layer = new_layer("InnerProduct", gemm.name, gemm.inputs, gemm.outputs, **sizes)
    layer = layer.with_arrays(weight=weight)
    if "bias" not in gemm.arrays:
        return layer
    factor = alpha * np.float32(gemm.number("beta"))
    return w.with_bias(layer, np.broadcast_to(gemm.arrays["bias"], outputs) * factor)
