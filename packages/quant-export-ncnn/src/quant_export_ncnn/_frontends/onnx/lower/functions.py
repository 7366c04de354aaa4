"""The ops that ONNX itself defines in terms of others, such as Attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .op import Op
from .sizes import on_sample


def has_definition(kind: str, opset: int) -> bool:
    schema: Any = onnx.defs.has(kind, opset) and onnx.defs.get_schema(kind, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def definition(op: Op) -> tuple[ir.Graph, int]:
    """ONNX's own definition of this node by other ops, with the opset that it is written in."""
    schema: Any = onnx.defs.get_schema(op.node.op_type, op.opset)
    node, function = ir.to_proto(op.node), onnx.FunctionProto()

    def newest(versions: Sequence[int]) -> int:
        return max(version for version in versions if version <= max(op.opset, min(versions)))

    if schema.has_context_dependent_function:
        types = [
            onnx.TypeProto() if x is None else _type(op.dtype_of(value), on_sample(x.shape))
            for value, x in zip(op.node.inputs, op.inputs, strict=True)
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            newest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        body = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    function.ParseFromString(body)
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    _bind(function.node, given | {x.name: x for x in node.attribute})
    opset = next(x.version for x in function.opset_import if not x.domain)
    # It lists the optional outputs that the node leaves out, and does not make them.
    made = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in made else function.input[0] for name in function.output]
    return ir.serde.deserialize_function(function).graph, opset


def _type(dtype: np.dtype[Any], shape: Sequence[int]) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


def _bind(nodes: Any, given: dict[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g.node, given)
