"""Apply a plan to the float graph, in the forms that ncnn's int8 kernels compute correctly."""

from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.files import with_half_weights
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import as_int8, has_int8_output, is_int8, ungrouped, with_int8_output
from .._ncnn.layers import is_float32, passes_int8, upper_limit, without_upper_limit
from .._ncnn.schema import VULKAN
from .._passes.float32 import in_float32
from .._passes.rows import in_fast_forms, with_vectors_convolved
from .._passes.separate_pad_values import separate_padding
from .._passes.spare_columns import with_spare_columns
from .flow import destinations, renamed_from
from .fold import apply_channel_scales, scaling_layers
from .plan import Plan
from .qspec import INT8


def lower(graph: Graph, plan: Plan, stores: bool = True) -> Graph:
    """The graph that ships. Unless it `stores` them, float weights are not narrowed."""
    floats, graph = graph, Graph(part for layer in graph for part in _padded_int8(layer, plan))
    graph = Graph(part for x in apply_channel_scales(graph, plan) for part in ungrouped(x))
    graph = with_spare_columns(_with_float32(_in_fast_forms(graph, plan), floats, plan))
    unclipped = {x.name: [without_upper_limit(x)] for x in graph if _is_clipped_anyway(graph, x)}
    graph = Graph(_handing_on_int8(graph, x) for x in graph.with_replaced(unclipped))
    changed = [x.outputs[0] for x in graph if has_int8_output(x) or x.name in unclipped]
    graph = _with_int8_kept_on_the_cpu(renamed_from(graph, changed, "_int8"))
    narrow = {*plan.halves, *plan.tables} if stores else set()
    return Graph(with_half_weights(x) if x.name in narrow else x for x in graph)


def _in_fast_forms(graph: Graph, plan: Plan) -> Graph:
    graph = in_fast_forms(graph, plan.per_token, plan.float_gemm)
    if plan.fast_gelu:
        graph = Graph(x.with_params(fast_gelu=1) if x.type == "GELU" else x for x in graph)
    return with_vectors_convolved(graph, plan.convolved)


def _with_float32(graph: Graph, floats: Graph, plan: Plan) -> Graph:
    """Keep the plan's float32 layers so, with those that were added for them since `floats`."""
    known = {layer.name for layer in floats}

    def owner(name: str) -> str:
        return name if name in known or "+" not in name else owner(name.rpartition("+")[0])

    names = {layer.name for layer in graph if owner(layer.name) in plan.float32}
    return in_float32(graph, names) if names else graph


def unfused(graph: Graph, plan: Plan) -> Graph:
    """A graph that computes what `lower` gives, in which each blob means what it does in float."""
    found, names = {}, {*plan.names, *plan.tables}
    for layer in (x for x in graph if x.name in names):
        chosen, [*before, int8] = plan.int8.get(layer.name), _padded_int8(layer, plan)
        if chosen and chosen.qparams.channel_scale is not None:
            before += scaling_layers(chosen.qparams, layer.name, int8.inputs[0])
            int8 = replace(int8, inputs=before[-1].outputs)
        found[layer.name] = [*before, *ungrouped(int8)]
    fast = _in_fast_forms(graph.with_replaced(found), plan)
    return _with_float32(fast, graph, plan)


def _padded_int8(layer: Layer, plan: Plan) -> list[Layer]:
    chosen, int8 = plan.int8.get(layer.name), _in_int8(layer, plan)
    pads_first = chosen and chosen.qparams.zero_points is not None and w.is_padded(layer)
    return separate_padding(int8) if pads_first else [int8]


def _in_int8(layer: Layer, plan: Plan) -> Layer:
    if (chosen := plan.int8.get(layer.name)) is None:
        return plan.dynamic.get(layer.name) or layer.with_arrays(**plan.tables.get(layer.name, {}))
    qparams, bias = chosen.qparams, layer.arrays.get("bias") if chosen.bias is None else chosen.bias
    int8 = as_int8(
        layer,
        weight=chosen.weights.ravel(),
        weight_inv_scales=chosen.inv_scales,
        input_inv_scale=np.array([qparams.inv_scale], np.float32),
    )
    if qparams.is_asymmetric:
        sums = (chosen.weights.astype(np.float64) * qparams.tap_zero_points(layer)).sum(1)
        shift = sums / chosen.inv_scales / qparams.inv_scale
        bias = ((0 if bias is None else bias) - shift).astype(np.float32)
    if bias is not None:
        int8 = w.with_bias(int8, bias)
    if qparams.zero_point and w.is_padded(layer):
        int8 = int8.with_params(pad_value=float(qparams.zero_point))
    return w.without_winograd(int8) if chosen.winograd_off else int8


def _handing_on_int8(graph: Graph, layer: Layer) -> Layer:
    """Give int8 straight to the next layers if all of them take it, at one scale."""
    if _input_inv_scale(layer) is None or layer.type == "InnerProduct" or is_float32(layer):
        return layer
    [first, *others] = set(map(_input_inv_scale, destinations(graph, layer.outputs[0])))
    return layer if others or first is None else with_int8_output(layer, first)


def _is_clipped_anyway(graph: Graph, layer: Layer) -> bool:
    """Whether each reader's rounding clips too. ARM's fast depthwise kernel takes no clip."""
    if (limit := upper_limit(layer)) is None:
        return False
    inv_scales = map(_input_inv_scale, destinations(graph, layer.outputs[0]))
    return all(limit * (x or 0) > INT8.qmax - 0.25 for x in inv_scales)


def _input_inv_scale(layer: Layer | None) -> float | None:
    stored = layer.arrays.get("input_inv_scale") if layer else None
    return None if stored is None else float(stored[0])


def _with_int8_kept_on_the_cpu(graph: Graph) -> Graph:
    """Vulkan hands a layer with a pad value to the CPU, which cannot hand int8 back.

    And its int8 Gemm crashes.
    """
    on_cpu, layers = set[str](), []
    for layer in graph:
        follows = not on_cpu.isdisjoint(layer.inputs)
        pads = has_int8_output(layer) and w.pad_value(layer)
        if pads or (follows and (has_int8_output(layer) or passes_int8(layer))):
            on_cpu.update(layer.outputs)
        leaves = follows or (layer.type == "Gemm" and is_int8(layer))
        layers.append(w.without(layer, VULKAN) if leaves else layer)
    return Graph(layers)
