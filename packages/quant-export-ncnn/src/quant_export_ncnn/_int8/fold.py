"""An input grid's gain and zero point, as layers or folded into the layer before."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer, Param
from .._ncnn.qspec import INT8
from .qparams import InputGrid

_ADD, _MULTIPLY = 0, 2


def gain_layers(grid: InputGrid, name: str, blob: str) -> list[Layer]:
    """From `blob` to ``<name>_scaled``."""
    assert grid.gain is not None
    gain, offset, end = grid.gain, grid.zero / grid.scale, (f"{name}_scaled",)
    if not grid.over_rows:
        offsets = np.full_like(gain, offset) if grid.zeros is None else grid.zeros / grid.scale
        arrays = {"scale": gain, "bias": offsets}
        return [Layer("Scale", f"{name}_gain", (blob,), end, {0: len(gain), 1: 1}, arrays)]
    # As one row. A vector would be matched with the rows whenever there are as many.
    data, product = f"{name}_gains", (f"{name}_product",) if offset else end
    layers = [
        Layer("MemoryData", data, (), (data,), {0: len(gain), 1: 1}, {"data": gain}),
        Layer("BinaryOp", f"{name}_gain", (blob, data), product, {0: _MULTIPLY}),
    ]
    shift = Layer("BinaryOp", f"{name}_shift", product, end, {0: _ADD, 1: 1, 2: offset})
    return [*layers, shift] if offset else layers


def apply_gains(graph: Graph, grids: Mapping[str, InputGrid]) -> Graph:
    """`grids` has those with a gain, by the name of the layer that reads them."""
    layers = {layer.name: [layer] for layer in graph}
    for layer in graph:
        for blob in layer.outputs:
            found = set(_grids_of(graph, blob, grids))
            grid = found.pop()
            covered = (
                layer.type == "Split" and len({*_grids_of(graph, layer.inputs[0], grids)}) == 1
            )
            if found or grid is None or covered:
                continue
            if folded := _folded(layers[layer.name][-1], grid):
                layers[layer.name][-1] = folded
            else:
                [*before, reader] = layers[graph.consumer[blob].name]
                added = gain_layers(grid, reader.name, blob)
                layers[reader.name] = [*before, *added, replace(reader, inputs=added[-1].outputs)]
    return Graph(part for parts in layers.values() for part in parts)


def _grids_of(
    graph: Graph, blob: str, grids: Mapping[str, InputGrid]
) -> Iterator[InputGrid | None]:
    reader = graph.consumer.get(blob)
    if reader is not None and reader.type == "Split":
        for output in reader.outputs:
            yield from _grids_of(graph, output, grids)
    else:
        yield grids.get(reader.name) if reader else None


def _folded(layer: Layer, grid: InputGrid) -> Layer | None:
    assert grid.gain is not None
    gain, offset, arrays = grid.gain, np.float32(grid.zero / grid.scale), dict(layer.arrays)
    if layer.type == "LayerNorm" and grid.over_rows and len(arrays.get("gamma", ())) == len(gain):
        arrays |= {"gamma": arrays["gamma"] * gain, "beta": arrays["beta"] * gain + offset}
        return replace(layer, arrays=arrays)
    if layer.type not in w.STATIC_INT8 or "weight" not in arrays or layer.integer(0) != len(gain):
        return None
    if (activation := _activation_after(layer, gain, grid)) is None:
        return None
    is_int8 = "weight_scales" in arrays
    factors = np.sign(gain).astype(np.int8) if is_int8 else gain
    arrays["weight"] = (w.filters(layer) * factors[:, None]).ravel()
    arrays["bias"] = arrays.get("bias", np.float32(0)) * gain + offset
    if is_int8:
        arrays["weight_scales"] = arrays["weight_scales"] / np.abs(gain)
    params = {
        k: x for k, x in layer.params.items() if k not in (w.ACTIVATION, w.ACTIVATION_ARGUMENTS)
    }
    return replace(layer, params={**params, **activation, w.has_bias(layer): 1}, arrays=arrays)


def _activation_after(layer: Layer, gain: Array, grid: InputGrid) -> dict[int, Param] | None:
    """The params of an activation that does the same once the gain is in, if there is one."""
    kind, arguments = layer.integer(w.ACTIVATION), layer.numbers(w.ACTIVATION_ARGUMENTS)
    if not kind:
        return {}
    if kind == w.LEAKY_RELU and not grid.zero and gain.min() > 0:
        return {w.ACTIVATION: kind, w.ACTIVATION_ARGUMENTS: arguments}
    if kind not in (w.RELU, w.CLIP):
        return None
    # A limit that lies beyond the grid in every channel is the same in all: rounding saturates.
    limits = np.array(arguments or (0, np.inf), np.float64)[:, None] * gain * grid.scale + grid.zero
    low, high = np.rint(np.sort(limits, 0).clip(INT8.qmin, INT8.qmax))
    if np.ptp(low) or np.ptp(high):
        return None
    if (low[0], high[0]) == (INT8.qmin, INT8.qmax):
        return {}
    ends = float(low[0] / grid.scale), float(high[0] / grid.scale)
    return {w.ACTIVATION: w.CLIP, w.ACTIVATION_ARGUMENTS: ends}
