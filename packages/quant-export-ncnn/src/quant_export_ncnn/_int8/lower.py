"""Apply a plan to the float graph, in the forms that ncnn's int8 kernels compute correctly."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, Param
from .._ncnn.rewrite import padding_apart
from .flow import destinations
from .fold import apply_gains, gain_layers
from .plan import Plan

_TERM = 8  # The param that makes a layer int8. Above 100, its output is int8 too.
_EQUAL_SHARE = -233


def lower(graph: Graph, plan: Plan) -> Graph:
    grids = {name: x.grid for name, x in plan.int8.items() if x.grid.gain is not None}
    graph = apply_gains(Graph(x for layer in graph for x in _padded_int8(layer, plan)), grids)
    graph = Graph(part for layer in graph for part in _ungrouped(layer))
    return Graph(_with_int8_output(graph, layer) for layer in graph)


def unfused(graph: Graph, plan: Plan) -> Graph:
    """It computes what `lower` gives, and each blob means what it does in float."""
    found, names = {}, set(plan.names)
    for layer in (x for x in graph if x.name in names):
        chosen, [*before, int8] = plan.int8.get(layer.name), _padded_int8(layer, plan)
        if chosen and chosen.grid.gain is not None:
            before += gain_layers(chosen.grid, layer.name, int8.inputs[0])
            int8 = replace(int8, inputs=before[-1].outputs)
        found[layer.name] = [*before, *_ungrouped(int8)]
    return graph.with_replaced(found)


def _padded_int8(layer: Layer, plan: Plan) -> list[Layer]:
    chosen, int8 = plan.int8.get(layer.name), _in_int8(layer, plan)
    pads_first = chosen and chosen.grid.zeros is not None and w.is_padded(layer)
    return padding_apart(int8) if pads_first else [int8]


def _in_int8(layer: Layer, plan: Plan) -> Layer:
    if (chosen := plan.int8.get(layer.name)) is None:
        return plan.dynamic.get(layer.name, layer)
    params: dict[int, Param] = {_TERM: 2}
    arrays = {
        **layer.arrays,
        "weight": chosen.weights.ravel(),
        "weight_scales": chosen.weight_scales,
        "input_scale": np.array([chosen.input_scale], np.float32),
    }
    if chosen.bias is not None:
        arrays["bias"] = chosen.bias
    if chosen.grid.is_shifted:
        sums = (chosen.weights.astype(np.float64) * chosen.grid.tap_zeros(layer)).sum(1)
        shift = sums / chosen.weight_scales / chosen.input_scale
        arrays["bias"] = (arrays.get("bias", 0) - shift).astype(np.float32)
    if chosen.grid.zero and w.is_padded(layer):
        params[w.PAD_VALUE] = float(chosen.grid.zero)
    if "bias" in arrays:
        params[w.has_bias(layer)] = 1
    int8 = replace(layer, arrays=arrays).with_params(params)
    return w.without_winograd(int8) if chosen.winograd_off else int8


def _ungrouped(layer: Layer) -> Iterator[Layer]:
    # ncnn's grouped kernel has one weight scale per group, and with a multiple of 8 outputs per
    # group it returns garbage. So only true depthwise layers stay grouped.
    if layer.type != "ConvolutionDepthWise" or "input_scale" not in layer.arrays:
        yield layer
    elif w.is_depthwise(layer):
        yield layer.with_params({_TERM: 1})
    elif w.inputs_per_group(layer) == 1:
        yield from _as_depthwise(layer)
    else:
        yield from _as_convolutions(layer)


def _as_depthwise(layer: Layer) -> Iterator[Layer]:
    """A channel multiplier of m is a depthwise layer over each channel repeated m times."""
    name, multiplier = layer.name, layer.integer(0) // w.groups(layer)
    copies = tuple(f"{name}_copy{i}" for i in range(multiplier))
    stacked, repeated = (f"{name}_stacked",), (f"{name}_repeated",)
    yield Layer("Split", f"{name}_split", layer.inputs, copies)
    yield Layer("Concat", f"{name}_concat", copies, stacked)
    yield Layer("ShuffleChannel", f"{name}_shuffle", stacked, repeated, {0: multiplier})
    yield replace(layer, inputs=repeated).with_params({7: layer.integer(0), _TERM: 1})


def _as_convolutions(layer: Layer) -> Iterator[Layer]:
    """One convolution per group, which is also how ncnn runs the grouped layer inside."""
    name, count = layer.name, w.groups(layer)
    inputs = tuple(f"{name}_in{i}" for i in range(count))
    outputs = tuple(f"{name}_out{i}" for i in range(count))
    params = {key: value for key, value in layer.params.items() if key != 7}
    params |= {0: layer.integer(0) // count, 6: layer.integer(6) // count}
    yield Layer("Slice", f"{name}_slice", layer.inputs, inputs, {0: (_EQUAL_SHARE,) * count})
    for i in range(count):
        arrays = {
            role: array if role == "input_scale" else array.reshape(count, -1)[i]
            for role, array in layer.arrays.items()
        }
        yield Layer("Convolution", f"{name}_group{i}", (inputs[i],), (outputs[i],), params, arrays)
    yield Layer("Concat", f"{name}_concat", outputs, layer.outputs)


def _with_int8_output(graph: Graph, layer: Layer) -> Layer:
    """Give int8 straight to the next layers if all of them take it, at one scale."""
    if "input_scale" not in layer.arrays or layer.type == "InnerProduct":
        return layer
    scales = {
        float(end.arrays["input_scale"][0]) if end and "input_scale" in end.arrays else None
        for end in destinations(graph, layer.outputs[0])
    }
    if len(scales) > 1 or None in scales:
        return layer
    arrays = {**layer.arrays, "output_scale": np.array([*scales], np.float32)}
    return replace(layer, arrays=arrays).with_params({_TERM: layer.integer(_TERM) + 100})
