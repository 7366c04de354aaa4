"""Folds a constant factor or offset into the layer before it, as a BatchNorm or a bias is."""

from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, tidy
from .._ncnn.layout import CONVOLUTIONS
from .context import Context
from .patterns import Affine, affine_after, shape_of

_ROW_NORMS = {"LayerNorm", "RMSNorm"}


def fold_constants(graph: Graph, context: Context) -> Graph:
    parts: dict[str, list[Layer]] = {}
    for layer in graph:
        if (axis := _channel_axis(graph, layer, context)) is None:
            continue
        while step := affine_after(graph, layer.outputs[0], axis, context):
            # Weights would fix the length of a norm's rows, which may follow the input's size.
            may_grow = not (context.is_fixed or layer.arrays or not step.is_scalar)
            if may_grow or (step.is_sum and layer.type == "RMSNorm"):
                break
            layer = replace(_fold(layer, step), outputs=step.layer.outputs)
            parts |= {layer.name: [layer], step.layer.name: []}
    return tidy(graph.with_replaced(parts), context.outputs) if parts else graph


def _channel_axis(graph: Graph, layer: Layer, context: Context) -> int | None:
    """The axis of its output along which it has weights. None if nothing can be folded into it."""
    if layer.type in _ROW_NORMS:
        width = shape_of(graph, layer.outputs[0], context)[-1]
        return -1 if layer.integer("affine_size") == width else None
    if layer.type in ("BatchNorm", "GroupNorm", "InstanceNorm"):
        return 0 if layer.integer("channels") else None
    has_filters = layer.type in {*CONVOLUTIONS, "InnerProduct"} and "weight" in layer.arrays
    if not has_filters or w.has_activation(layer):
        return None
    return -1 if layer.type == "InnerProduct" else 0


def _fold(layer: Layer, step: Affine) -> Layer:
    values = step.values
    if "weight" in layer.arrays:
        bias = layer.arrays.get("bias", np.zeros_like(values))
        if step.is_sum:
            return w.with_bias(layer, bias + values)
        layer = replace(layer, folded_factors=(*layer.folded_factors, values))
        layer = layer.with_arrays(weight=(w.filters(layer) * values[:, None]).ravel())
        return w.with_bias(layer, bias * values) if "bias" in layer.arrays else layer
    gamma = layer.arrays.get("gamma", np.ones_like(values))
    beta = layer.arrays.get("beta", np.zeros_like(values))
    gamma, beta = (gamma, beta + values) if step.is_sum else (gamma * values, beta * values)
    layer = layer.with_arrays(gamma=gamma)
    layer = layer if layer.type == "RMSNorm" else layer.with_arrays(beta=beta)
    return layer if layer.type == "BatchNorm" else layer.with_params(affine=1)
