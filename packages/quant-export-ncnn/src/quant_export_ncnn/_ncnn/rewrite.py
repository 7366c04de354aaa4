"""Passes over the float graph. Each keeps the result the same."""

from collections.abc import Collection
from dataclasses import replace

from . import weighted as w
from .graph import Graph, Layer, pnnx_outputs, readers, tidy

_BOTH_DIRECTIONS = 2


def rewrite(graph: Graph, integer_inputs: Collection[str] = ()) -> Graph:
    """What it takes for ncnn to run the graph."""
    graph = _crop_positions(_drop_input_casts(graph, integer_inputs))
    return _states_as_rows(_gather_as_embed(graph))


def _drop_input_casts(graph: Graph, integer_inputs: Collection[str]) -> Graph:
    """ncnn lacks pnnx's cast, and needs none for an integer input: that is fed as float32."""
    casts = {
        x.name for blob in integer_inputs for x in readers(graph, blob) if x.type == "Tensor.to"
    }
    return Graph(replace(x, type="Noop", params={}) if x.name in casts else x for x in graph)


def _crop_positions(graph: Graph) -> Graph:
    """pnnx leaves ``positions[:, :length]``, as in BERT, in layers that ncnn lacks."""
    crops = {}
    for layer in graph:
        if layer.type != "Slice" or len(layer.inputs) != 2:
            continue
        table, size = (graph.producer[blob] for blob in layer.inputs)
        while size.type in ("Tensor.reshape", "ExpandDims"):
            size = graph.producer[size.inputs[0]]
        if table.type == "MemoryData" and size.type == "pnnx.Expression" and len(size.inputs) == 1:
            # pnnx drops which size it is. The check against ONNX Runtime refuses any but the last.
            inputs, params = (layer.inputs[0], *size.inputs), {19: "0", 20: "1w", 21: "-1"}
            crops[layer.name] = [Layer("Crop", layer.name, inputs, layer.outputs, params)]
    return tidy(graph.with_replaced(crops), pnnx_outputs(graph)) if crops else graph


def _gather_as_embed(graph: Graph) -> Graph:
    """pnnx leaves a look-up in a constant table as `Gather`, which ncnn lacks."""
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if layer.type != "Gather" or len(layer.inputs) != 2:
            continue
        table = graph.producer[layer.inputs[0]]
        if table.type == "MemoryData" and set(table.params) == {0, 1}:
            # pnnx drops the axis. The check against ONNX Runtime refuses any but the first.
            rows = table.arrays["data"]
            params = {**table.params, 2: 0, 3: rows.size}
            layers[layer.name] = Layer(
                "Embed", layer.name, layer.inputs[1:], layer.outputs, params, {"weight": rows}
            )
            del layers[table.name]
    return Graph(layers.values())


def _states_as_rows(graph: Graph) -> Graph:
    """pnnx gives each direction's state a channel. ncnn reads rows, and so the gap between them."""
    parts = {}
    for layer in (
        x for x in graph if x.type in w.RECURRENT and x.integer("direction") == _BOTH_DIRECTIONS
    ):
        states = layer.inputs[1:]
        rows = tuple(f"{layer.name}_state{index}" for index in range(len(states)))
        pairs = zip(states, rows, strict=True)
        reshapes = [Layer("Reshape", new, (old,), (new,), {0: -1, 1: 2}) for old, new in pairs]
        parts[layer.name] = [*reshapes, replace(layer, inputs=(layer.inputs[0], *rows))]
    return graph.with_replaced(parts)
