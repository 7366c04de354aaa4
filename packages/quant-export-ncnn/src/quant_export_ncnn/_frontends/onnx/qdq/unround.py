"""The activations of a Q/DQ model, without their rounding."""

import numpy as np
import onnx_ir as ir

from ...._ncnn.schema import FLOAT_MAX, QMAX
from .constants import DEQUANTIZE, Constants, constant_node
from .rounding import NARROWED, REARRANGING, Rounding, before, clip_limits


class Unrounder:
    """Replaces each pair of nodes with the clipping that ncnn's own rounding would not do.

    ONNX Runtime drops a Relu or Clip where the range of the grid does its work.
    """

    def __init__(self, graph: ir.Graph, constants: Constants, opset: int) -> None:
        self._graph, self._constants, self._opset = graph, constants, opset

    def run(self, nodes: list[ir.Node], roundings: dict[ir.Node, Rounding]) -> None:
        integers: set[ir.Value | None] = set()
        for node in nodes:
            x, output = node.inputs[0] if node.inputs else None, node.outputs[0]
            if x is not None and node in roundings:
                self._replace(node, self._clipped(node, x, roundings[node]), integers)
            elif x is not None and node.op_type == DEQUANTIZE:
                self._replace(node, x, set())
            elif x is not None and node.outputs[0] in integers and node.op_type == "Cast":
                self._replace(node, x, integers)
            elif output in integers:
                self._retype(node, integers)

    def _retype(self, node: ir.Node, integers: set[ir.Value | None]) -> None:
        """What moved integers about between a Q and its DQ now moves floats."""
        for value in node.outputs:
            if value.is_graph_output():
                raise ValueError(f"its output {value.name!r} is a tensor of integers")
            value.dtype = ir.DataType.FLOAT
        integers.update(x.outputs[0] for x in _readers(node) if x.op_type != "Shape")

    def _replace(self, node: ir.Node, value: ir.Value, integers: set[ir.Value | None]) -> None:
        if node.op_type != DEQUANTIZE:
            self._retype(node, integers)
        if node.outputs[0].is_graph_output():  # Its name must stay.
            node.op_type, node.domain = "Identity", ""
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, value)
        else:
            node.outputs[0].replace_all_uses_with(value)

    def _clipped(self, node: ir.Node, x: ir.Value, rounding: Rounding) -> ir.Value:
        if node.meta.get(NARROWED):
            return x
        scale = rounding.scale
        low, high = float((rounding.low * scale).min()), float((rounding.high * scale).max())
        source, kept = before(x, {"Cast"}).producer(), (-np.inf, np.inf)
        if source is not None and (limits := clip_limits(source, self._constants)):
            # Its own limits, which need not lie on the grid.
            own_low, own_high = (
                end - self._constants.grid(node)[1] for end in self._constants.ends(node)
            )
            low = max(limits[0], float((own_low * scale).min()))
            high = min(limits[1], float((own_high * scale).max()))
            x = source.inputs[0] or x
            # Unless it only narrows the grid to -127..127, it is the model's own, such as ReLU6.
            if not np.allclose(limits, np.array([-QMAX, QMAX]) * scale[0], rtol=1e-5, atol=0):
                kept = limits
        if rounding.fits:
            low = kept[0] if rounding.low[0] <= -QMAX else low
            high = kept[1] if rounding.high[0] >= QMAX else high
        known = clip_limits(before(x, REARRANGING | {"MaxPool"}).producer(), self._constants)
        least, most = known or (-np.inf, np.inf)
        return x if low <= least and most <= high else self._clip(node, x, low, high)

    def _clip(self, reader: ir.Node, x: ir.Value, low: float, high: float) -> ir.Value:
        limits = {"min": max(float(low), -FLOAT_MAX), "max": min(float(high), FLOAT_MAX)}
        if (low, high) == (0, np.inf):
            nodes = [ir.node("Relu", [x])]
        elif self._opset < 11:
            nodes = [ir.node("Clip", [x], limits)]
        else:
            nodes = [constant_node(np.array(limit, np.float32)) for limit in limits.values()]
            nodes.append(ir.node("Clip", [x, *(node.outputs[0] for node in nodes)]))
        self._graph.insert_before(reader, nodes)
        return nodes[-1].outputs[0]


def _readers(node: ir.Node) -> list[ir.Node]:
    return [reader for value in node.outputs for reader in value.consumers()]
