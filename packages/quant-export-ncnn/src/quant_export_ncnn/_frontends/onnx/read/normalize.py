"""Brings a model to one plain form: float32, sorted, inlined, and with a name for each node."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .fused import unfuse
from .merged import unmerge

RANDOM = {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Multinomial"}
_OTHER_FLOATS = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE}


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs


def normalize(model: ir.Model) -> None:
    """Change the model in place. A ValueError says why its graph is not valid."""
    for step in (
        _require_text_names,
        _require_connected,
        passes.InlinePass(),
        unfuse,
        passes.TopologicalSortPass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.ClearMetadataAndDocStringPass(),
        _widen_floats,
        unmerge,
        _seed_random_nodes,
        _name_nodes,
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
    """Make every float float32, which is what ncnn computes in."""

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


def _seed_random_nodes(model: ir.Model) -> None:
    """So that the same data gives the same result, where noise becomes an input."""
    for index, node in enumerate(x for x in model.graph.all_nodes() if x.op_type in RANDOM):
        node.attributes.setdefault("seed", ir.AttrFloat32("seed", index + 1))


def _name_nodes(model: ir.Model) -> None:
    """A node without a name takes that of its output. A repeated name gets a number."""
    nodes = list(model.graph.all_nodes())
    taken, seen = {node.name for node in nodes}, set[str]()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            name = node.name or node.outputs[0].name or node.op_type
            while name in taken:
                name += f"_{index}"
            node.name = name
            taken.add(name)
        seen.add(node.name)
