"""Resizing to a computed size, as in ``interpolate(x, size=skip.shape[2:])``.

pnnx cannot convert it for a dynamic model, and leaves the size arithmetic as layers that ncnn
lacks. ncnn's Interp can compute its size from another blob's, so the arithmetic is read from the
ONNX graph and written in ncnn's expression syntax.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..._ncnn.graph import Graph, pnnx_outputs, tidy
from ..._ncnn.layers import ComputedResize

_SAME_NUMBERS = {"Squeeze", "Unsqueeze", "Reshape", "Identity"}
_FORMULAS = {"Add": "+({},{})", "Sub": "-({},{})", "Mul": "*({},{})", "Div": "trunc(/({},{}))"}
_KNOWN_OPS = {"Shape", "Cast", "Concat", "Gather", "Slice", *_SAME_NUMBERS, *_FORMULAS}
_LONGEST_STRING = 255


class _Size(NamedTuple):
    formula: str  # "1h" and "1w" are the sides of the layer's second input; "?" is not known.
    measured: frozenset[ir.Value] = frozenset()


def find_resizes(graph: ir.Graph) -> list[ComputedResize | None]:
    """For each Resize to a computed size, in order, its form in ncnn if it can have one."""
    return [
        _computed_resize(node)
        for node in graph
        if node.op_type == "Resize"
        and len(node.inputs) == 4
        and any(size.measured or "?" in size.formula for size in _evaluate(node.inputs[3])[-2:])
    ]


def _computed_resize(node: ir.Node) -> ComputedResize | None:
    sizes = _evaluate(node.inputs[3])
    if len(sizes) != 4:
        return None
    height, width = sizes[2:]
    formula = f"{width.formula},{height.formula}"
    if (
        "?" in formula
        or len(formula) > _LONGEST_STRING
        or len(height.measured | width.measured) != 1
    ):
        return None
    corners = node.attributes.get_string("coordinate_transformation_mode") == "align_corners"
    return ComputedResize(node.attributes.get_string("mode", "nearest"), corners, formula)


def _evaluate(value: ir.Value | None) -> list[_Size]:
    """The elements of a small integer tensor, as formulas."""
    unknown = [_Size("?")]
    if value is None:
        return []
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return (
            [_Size(str(x)) for x in np.ravel(tensor.numpy())]
            if tensor.dtype.is_integer()
            else unknown
        )
    if not (node := value.producer()) or node.op_type not in _KNOWN_OPS:
        return unknown
    if node.op_type == "Shape":
        source = node.inputs[0]
        if not source or not source.shape or len(source.shape) != 4:
            return unknown
        sides = [_Size("?"), _Size("?"), *(_Size(x, frozenset([source])) for x in ("1h", "1w"))]
        return sides[node.attributes.get_int("start") : node.attributes.get_int("end")]
    first, *rest = [_evaluate(operand) for operand in node.inputs]
    if node.op_type in _SAME_NUMBERS or (
        node.op_type == "Cast" and value.dtype == ir.DataType.INT64
    ):
        return first
    if node.op_type == "Concat":
        return [size for sizes in (first, *rest) for size in sizes]
    try:
        if node.op_type in _FORMULAS:
            count = max(len(first), len(rest[0]))
            pairs = zip(*(x * count if len(x) == 1 else x for x in (first, rest[0])), strict=True)
            form = _FORMULAS[node.op_type]
            return [
                _Size(form.format(a.formula, b.formula), a.measured | b.measured) for a, b in pairs
            ]
        numbers = [[int(size.formula) for size in sizes] for sizes in rest]
        if node.op_type == "Gather":
            return [first[index] for index in numbers[0]]
        if node.op_type == "Slice" and numbers[3:] in ([], [[1]]):
            return first[numbers[0][0] : numbers[1][0]]
    except (ValueError, IndexError):  # An index that is itself computed, or a part not known.
        pass
    return unknown


def convert_resizes(graph: Graph, resizes: Sequence[ComputedResize | None]) -> Graph:
    """Replace what pnnx left. Whatever cannot be replaced is reported later, as an op it lacks."""
    left = [layer for layer in graph if layer.type == "F.interpolate" and len(layer.inputs) == 2]
    if not left or len(left) != len(resizes):
        return graph
    layers = {layer.name: layer for layer in graph}
    for layer, resize in zip(left, resizes, strict=True):
        if resize and (measured := _measured_blob(graph, layer.inputs[1])):
            inputs = (layer.inputs[0], measured)
            layers[layer.name] = resize.layer(layer.name, inputs, layer.outputs)
    return tidy(layers.values(), pnnx_outputs(graph))


def _measured_blob(graph: Graph, blob: str) -> str | None:
    """The feature map whose size the arithmetic behind `blob` starts from."""
    layer = graph.producer[blob]
    if layer.type == "pnnx.Expression":
        return layer.inputs[0] if layer.inputs else None
    return next(filter(None, (_measured_blob(graph, source) for source in layer.inputs)), None)
