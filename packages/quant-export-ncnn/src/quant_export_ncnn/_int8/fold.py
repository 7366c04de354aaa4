"""An input's channel scales and zero point, as layers or folded into the layer before."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.layers import (
    copy_of,
    may_be_callers_memory,
    round_channels,
    scale_channels,
    scale_columns,
)
from .flow import destinations, renamed_from
from .plan import Plan
from .qparams import ActivationQParams
from .qspec import INT8

_ByReader = Mapping[str, ActivationQParams]


def scaling_layers(qparams: ActivationQParams, name: str, blob: str) -> list[Layer]:
    factors = qparams.channel_scale
    assert factors is not None
    if qparams.over_rows:
        return scale_columns(name, blob, factors, qparams.zero_point / qparams.inv_scale)
    return scale_channels(name, blob, factors, _offsets(qparams, factors))


def _offsets(qparams: ActivationQParams, factors: Array) -> Array:
    if qparams.zero_points is None:
        return np.full_like(factors, qparams.zero_point / qparams.inv_scale)
    return qparams.zero_points / qparams.inv_scale


def apply_channel_scales(graph: Graph, plan: Plan) -> Graph:
    """Scale and shift the inputs of the plan's int8 layers, where they need it."""
    by_reader = {k: x.qparams for k, x in plan.int8.items() if x.qparams.channel_scale is not None}
    layers, changed = {layer.name: [layer] for layer in graph}, list[str]()
    for layer in graph:
        for blob in layer.outputs:
            found = set(_wanted(graph, blob, by_reader))
            qparams = found.pop()
            covered = (
                layer.type == "Split" and len({*_wanted(graph, layer.inputs[0], by_reader)}) == 1
            )
            if found or qparams is None or covered:
                continue
            changed += graph.consumer[blob].outputs if graph.consumer[blob].type == "Split" else ()
            # Other factors for each filter would take a layer's weights off its table.
            if layer.name not in plan.tables and (
                folded := _folded(layers[layer.name][-1], qparams)
            ):
                layers[layer.name][-1] = folded
                changed.append(blob)
            else:
                [*before, reader] = layers[graph.consumer[blob].name]
                added = _scaling(graph, blob, qparams, plan)
                layers[reader.name] = [*before, *added, replace(reader, inputs=added[-1].outputs)]
    return renamed_from(Graph(x for parts in layers.values() for x in parts), changed, "_scaled")


def _scaling(graph: Graph, blob: str, qparams: ActivationQParams, plan: Plan) -> list[Layer]:
    name, readers = graph.consumer[blob].name, destinations(graph, blob)
    # An `InnerProduct` has a vector, to which `Quantize` applies only one scale.
    has_channels = all(
        x and x.type != "InnerProduct" and x.name not in plan.float32 for x in readers
    )
    if plan.scales_as_it_rounds and has_channels and not qparams.is_asymmetric:
        assert qparams.channel_scale is not None
        return [round_channels(name, blob, qparams.channel_scale * np.float32(qparams.inv_scale))]
    # It works in place, and ncnn crashes if that is on a Mat that it does not own.
    if not qparams.over_rows and may_be_callers_memory(graph, blob):
        copy = f"{name}+copy"
        return [copy_of(copy, blob), *scaling_layers(qparams, name, copy)]
    return scaling_layers(qparams, name, blob)


def _wanted(graph: Graph, blob: str, by_reader: _ByReader) -> Iterator[ActivationQParams | None]:
    reader = graph.consumer.get(blob)
    if reader is not None and reader.type == "Split":
        for output in reader.outputs:
            yield from _wanted(graph, output, by_reader)
    else:
        yield by_reader.get(reader.name) if reader else None


def _folded(layer: Layer, qparams: ActivationQParams) -> Layer | None:
    factors, arrays = qparams.channel_scale, layer.arrays
    assert factors is not None
    offset, count = _offsets(qparams, factors), len(factors)
    if layer.type == "LayerNorm" and qparams.over_rows and len(arrays.get("gamma", ())) == count:
        gamma, beta = arrays["gamma"] * factors, arrays["beta"] * factors + offset
        return layer.with_arrays(gamma=gamma, beta=beta)
    if layer.type == "RMSNorm" and qparams.over_rows and len(arrays.get("gamma", ())) == count:
        return None if offset.any() else layer.with_arrays(gamma=arrays["gamma"] * factors)
    if layer.type not in w.STATIC_INT8 or "weight" not in arrays or w.outputs(layer) != count:
        return None
    if (activation := _activation_after(layer, factors, qparams)) is None:
        return None
    layer = w.with_bias(layer, arrays.get("bias", np.float32(0)) * factors + offset)
    if "weight_inv_scales" in arrays:  # The integers take only the sign.
        inv_scales = (arrays["weight_inv_scales"].T / abs(factors)).T
        layer = layer.with_arrays(weight_inv_scales=inv_scales)
        factors = np.sign(factors).astype(np.int8)
    layer = layer.with_arrays(weight=(w.filters(layer) * factors[:, None]).ravel())
    return w.with_activation(layer, *activation)


def _activation_after(
    layer: Layer, factors: Array, qparams: ActivationQParams
) -> tuple[str, tuple[float, ...]] | None:
    """An activation that does the same once the factors are in, if there is one."""
    (kind, arguments), inv_scale = w.activation(layer), qparams.inv_scale
    if kind == "none":
        return kind, ()
    if kind == "leaky_relu" and not qparams.is_asymmetric and factors.min() > 0:
        return kind, arguments
    if kind not in ("relu", "clip"):
        return None
    # A limit that lies beyond the grid in every channel is the same in all: rounding saturates.
    own = np.array(arguments if kind == "clip" else (0, np.inf), np.float64)
    limits = (own[:, None] * factors + _offsets(qparams, factors)) * inv_scale
    low, high = np.rint(np.sort(limits, 0).clip(INT8.qmin, INT8.qmax))
    if np.ptp(low) or np.ptp(high):
        return None
    if (low[0], high[0]) == (INT8.qmin, INT8.qmax):
        return "none", ()
    return "clip", (float(low[0] / inv_scale), float(high[0] / inv_scale))
