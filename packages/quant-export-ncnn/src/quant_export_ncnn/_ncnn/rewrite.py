"""Passes over the float graph. Each keeps the result the same."""

from collections.abc import Collection
from dataclasses import replace

from . import weighted as w
from .graph import Graph, Layer, Param, readers
from .param import FLOAT_MAX

_PAD_VALUE = 18


def rewrite(graph: Graph, integer_inputs: Collection[str] = ()) -> Graph:
    """What it takes for ncnn to run the graph."""
    return _gather_as_embed(_drop_input_casts(graph, integer_inputs))


def streamline(graph: Graph) -> Graph:
    """What lets int8 pass from layer to layer."""
    for step in (_fuse_activations, _separate_pad_values, _reshape_as_flatten):
        graph = step(graph)
    return graph


def _drop_input_casts(graph: Graph, integer_inputs: Collection[str]) -> Graph:
    """ncnn lacks pnnx's cast, and needs none for an integer input: that is fed as float32."""
    casts = {
        x.name for blob in integer_inputs for x in readers(graph, blob) if x.type == "Tensor.to"
    }
    return Graph(replace(x, type="Noop", params={}) if x.name in casts else x for x in graph)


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


def _fuse_activations(graph: Graph) -> Graph:
    """Fuse those that pnnx leaves, so that int8 can pass from one convolution to the next."""
    layers = {layer.name: layer for layer in graph}
    for layer in graph:
        if layer.type not in w.STATIC_INT8 or layer.integer(w.ACTIVATION):
            continue
        follower = graph.consumer.get(layer.outputs[0])
        if follower and (activation := _as_activation(follower)):
            kind, *arguments = activation
            params: dict[int, Param] = {w.ACTIVATION: int(kind)}
            if arguments:
                params[w.ACTIVATION_ARGUMENTS] = tuple(arguments)
            layers[layer.name] = replace(layer.with_params(params), outputs=follower.outputs)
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
    layers = []
    for layer in graph:
        if layer.type in w.STATIC_INT8 and layer.number(_PAD_VALUE) and layer.integer(4) >= 0:
            sides = dict(zip((2, 3, 0, 1), w.pads(layer), strict=True))
            padded = f"{layer.name}_padded"
            params = {**sides, 5: layer.number(_PAD_VALUE)}
            layers.append(Layer("Padding", f"{layer.name}_pad", layer.inputs, (padded,), params))
            layer = layer.with_params({4: 0, 14: 0, 15: 0, 16: 0, _PAD_VALUE: 0.0})
            layer = replace(layer, inputs=(padded,))
        layers.append(layer)
    return Graph(layers)


def _reshape_as_flatten(graph: Graph) -> Graph:
    """`Flatten` passes int8 on to an inner product, and `Reshape` does not."""

    def flattens(layer: Layer) -> bool:
        if layer.type != "Reshape" or set(layer.params) != {0}:
            return False
        follower = graph.consumer.get(layer.outputs[0])
        return follower is not None and follower.type == "InnerProduct"

    return Graph(replace(x, type="Flatten", params={}) if flattens(x) else x for x in graph)
