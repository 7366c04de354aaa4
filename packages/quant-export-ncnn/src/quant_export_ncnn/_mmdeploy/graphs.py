"""The two forms of the user's ONNX model: one to key the table by, and one to calibrate."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from .._frontends.onnx.read.origins import as_filters
from .._ncnn.graph import Array
from .._ncnn.table import safe_names
from .own_ops import in_standard_ops, is_own


def _constant(value: ir.Value | None) -> Array | None:
    while value and (maker := value.producer()) and maker.op_type == "Identity":
        value = maker.inputs[0]
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def _initializer(graph: ir.Graph, name: str, array: Array) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    value = ir.val(name, const_value=ir.tensor(array, name=name))
    graph.register_initializer(value)
    return value


def table_filters(node: ir.Node) -> Array | None:
    """A node's weights, if onnx2ncnn makes a layer of it that a table can make int8."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or len(node.inputs) < 2:
        return None
    weight, get = _constant(node.inputs[1]), node.attributes
    if weight is None or weight.ndim != (4 if node.op_type == "Conv" else 2):
        return None
    form = get.get_float("alpha", 1.0), get.get_float("beta", 1.0), get.get_int("transA", 0)
    if node.op_type == "Gemm" and (form != (1, 1, 0) or not get.get_int("transB")):
        return None
    return as_filters(node, weight).astype(np.float32)


def prepare_for_table(model: ir.Model) -> None:
    """Fold BatchNorm, since ncnnoptimize would outdate the scales by that; and make names keys."""
    graph = model.graph
    for node in list(graph):
        if node.op_type == "BatchNormalization" and len(node.outputs) == 1:
            _fold(graph, node)
    RemoveUnusedNodesPass()(model)
    names = safe_names([node.name or node.outputs[0].name or "" for node in graph])
    for node, name in zip(graph, names, strict=True):
        node.name = name


def _fold(graph: ir.Graph, norm: ir.Node) -> None:
    between = norm.inputs[0]
    layer = between.producer() if between else None
    if not between or not layer or layer.op_type == "MatMul" or table_filters(layer) is None:
        return
    given = [_constant(x) for x in (*norm.inputs[1:], *layer.inputs[1:]) if x]
    arrays = [x for x in given if x is not None]
    if len(arrays) < len(given) or len(between.uses()) > 1 or between.is_graph_output():
        return
    gamma, beta, mean, variance, weight, *bias = arrays
    factor = gamma / np.sqrt(
        variance.astype(np.float64) + norm.attributes.get_float("epsilon", 1e-5)
    )
    folded = {
        "weight": weight * factor.reshape(-1, *[1] * (weight.ndim - 1)),
        "bias": ((bias[0] if bias else 0) - mean) * factor + beta,
    }
    layer.resize_inputs(3)
    for index, (role, array) in enumerate(folded.items(), 1):
        value = _initializer(graph, f"{between.name}.{role}", array.astype(weight.dtype))
        layer.replace_input_with(index, value)
    name = norm.outputs[0].name
    norm.outputs[0].replace_all_uses_with(between, replace_graph_outputs=True)
    graph.remove(norm, safe=True)
    between.name = name


def cut_for_calibration(model: ir.Model) -> None:
    """End it at its last layers with weights, so that post-processing need not convert or run."""
    graph, needed = model.graph, set[ir.Node]()
    ends = []
    for node in reversed(graph):
        if node not in needed and table_filters(node) is not None:
            ends.append(node.outputs[0])
            needed.add(node)
        if node in needed:
            needed.update(node.predecessors())
    if not ends:
        raise ValueError("it has no layer that a table could make int8")
    graph.outputs.clear()
    graph.outputs.extend(reversed(ends))
    for value in ends:
        value.type = value.type or graph.inputs[0].type
    RemoveUnusedNodesPass()(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in [x for x in graph if is_own(x, model)]:
        parts, name = in_standard_ops(node), node.outputs[0].name
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], parts, node.outputs, parts[-1].outputs
        )
        if node.op_type == "Gemm":  # A layer's scales are found by the name of its output.
            parts[-1].outputs[0].name = f"{name}.biased"
            next(x for x in parts if x.op_type == "MatMul").outputs[0].name = name
    RemoveUnusedNodesPass()(model)
