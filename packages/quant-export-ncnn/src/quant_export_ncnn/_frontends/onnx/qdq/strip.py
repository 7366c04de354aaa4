"""Take the Q/DQ nodes out of a model, and keep what they asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ...._ncnn.graph import Array
from ...._ncnn.schema import QMAX
from ..read.origins import as_filters
from .constants import DEQUANTIZE, QUANTIZE, Constants, constant_node
from .rounding import NARROWED, REARRANGING, Rounding, before, clip_limits, rounding_of
from .unround import Unrounder

_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_RESCALING = {"Mul", "Div"}
# Rounding before these gives what rounding after them does.
_COMMUTING = REARRANGING | {"MaxPool", "GlobalMaxPool", "Relu", "Dropout", "Pad"}


@dataclass(frozen=True)
class Request:
    """A node whose input or weights the file rounds.

    Attributes:
        amax: For each output channel, its greatest weight in steps. NaN if it is on no one grid.
        equalized: Whether the weights are multiplied by a constant after they are rounded.
        reads_directly: Whether nothing lies between it and its input's DequantizeLinear.
    """

    node: str
    input: Rounding | None
    amax: Array | None
    equalized: bool = False
    reads_directly: bool = False


@dataclass
class QdqParams:
    """The scales that a Q/DQ model asks for.

    Attributes:
        nodes: By the name of each node's output.
        elsewhere: The roundings that something other than a weighted node reads.
        input_ranges: By name, for the inputs of the model that are rounded at once.
    """

    nodes: dict[str, Request] = field(default_factory=dict)
    elsewhere: list[str] = field(default_factory=list)
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)


def strip(model: ir.Model) -> QdqParams:
    """Leave a float model with the rounded weights. A ValueError says what cannot be read."""
    graph, params = model.graph, QdqParams()
    constants = Constants(model.opset_imports)
    constants.mark(graph)
    _clip_before_rounding(graph, constants)
    constants.mark(graph)
    nodes = [node for node in graph if not constants.has(node.outputs[0])]
    roundings = {x: rounding_of(x, constants) for x in nodes if x.op_type == QUANTIZE}
    for node in nodes:
        if node.op_type == DEQUANTIZE:
            _require_pair(node, constants)
        elif node.op_type in _WEIGHTED and constants.has(node.inputs[1]):
            source = _quantizer_of(node.inputs[0], constants)
            maker = before(node.inputs[0], {"Cast", "Identity"}).producer()
            request = Request(
                node.name or "",
                roundings.get(source) if source else None,
                _amax(node, constants),
                equalized=_is_rescaled(before(node.inputs[1], REARRANGING)),
                reads_directly=maker is not None and maker.op_type == DEQUANTIZE,
            )
            if request.input or request.amax is not None:
                params.nodes[node.outputs[0].name or ""] = request
    for node, rounding in roundings.items():
        if _has_other_reader(node, params, constants):
            params.elsewhere.append(rounding.name)
        if (origin := before(node.inputs[0], {"Clip", "Cast"})) in graph.inputs:
            ends = rounding.scale * rounding.low, rounding.scale * rounding.high
            params.input_ranges[origin.name or ""] = float(ends[0].min()), float(ends[1].max())

    _fold_constants(graph, nodes, constants)
    Unrounder(graph, constants, model.opset_imports[""]).run(nodes, roundings)
    RemoveUnusedNodesPass()(model)
    return params


def _clip_before_rounding(graph: ir.Graph, constants: Constants) -> None:
    """Brevitas and we narrow a grid by clipping the integers. Clipping the floats does the same."""
    for node in [x for x in graph if x.op_type == QUANTIZE and not constants.has(x.outputs[0])]:
        [clip, *others] = node.outputs[0].consumers() or [node]
        limits = clip_limits(clip, constants) if clip.op_type == "Clip" and not others else None
        if limits is None or not all(map(constants.has, filter(None, node.inputs[1:]))):
            continue
        scale, zero = constants.grid(node)
        ends = np.clip(limits, *constants.ends(node)).astype(np.float32)
        if tuple(ends) == (-QMAX, QMAX) and (scale.size > 1 or zero.any()) and _feeds_weights(clip):
            node.meta[NARROWED] = True  # ncnn's own rounding will do it, in every channel.
        elif scale.size == 1:
            bounds = [constant_node(end) for end in (ends - zero) * scale]
            early = ir.node("Clip", [node.inputs[0], *(x.outputs[0] for x in bounds)])
            early.outputs[0].name = f"{node.outputs[0].name}.clipped"
            graph.insert_before(node, [*bounds, early])
            node.replace_input_with(0, early.outputs[0])
        else:
            continue
        clip.outputs[0].replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        graph.remove(clip, safe=True)


def _feeds_weights(node: ir.Node) -> bool:
    """Whether only layers with weights read it."""
    through = REARRANGING | {DEQUANTIZE, "Pad"}
    readers = [x for value in node.outputs for x in value.consumers() if x.op_type != "Shape"]
    return bool(readers) and all(
        x.op_type in _WEIGHTED or (x.op_type in through and _feeds_weights(x)) for x in readers
    )


def _commutes(node: ir.Node, constants: Constants) -> bool:
    fill = node.inputs[2] if node.op_type == "Pad" and len(node.inputs) > 2 else None
    is_zero = fill is None or (constants.has(fill) and not constants.of(fill).any())
    return node.op_type in _COMMUTING and is_zero and not node.attributes.get_float("value")


def _quantizer_of(value: ir.Value | None, constants: Constants) -> ir.Node | None:
    while value is not None and (node := value.producer()):
        if node.op_type != DEQUANTIZE and not _commutes(node, constants):
            return node if node.op_type == QUANTIZE else None
        value = node.inputs[0]
    return None


def _require_pair(node: ir.Node, constants: Constants) -> None:
    source = _quantizer_of(node.inputs[0], constants)
    if source is None:
        raise ValueError(f"its node {node.name!r} reads integers that no QuantizeLinear wrote")
    if not all(map(np.array_equal, constants.grid(node), constants.grid(source))):
        raise ValueError(f"its nodes {source.name!r} and {node.name!r} have different scales")


def _has_other_reader(node: ir.Node, params: QdqParams, constants: Constants) -> bool:
    for value in node.outputs:
        if value.is_graph_output():
            return True
        for reader, index in value.uses():
            request = params.nodes.get(reader.outputs[0].name or "")
            if reader.op_type == DEQUANTIZE or _commutes(reader, constants):
                if _has_other_reader(reader, params, constants):
                    return True
            elif reader.op_type not in ("Shape", QUANTIZE) and (index or request is None):
                return True
    return False


def _is_rescaled(weight: ir.Value) -> bool:
    return (maker := weight.producer()) is not None and maker.op_type in _RESCALING


def _amax(node: ir.Node, constants: Constants) -> Array | None:
    source = before(node.inputs[1], REARRANGING)
    stored = before(source, _RESCALING | {"Cast", "Identity"})
    dequantize = stored.producer()
    if dequantize is None or dequantize.op_type != DEQUANTIZE:
        return None
    values = constants.of(stored)
    if values.shape != constants.of(source).shape:
        return None
    scales = np.broadcast_to(constants.grid(dequantize, values.shape)[0], values.shape)
    values, scales = (
        as_filters(node, constants.of(node.inputs[1], {source: array}))
        for array in (values, scales)
    )
    q = values / np.where(scales, scales, 1)
    # Eight-bit floats, for one, are no whole numbers of steps.
    on_grid = (scales == scales[:, :1]).all(1) & (np.abs(q - np.rint(q)) < 0.01).all(1)
    return np.where(on_grid, np.rint(np.abs(q).max(1)), np.nan)


def _ancestors(value: ir.Value | None) -> Iterator[ir.Node]:
    if value is not None and (node := value.producer()):
        yield node
        for source in node.inputs:
            yield from _ancestors(source)


def _fold_constants(graph: ir.Graph, nodes: list[ir.Node], constants: Constants) -> None:
    """Each constant that went through a DequantizeLinear, under the name that it was stored by."""
    for value in dict.fromkeys(x for node in nodes for x in node.inputs if constants.has(x)):
        if value is not None and any(x.op_type == DEQUANTIZE for x in _ancestors(value)):
            stored = value
            while (maker := stored.producer()) and maker.inputs and maker.inputs[0] is not None:
                stored = maker.inputs[0]
            folded = constant_node(constants.of(value), stored.name)
            graph.insert_before(graph[0], folded)
            value.replace_all_uses_with(folded.outputs[0])
