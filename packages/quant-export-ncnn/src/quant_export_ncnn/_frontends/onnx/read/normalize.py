"""Say the same thing in the forms that pnnx converts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...._ncnn.graph import Array
from ..qdq.constants import constant_node
from .signature import Signature

_OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}
_PNNX_INDEX = 7


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs


def normalize(model: ir.Model) -> None:
    """Raises for a graph that is not valid."""
    for step in (
        _require_text_names,
        _require_connected,
        passes.InlinePass(),
        passes.TopologicalSortPass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.ClearMetadataAndDocStringPass(),
        _widen_floats,
        _spell_resize_defaults,
    ):
        step(model)


def _require_text_names(model: ir.Model) -> None:
    named: list[Any] = [*all_values(model), *model.graph.all_nodes()]
    for item in named:
        if isinstance(item.name, bytes):  # How protobuf gives a string that it cannot decode.
            raise ValueError(f"the name {item.name!r} is not UTF-8")


def _require_connected(model: ir.Model) -> None:
    made = set(all_values(model))
    used = [value for node in model.graph.all_nodes() for value in node.inputs]
    for value in (*used, *model.graph.outputs):
        if value and value not in made:
            raise ValueError(f"nothing makes the tensor {value.name!r}")


def has_other_floats(model: ir.Model) -> bool:
    casts = {x.attributes.get_int("to") for x in model.graph.all_nodes() if x.op_type == "Cast"}
    return not _OTHER_FLOATS.isdisjoint({value.dtype for value in all_values(model)} | casts)


def _widen_floats(model: ir.Model) -> None:
    """pnnx converts only float32 layers, and ncnn computes in nothing wider."""

    def widen(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in _OTHER_FLOATS:
            return tensor
        return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    for value in all_values(model):
        if value.dtype in _OTHER_FLOATS:
            value.dtype = ir.DataType.FLOAT
        if value.const_value is not None:
            value.const_value = widen(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, widen(attribute.as_tensor()))
            elif (node.op_type, name) == ("Cast", "to") and attribute.as_int() in _OTHER_FLOATS:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)


def _spell_resize_defaults(model: ir.Model) -> None:
    """pnnx needs the default `mode` written out, and the default `nearest_mode` left out."""
    for node in model.graph.all_nodes():
        if node.op_type == "Resize":
            node.attributes.setdefault("mode", ir.AttrString("mode", "nearest"))
            if node.attributes.get_string("nearest_mode") == "round_prefer_floor":
                del node.attributes["nearest_mode"]


def linearize_gemms(graph: ir.Graph) -> None:
    """Write a Gemm by constant weights as a linear layer: only that becomes an InnerProduct."""
    for node in list(graph):
        if node.op_type != "Gemm" or node.attributes.get_int("transA"):
            continue
        weight, *bias = (ir.convenience.get_const_tensor(x) for x in node.inputs[1:] if x)
        # A bias that differs from row to row is no linear layer's.
        if weight is None or any(x is None or x.shape.numpy()[:-1] not in ((), (1,)) for x in bias):
            continue
        rows = weight.numpy() if node.attributes.get_int("transB") else weight.numpy().T
        constants = [rows * np.float32(node.attributes.get_float("alpha", 1.0))]
        if bias and bias[0] is not None:
            offsets = bias[0].numpy() * np.float32(node.attributes.get_float("beta", 1.0))
            constants.append(np.broadcast_to(offsets.ravel(), len(rows)))
        for index, array in enumerate(constants, 1):
            _set_constant_input(graph, node, index, array)
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("transB", 1))


def lengthen_small_tables(graph: ir.Graph) -> None:
    """pnnx runs the model with 7 for every integer input, and crashes if a table lacks that row."""
    for node in list(graph):
        if node.op_type != "Gather" or node.attributes.get_int("axis"):
            continue
        table, indices = (ir.convenience.get_const_tensor(x) for x in node.inputs if x)
        if table is not None and indices is None and len(table.shape) == 2:
            rows = table.numpy()
            if len(rows) <= _PNNX_INDEX:
                longer = np.pad(rows, [(0, _PNNX_INDEX + 1 - len(rows)), (0, 0)])
                _set_constant_input(graph, node, 0, longer)


def _set_constant_input(graph: ir.Graph, node: ir.Node, index: int, array: Array) -> None:
    constant = constant_node(array)
    graph.insert_before(node, constant)
    node.replace_input_with(index, constant.outputs[0])


def pin_batch(graph: ir.Graph, signature: Signature) -> None:
    for value, spec in zip(graph.inputs, signature.inputs, strict=True):
        if value.shape and spec.batch_axis is not None:
            value.shape = value.shape.copy()
            value.shape[spec.batch_axis] = signature.batch


def simplify_dynamic_reshapes(model: ir.Model) -> None:
    """Write a computed shape with one unknown size as a constant with -1.

    pnnx crashes on arithmetic in a shape, such as height * width, or drops the axis.
    """
    graph = model.graph
    for node in graph:
        for value in node.outputs:
            value.shape = None  # Exporters leave shapes that hold only for their example.
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    for node in list(graph):
        if (
            node.op_type != "Reshape"
            or len(node.inputs) != 2
            or not (shape := node.outputs[0].shape)
        ):
            continue
        target = node.inputs[1]
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        if target and ir.convenience.get_const_tensor(target) is None and sizes.count(-1) == 1:
            _set_constant_input(graph, node, 1, np.array(sizes, np.int64))
