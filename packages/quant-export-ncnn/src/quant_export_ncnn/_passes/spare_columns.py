"""Keeps depthwise layers away from a column that ncnn miscomputes in fp16 on ARM.

Its kernel for 3 x 3 with a stride of 2 takes four columns at a time, and then two. Those two read
a wrong row, so a width of 7 or 14 gets one wrong column. It is always one of the last two, so we
compute two more and cut them off.
"""

from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer
from .._ncnn.int8 import is_int8
from .._ncnn.layers import is_float32

_SPARE, _LANES = 2, 8


def with_spare_columns(graph: Graph) -> Graph:
    return graph.with_replaced({x.name: _widened(x) for x in graph if _is_at_risk(graph, x)})


def _is_at_risk(graph: Graph, layer: Layer) -> bool:
    if layer.type != "ConvolutionDepthWise" or is_int8(layer) or is_float32(layer):
        return False
    reader = graph.consumer.get(layer.outputs[0])
    if reader and reader.type == "Crop" and reader.name.endswith("+columns"):  # We wrote it.
        return False
    window = w.kernel(layer), w.strides(layer), w.dilations(layer)
    is_packed = w.is_depthwise(layer) and not w.outputs(layer) % _LANES
    return is_packed and window == ((3, 3), (2, 2), (1, 1))


def _widened(layer: Layer) -> list[Layer]:
    name, right = layer.name, w.pads(layer)[1]
    wide = replace(layer, outputs=(f"{name}+wide",))
    cut = {"starts": (0,), "ends": (-_SPARE,), "axes": (2,)}
    crop = new_layer("Crop", f"{name}+columns", wide.outputs, layer.outputs, **cut)
    if right >= 0:
        return [wide.with_params(pad_right=right + 2 * _SPARE), crop]
    # Padding by a rule, such as SAME_UPPER, is the same for a width of the same parity.
    more = {"right": 2 * _SPARE, "value": w.pad_value(layer)}
    before = new_layer("Padding", f"{name}+spare", layer.inputs[:1], (f"{name}+spare",), **more)
    return [before, replace(wide, inputs=(*before.outputs, *layer.inputs[1:])), crop]
