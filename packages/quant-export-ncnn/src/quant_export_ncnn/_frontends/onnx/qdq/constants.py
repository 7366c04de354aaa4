"""The values that a graph computes without its inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from ..evaluate import evaluate

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_INTEGER_ENDS = {
    **{f"INT{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (2, 4, 8, 16, 32)},
    **{f"UINT{bits}": (0, 2**bits - 1) for bits in (2, 4, 8, 16)},
}


class Constants:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._varying: set[ir.Value] = set()

    def mark(self, graph: ir.Graph) -> None:
        """Find the values that depend on an input."""
        self._varying = set(graph.inputs)
        for node in graph:
            has_graph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
            if has_graph or "Random" in node.op_type or self._varying.intersection(node.inputs):
                self._varying.update(node.outputs)

    def has(self, value: ir.Value | None) -> bool:
        return value is not None and value not in self._varying

    def of(self, value: ir.Value | None, given: Mapping[ir.Value, Array] | None = None) -> Array:
        """Compute a constant, with the values in `given` in place of their own."""
        if value is None or not self.has(value):
            raise ValueError(f"{value.name if value else 'an input'!r} is not a constant")
        if given and value in given:
            return given[value]
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return tensor.numpy()
        node = value.producer()
        assert node is not None
        if node.op_type in (QUANTIZE, DEQUANTIZE):
            x = self.of(node.inputs[0]).astype(np.float32)
            scale, zero = self.grid(node, x.shape)
            if node.op_type == DEQUANTIZE:
                return (x - zero) * scale
            integers = np.clip(np.rint(x / scale) + zero, *self.ends(node))
            return integers.astype(self._integer_type(node))  # type: ignore[no-any-return]
        inputs = [None if x is None else self.of(x, given) for x in node.inputs]
        return evaluate(node, self._opsets[""], inputs)[node.outputs.index(value)]

    def grid(self, node: ir.Node, shape: tuple[int, ...] | None = None) -> tuple[Array, Array]:
        """A Q or DQ node's scales and zero points, in float32. They broadcast to any `shape`."""
        scale = self.of(node.inputs[1]).astype(np.float32)
        has_zero = len(node.inputs) > 2 and node.inputs[2] is not None
        zero = self.of(node.inputs[2]).astype(np.float32) if has_zero else np.zeros_like(scale)
        # Stored weights are right with any scale. ONNX Runtime's blocks have negative ones.
        is_stored = node.op_type == DEQUANTIZE and self.has(node.inputs[0])
        if not (np.isfinite(scale) & ((scale > 0) | is_stored)).all():
            raise ValueError(f"a scale of its node {node.name!r} is not a positive number")
        if scale.size == 1 or shape is None:
            return scale.ravel(), zero.ravel()
        axis = node.attributes.get_int("axis", 1) % len(shape)
        if block := node.attributes.get_int("block_size"):
            blocks = np.arange(shape[axis]) // block
            return scale.take(blocks, axis), zero.take(blocks, axis)
        along = [-1 if index == axis else 1 for index in range(len(shape))]
        return scale.reshape(along), zero.reshape(along)

    def ends(self, quantize: ir.Node) -> tuple[int, int]:
        """The least and the greatest integer of the type that a QuantizeLinear writes."""
        kind = self._integer_type(quantize).name.upper()
        if kind not in _INTEGER_ENDS:
            raise ValueError(f"its node {quantize.name!r} rounds to {kind}, not to integers")
        return _INTEGER_ENDS[kind]

    def _integer_type(self, quantize: ir.Node) -> np.dtype[Any]:
        zero = quantize.inputs[2] if len(quantize.inputs) > 2 else None
        stated = ir.DataType(quantize.attributes.get_int("output_dtype") or ir.DataType.UINT8)
        return stated.numpy() if zero is None else self.of(zero).dtype


def constant_node(array: Array, name: str | None = None) -> ir.Node:
    node = ir.node("Constant", [], {"value": ir.tensor(np.array(array, order="C"))})
    node.outputs[0].name = name
    return node
