"""Passes over the float graph. Each keeps the result the same."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from . import weighted as w
from .graph import Graph, Layer, pnnx_outputs, readers, tidy
from .param import FLOAT_MAX

_BOTH_DIRECTIONS = 2


def rewrite(graph: Graph, integer_inputs: Collection[str] = ()) -> Graph:
    """What it takes for ncnn to run the graph."""
    graph = _crop_positions(_drop_input_casts(graph, integer_inputs))
    return _states_as_rows(_gather_as_embed(graph))


def streamline(graph: Graph) -> Graph:
    """What lets int8 pass from layer to layer."""
    for step in (_fuse_constants, _fuse_activations, _separate_pad_values, _reshape_as_flatten):
        graph = step(graph)
    return graph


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
    for layer in (x for x in graph if x.type in w.RECURRENT and x.integer(2) == _BOTH_DIRECTIONS):
        states = layer.inputs[1:]
        rows = tuple(f"{layer.name}_state{index}" for index in range(len(states)))
        pairs = zip(states, rows, strict=True)
        reshapes = [Layer("Reshape", new, (old,), (new,), {0: -1, 1: 2}) for old, new in pairs]
        parts[layer.name] = [*reshapes, replace(layer, inputs=(layer.inputs[0], *rows))]
    return graph.with_replaced(parts)


def _fuse_constants(graph: Graph) -> Graph:
    """Fold a product or sum with one number into the layer before, so that an activation can be."""
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if (
            layer.type not in w.STATIC_INT8
            or layer.integer(w.ACTIVATION)
            or "weight" not in layer.arrays
        ):
            continue
        while (after := graph.consumer.get(layer.outputs[0])) and after.type == "BinaryOp":
            if not after.integer(1) or after.integer(0) not in (0, 2):
                break
            number, arrays = np.float32(after.number(2)), dict(layer.arrays)
            bias = arrays.get("bias", np.zeros(layer.integer(0), np.float32))
            if after.integer(0):
                arrays["weight"] = arrays["weight"] * number
            bias = bias * number if after.integer(0) else bias + number
            layer = replace(layer, outputs=after.outputs, arrays=arrays)
            layer = layers[layer.name] = w.with_bias(layer, bias)
            del layers[after.name]
    return Graph(layers.values())


def _fuse_activations(graph: Graph) -> Graph:
    """Fuse those that pnnx leaves, so that int8 can pass from one convolution to the next."""
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if layer.type not in w.STATIC_INT8 or layer.integer(w.ACTIVATION):
            continue
        follower = graph.consumer.get(layer.outputs[0])
        if follower and (activation := _as_activation(follower)):
            kind, *arguments = activation
            fused = w.with_activation(layer, int(kind), arguments)
            layers[layer.name] = replace(fused, outputs=follower.outputs)
            del layers[follower.name]
    return Graph(layers.values())


def _as_activation(layer: Layer) -> tuple[float, ...]:
    """The fused activation that does what `layer` does, then its arguments; or nothing."""
    match layer.type:
        case "ReLU":
            return (w.LEAKY_RELU, layer.number(0)) if layer.number(0) else (w.RELU,)
        case "Clip":
            return w.CLIP, layer.number(0, -FLOAT_MAX), layer.number(1, FLOAT_MAX)
        case "Sigmoid":
            return (w.SIGMOID,)
        case "Mish":
            return (w.MISH,)
        case "HardSwish":
            return w.HARDSWISH, layer.number(0, 0.2), layer.number(1, 0.5)
        case "BinaryOp" if layer.integer(1) and layer.integer(0) == 4:  # max(x, constant)
            return w.CLIP, layer.number(2), FLOAT_MAX
        case "BinaryOp" if layer.integer(1) and layer.integer(0) == 5:  # min(x, constant)
            return w.CLIP, -FLOAT_MAX, layer.number(2)
    return ()


def _separate_pad_values(graph: Graph) -> Graph:
    """An int8 convolution pads with its value unscaled, so any but zero is padded in float."""
    padded = (x for x in graph if x.type in w.STATIC_INT8 and x.number(w.PAD_VALUE))
    return graph.with_replaced({x.name: padding_apart(x) for x in padded if x.integer(4) >= 0})


def padding_apart(layer: Layer) -> list[Layer]:
    """A `Padding`, and the convolution without any."""
    sides = dict(zip((2, 3, 0, 1), w.pads(layer), strict=True))
    padded, params = (f"{layer.name}_padded",), {**sides, 5: layer.number(w.PAD_VALUE)}
    bare = layer.with_params({4: 0, 14: 0, 15: 0, 16: 0, w.PAD_VALUE: 0.0})
    return [
        Layer("Padding", f"{layer.name}_pad", layer.inputs, padded, params),
        replace(bare, inputs=padded),
    ]


def _reshape_as_flatten(graph: Graph) -> Graph:
    """`Flatten` passes int8 on to an inner product, and `Reshape` does not."""

    def flattens(layer: Layer) -> bool:
        if layer.type != "Reshape" or set(layer.params) != {0}:
            return False
        follower = graph.consumer.get(layer.outputs[0])
        return follower is not None and follower.type == "InnerProduct"

    return Graph(replace(x, type="Flatten", params={}) if flattens(x) else x for x in graph)
