"""What mmdeploy exports for ncnn as ops of its own, or against ONNX's rules, in standard ops."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from .._frontends.onnx.qdq.constants import constant_node


class _Parts:
    """The nodes that replace one."""

    def __init__(self, name: str) -> None:
        self._name, self.nodes = name, list[ir.Node]()

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        def value(x: Any) -> ir.Value:
            if isinstance(x, ir.Value):
                return x
            array = np.asarray(x)
            return self._add(constant_node(array.astype("f") if array.dtype.kind == "f" else array))

        return self._add(ir.node(kind, [*map(value, inputs)], attributes))

    def _add(self, node: ir.Node) -> ir.Value:
        node.name = node.outputs[0].name = f"{self._name}.{len(self.nodes)}"
        self.nodes.append(node)
        return node.outputs[0]


def is_own(node: ir.Node, model: ir.Model) -> bool:
    """mmdeploy also gives Gemm three axes, which a MatMul takes as it does two."""
    if node.op_type == "Gemm":
        x = node.inputs[0]
        is_linear = node.attributes.get_int("transB") and not node.attributes.get_int("transA")
        is_plain = all(node.attributes.get_float(key, 1.0) == 1 for key in ("alpha", "beta"))
        return bool(is_linear and is_plain and not (x and x.shape and len(x.shape) == 2))
    return node.domain not in ("", "ai.onnx") and node.op_identifier() not in model.functions


def in_standard_ops(node: ir.Node) -> list[ir.Node]:
    """The last of them gives its output."""
    x, op = node.inputs[0], _Parts(node.outputs[0].name or "")
    kind = node.op_type if node.domain == "mmdeploy" or node.op_type == "Gemm" else None
    if kind == "Gemm":
        _linear(op, *node.inputs)
        next(part for part in op.nodes if part.op_type == "MatMul").name = node.name
    elif kind == "AdaptiveAvgPool2d":
        _adaptive_pool(op, x, node.inputs[1])
    elif kind == "Gelu":
        op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5)
    elif kind == "LayerNorm":
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        variance = op("ReduceMean", op("Pow", centred, 2.0), axes=[-1])
        spread = op("Sqrt", op("Add", variance, node.attributes.get_float("epsilon", 1e-5)))
        op("Add", op("Mul", op("Div", centred, spread), node.inputs[1]), node.inputs[2])
    elif kind == "MultiHeadAttention":
        _attention(op, node)
    else:
        raise ValueError(
            f"its node {node.name!r}, a {node.domain}::{node.op_type}, comes before a layer with "
            "weights, and we cannot run it"
        )
    return op.nodes


def _linear(op: _Parts, x: Any, weight: Any, bias: Any = None) -> ir.Value:
    product = op("MatMul", x, op("Transpose", weight, perm=[1, 0]))
    return product if bias is None else op("Add", product, bias)


def _attention(op: _Parts, node: ir.Node) -> None:
    """Spell out mmdeploy's attention.

    Its inputs are the queries, keys and values, and then four weights, each with its bias.
    """
    width, heads = (node.attributes[key].as_int() for key in ("embed_dim", "num_heads"))
    q, k, v = (
        op("Reshape", _linear(op, x, *node.inputs[3 + 2 * i : 5 + 2 * i]), [0, 0, heads, -1])
        for i, x in enumerate(node.inputs[:3])
    )
    q, v = (op("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
    scores = op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1]))
    weights = op("Softmax", op("Div", scores, math.sqrt(width / heads)), axis=3)
    mixed = op("Transpose", op("MatMul", weights, v), perm=[0, 2, 1, 3])
    _linear(op, op("Reshape", mixed, [0, 0, width]), *node.inputs[9:11])


def _adaptive_pool(op: _Parts, x: Any, sizes: Any) -> None:
    """Spell out adaptive pooling, as a product with a matrix of bins for each axis."""
    given = ir.convenience.get_const_tensor(sizes)
    if given is not None and (given.numpy() == 1).all():
        op("GlobalAveragePool", x)
        return
    sizes = sizes if given is None else np.broadcast_to(given.numpy(), 2)
    shape, real = op("Shape", x), ir.DataType.FLOAT
    for index in (1, 0):
        size, count = op("Gather", shape, index + 2), op("Gather", sizes, index)
        places, bins = op("Reshape", op("Range", 0, size, 1), [-1, 1]), op("Range", 0, count, 1)
        # A bin has the pixels that overlap it.
        starts, own = op("Mul", bins, size), op("Mul", places, count)
        inside = op(
            "And",
            op("Less", own, op("Add", starts, size)),
            op("Less", starts, op("Add", own, count)),
        )
        matrix = op("Cast", inside, to=real)
        ones = op("Cast", op("Less", -1, op("Transpose", places)), to=real)
        x = op("MatMul", x, op("Div", matrix, op("MatMul", ones, matrix)))
        x = op("Transpose", x, perm=[0, 1, 3, 2])
