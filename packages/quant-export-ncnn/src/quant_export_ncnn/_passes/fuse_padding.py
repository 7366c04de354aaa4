"""Moves a `Padding` of zeros into the convolution that reads it."""

from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.layers import passes_int8
from .context import Context

_TYPES = ("Convolution", "ConvolutionDepthWise")


def fuse_padding(graph: Graph, _: Context) -> Graph:
    parts: dict[str, list[Layer]] = {}
    for padding in (x for x in graph if x.type == "Padding" and passes_int8(x)):
        sides = [padding.integer(name) for name in ("left", "right", "top", "bottom")]
        layer = graph.consumer.get(padding.outputs[0])
        if not layer or layer.type not in _TYPES or len(layer.inputs + padding.inputs) != 2:
            continue
        is_plain = padding.choice("mode") == "constant" and not w.pad_value(layer)
        if is_plain and min(*sides, *w.pads(layer)) >= 0:
            pads = map(sum, zip(sides, w.pads(layer), strict=True))
            layer = layer.with_params(**dict(zip(w.PAD_NAMES, pads, strict=True)))
            parts |= {padding.name: [], layer.name: [replace(layer, inputs=padding.inputs)]}
    return graph.with_replaced(parts)
