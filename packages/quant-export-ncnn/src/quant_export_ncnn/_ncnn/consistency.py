"""What ncnn takes on trust from a model's files, and crashes on or computes garbage from."""

import math

import numpy as np

from .._support import limits
from . import weighted as w
from .graph import Graph, Layer
from .layers import stated_sizes

_ARGUMENTS = {"leaky_relu": 1, "clip": 2, "hardswish": 2}


def require_consistent(graph: Graph) -> None:
    """A ValueError names the layer at fault."""
    for layer in graph:
        if fault := _fault(layer) or _state_fault(graph, layer):
            raise ValueError(f"layer {layer.name!r} {fault}")


def _state_fault(graph: Graph, layer: Layer) -> str | None:
    for state in (graph.producer[blob] for blob in layer.inputs[1:] if layer.type in w.RECURRENT):
        while state.type == "Split":
            state = graph.producer[state.inputs[0]]
        # ncnn starts each channel at a multiple of four floats.
        if state.type == "MemoryData" and state.integer("c") > 1 and state.integer("w") % 4:
            return (
                f"reads its state {state.name!r} as rows, and so the uninitialised gap between its "
                f"channels; write 0={state.integer('w')} 1={state.integer('c')} there"
            )
    return None


def _stated_values(source: Layer) -> int:
    return math.prod(size or 1 for size in stated_sizes(source))


def _fault(layer: Layer) -> str | None:
    is_source = layer.type in ("Input", "MemoryData")
    if is_source == bool(layer.inputs) or not layer.outputs:
        return f"cannot have {len(layer.inputs)} inputs and {len(layer.outputs)} outputs"
    if layer.type == "Input" and _stated_values(layer) > limits.SAMPLE_VALUES:
        return f"states a size past the limit of {limits.SAMPLE_VALUES:,} values"
    for role, array in layer.arrays.items():
        is_trained = role.startswith(("weight", "bias")) and role != "weight_inv_scales"
        if is_trained and not np.isfinite(array).all():
            return f"has NaN or infinity in its {role}"
    if layer.type not in w.STATIC_INT8 or "weight" not in layer.arrays:
        return None
    if (len(layer.inputs), len(layer.outputs)) != (1, 1):
        return "must have one input and one output"
    outputs, weights = w.outputs(layer), layer.arrays["weight"].size
    sizes = [outputs, weights, w.groups(layer), *w.kernel(layer)]
    sizes += [*w.strides(layer), *w.dilations(layer)]
    unit = outputs * math.prod(w.kernel(layer))
    if min(sizes) < 1:
        return "has a size, stride or count below 1"
    if weights % unit or outputs % w.groups(layer):
        return f"has {weights} weights, which do not fit its {outputs} outputs, kernel and groups"
    kind, arguments = w.activation(layer)
    if len(arguments) < _ARGUMENTS.get(kind, 0):
        return "lacks the arguments of its activation"
    return None
