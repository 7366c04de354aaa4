"""Go through an ONNX graph in order: compute what is constant, build the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._errors import one_line
from ...._ncnn.ports import format_shapes
from ..read.normalize import RANDOM
from . import gathering, movement, products, recurrent, sampling, spectra, windows  # noqa: F401 (They add rules.)
from .builder import Builder
from .curves import Curves
from .elementwise import ELEMENTWISE, with_finite_result
from .functions import definition, has_definition
from .indexing import looked_up
from .integers import WholeNumbers
from .op import RULES, VIEWING, NotConstantError, Op
from .reductions import spelled_out_norm
from .size_rules import as_array, as_numbers, has_sizes, on_sizes, sized_by
from .sizes import on_sample
from .tensor import Tensor, UnsupportedError, Value, as_tensor, narrowed

_KEEPING_MASKS = ELEMENTWISE | VIEWING | {"Slice", "Concat", "Pad", "Tile", "Gather", "Trilu"}
_ON_VALUES = ELEMENTWISE | {"Concat", "MatMul", "Gemm", "Einsum"}  # None of their inputs is a size.
_LOGICAL = {"Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "IsNaN"}
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique"}
_RANKING = {"TopK", "ArgMax", "ArgMin", "Hardmax"}
POST_PROCESSING = _SIZED_BY_DATA | _RANKING
_MOST_TURNS = 256
_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Obstacle:
    """A node that does not convert.

    Attributes:
        why: To follow the node's name.
        needs: The value that would have to be a constant, if that is the cause.
    """

    node: ir.Node
    why: str
    needs: ir.Value | None = None

    def __str__(self) -> str:
        return f"its {self.node.op_type} node {self.node.name!r} {self.why}"


@dataclass(frozen=True)
class Indices:
    """A view of an input that ncnn is given as int32, which only `Embed` can read."""

    view: Tensor

    def as_floats(self) -> Tensor:
        return replace(self.view, blob=self.view.net.as_floats(self.view.blob))


def picks_rows(value: ir.Value) -> bool:
    """Whether the value is used as indices into a constant table."""
    for node, index in value.uses():
        if _keeps_indices(node) and not index and picks_rows(node.outputs[0]):
            return True
        if index and _is_lookup(node) and _is_constant(node.inputs[0]):
            return True
    return False


def _is_lookup(node: ir.Node) -> bool:
    setting = {"Gather": "axis", "GatherND": "batch_dims"}.get(node.op_type)
    return setting is not None and not node.attributes.get_int(setting)


def _is_constant(value: ir.Value | None) -> bool:
    """Exporters tie weights by an `Identity` or a `Transpose`."""
    while value and (maker := value.producer()) and maker.op_type in ("Identity", "Transpose"):
        value = maker.inputs[0]
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def _keeps_indices(node: ir.Node) -> bool:
    is_cast = node.op_type == "Cast" and node.attributes.get_int("to") in (6, 7)  # To int32 or 64.
    return node.op_type in VIEWING or is_cast


class Walk:
    """One pass over an ONNX graph with real or dynamic sizes, which applies each node's rule.

    Attributes:
        values: Those that are known. Any that depends on an obstacle is not.
        batch: The size of a fixed batch, of which one sample is built.
    """

    def __init__(self, net: Builder, batch: int) -> None:
        self.net, self.batch = net, batch
        self.values: dict[ir.Value, Value] = {}
        self.obstacles: list[Obstacle] = []
        self._dtypes: dict[ir.Value, np.dtype[Any]] = {}
        self._floors: dict[ir.Value, float] = {}
        self._curves = Curves()
        self.whole_numbers = WholeNumbers()

    def value_of(self, value: ir.Value | None) -> Value:
        found = None if value is None else self.values[value]
        return found.as_floats() if isinstance(found, Indices) else found

    def dtype_of(self, value: ir.Value | None) -> np.dtype[Any]:
        assert value is not None
        found = self.values[value]
        is_plain = isinstance(found, np.ndarray) and not has_sizes(found)
        return found.dtype if is_plain else self._dtypes[value]

    def floor_of(self, value: ir.Value | None) -> float:
        found = None if value is None else self.values[value]
        if isinstance(found, np.ndarray):
            return float(found.min(initial=0)) if found.dtype.kind == "f" else 0
        return self._floors.get(value, 0) if value else 0

    def run(self, graph: ir.Graph, opset: int, inputs: Mapping[ir.Value, Value]) -> None:
        """What cannot be built is noted, and the rest goes on."""
        for value, given in inputs.items():
            assert value.dtype is not None
            self.values[value], self._dtypes[value] = given, value.dtype.numpy()
        self._take_constants(graph)
        for node in graph:
            if all(value in self.values for value in reads(node)):
                self.net.assumptions.owner = node
                try:
                    self._visit(node, opset)
                except UnsupportedError as error:
                    needs = error.value if isinstance(error, NotConstantError) else None
                    self.obstacles.append(Obstacle(node, str(error), needs))

    def _take_constants(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            assert value.const_value is not None
            self.values[value] = value.const_value.numpy()

    def _visit(self, node: ir.Node, opset: int) -> None:
        kind, given = node.op_type, [x and self.values[x] for x in node.inputs]
        if node.domain not in ("", "ai.onnx"):
            raise UnsupportedError(f"is not one of ONNX's own ops, but from {node.domain!r}")
        try:
            if kind in ("If", "Loop"):
                return self._control(node, opset)
            if any(isinstance(x, Indices) for x in given) and (found := self._indexed(node, opset)):
                self.values[node.outputs[0]] = found
                self._dtypes[node.outputs[0]] = self.dtype_of(node.inputs[0])
                return None
            inputs = [self.value_of(value) for value in node.inputs]
            op = Op(
                node,
                opset,
                self._for_one_sample(node, inputs),
                self.value_of,
                self.dtype_of,
                self.floor_of,
            )
            if kind in ("Shape", "Size"):
                shape = inputs[0].shape[op.get("start") : op.get("end")]
                self._keep(op, [as_array(shape if kind == "Shape" else inputs[0].size, _INT64)])
            elif any(map(has_sizes, inputs)):
                self._visit_with_sizes(op)
            elif not any(isinstance(x, Tensor) for x in inputs) and kind not in RANDOM:
                self.values.update(zip(node.outputs, _folded(op), strict=False))
            elif kind in RULES:
                self._apply(op)
            elif has_definition(kind, opset) and kind not in POST_PROCESSING:
                self._call(*definition(op), node.inputs, node.outputs)
            else:
                raise UnsupportedError(_lack(kind))
        except (ValueError, IndexError, TypeError, RuntimeError, NotImplementedError) as error:
            shapes = format_shapes(
                on_sample(x.shape) for x in given if isinstance(x, Tensor | np.ndarray)
            )
            raise UnsupportedError(f"fails on inputs of {shapes}: {one_line(error)}") from error
        return None

    def _visit_with_sizes(self, op: Op) -> None:
        """Lower an op that is given dynamic sizes, as what it computes on or as its result's."""
        kind, first, *others = op.node.op_type, *op.inputs
        if kind == "CastLike" or not any(isinstance(x, Tensor) for x in op.inputs):
            is_known = not isinstance(first, Tensor)
            if is_known and (
                found := on_sizes(op, self._result_dtype(op)) or sized_by(op, self.net)
            ):
                return self._keep(op, found)
        if kind not in RULES:
            raise UnsupportedError("computes on dynamic sizes in a way that ncnn cannot")
        if kind in _ON_VALUES:
            inputs = [as_numbers(self.net, x) if has_sizes(x) else x for x in op.inputs]
        else:
            first = as_numbers(self.net, first) if has_sizes(first) else first
            inputs = [as_tensor(self.net, first), *others]
        if any(isinstance(x, Tensor) for x in inputs):
            return self._apply(replace(op, inputs=inputs))
        pinned = [x.astype(self.dtype_of(v)) for v, x in zip(op.node.inputs, inputs, strict=True)]
        return self._keep(op, op.evaluate(pinned))

    def _result_dtype(self, op: Op) -> np.dtype[Any]:
        kind = op.node.op_type
        if kind in ("Shape", "Size") or kind in _LOGICAL:
            return np.dtype(bool) if kind in _LOGICAL else _INT64
        if kind == "ConstantOfShape":
            return (
                np.dtype(np.float32) if op.get("value") is None else op.get("value").dtype.numpy()
            )
        if kind == "Cast":
            return ir.DataType(op.get("to")).numpy()
        return self.dtype_of(op.node.inputs[kind in ("Where", "CastLike")])

    def _apply(self, op: Op) -> None:
        self.whole_numbers.see(op, self._result_dtype(op))
        found = self._curves.activation(op) or spelled_out_norm(op)
        self._keep(op, found or RULES[op.node.op_type](with_finite_result(op)))

    def _keep(self, op: Op, result: Value) -> None:
        node, kind, dtype = op.node, op.node.op_type, self._result_dtype(op)
        floor = min(map(self.floor_of, node.inputs)) if kind in _KEEPING_MASKS else 0
        if kind == "ConstantOfShape" and op.get("value") is not None:
            floor = min(float(op.get("value").numpy().min()), 0)
        for value, x in zip(
            node.outputs, result if isinstance(result, list) else [result], strict=False
        ):
            is_own = isinstance(x, Tensor) or np.asarray(x).dtype in (bool, object)
            self.values[value] = x if is_own else np.asarray(x, dtype)
            self._dtypes[value], self._floors[value] = dtype, floor

    def _indexed(self, node: ir.Node, opset: int) -> Value | None:
        first, *others = (x and self.values[x] for x in node.inputs)
        if _keeps_indices(node) and isinstance(first, Indices):
            op = Op(node, opset, [first.view, *others], self.value_of, self.dtype_of, self.floor_of)
            return Indices(RULES[node.op_type](op))
        if not _is_lookup(node):
            return None
        if not isinstance(first, np.ndarray) or not isinstance(indices := others[0], Indices):
            return None
        shape = indices.view.shape
        if node.op_type == "GatherND" and shape[-1] != 1:
            return None
        rows = looked_up(first.reshape(len(first), -1), indices.view)
        return rows.reshape(
            [*(shape[:-1] if node.op_type == "GatherND" else shape), *first.shape[1:]]
        )

    def _for_one_sample(self, node: ir.Node, inputs: list[Value]) -> list[Value]:
        """A fixed batch is also written into shapes and constants."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if self.batch == 1 or not tensors:
            return inputs
        if node.op_type == "Reshape" and isinstance(sizes := inputs[1], np.ndarray):
            is_stale = -1 in sizes or math.prod(sizes.tolist()) == self.batch * inputs[0].size
            if is_stale and sizes[0] > 0 and sizes[0] % self.batch == 0:
                return [inputs[0], np.array([sizes[0] // self.batch, *sizes[1:]])]
        if node.op_type not in ELEMENTWISE | {"Concat"}:
            return inputs

        def is_repeated(x: Value) -> bool:
            is_like = isinstance(x, np.ndarray) and x.ndim == tensors[0].ndim > 0
            return is_like and len(x) == self.batch and len(narrowed(x)) == tensors[0].shape[0] == 1

        return [x[:1] if is_repeated(x) else x for x in inputs]

    def _control(self, node: ir.Node, opset: int) -> None:
        def constant(value: ir.Value | None, default: float) -> Any:
            if isinstance(found := self.value_of(value), Tensor):
                assert value is not None
                raise NotConstantError("has a condition that depends on the data", value)
            return default if found is None else found.item()

        if node.op_type == "If":
            branch = "then_branch" if constant(node.inputs[0], True) else "else_branch"
            return self._call(node.attributes[branch].as_graph(), opset, [], node.outputs)
        body, (turns, condition, *state) = node.attributes["body"].as_graph(), node.inputs
        if len(body.outputs) > len(state) + 1 or (count := constant(turns, math.inf)) > _MOST_TURNS:
            raise UnsupportedError(f"gathers results or may take over {_MOST_TURNS} turns")
        for turn in range(count):
            if not constant(condition, True):
                break
            self.values[counter := ir.Value()], self.values[go := ir.Value()] = (
                np.array(turn),
                np.array(True),
            )
            before, condition, state = state, ir.Value(), [ir.Value() for _ in body.outputs[1:]]
            self._curves = Curves()  # What it knows of the body's values is from the last turn.
            self._call(body, opset, [counter, go, *before], [condition, *state])
        return self._bind(state, node.outputs)

    def _call(
        self,
        graph: ir.Graph,
        opset: int,
        inputs: Sequence[ir.Value | None],
        outputs: Sequence[ir.Value | None],
    ) -> None:
        self.values.update(dict.fromkeys(graph.inputs))
        self._bind(inputs, graph.inputs)
        self._take_constants(graph)
        owner = self.net.assumptions.owner
        for node in graph:
            self.net.assumptions.owner = node if node.name else owner
            try:
                self._visit(node, opset)
            except UnsupportedError as error:
                error.args = (
                    f"holds the {node.op_type} {node.name or ''!r}, which {error}".replace(
                        " ''", ""
                    ),
                )
                raise
        self._bind(list(graph.outputs), outputs)

    def _bind(self, sources: Sequence[ir.Value | None], targets: Sequence[ir.Value | None]) -> None:
        for source, target in zip(sources, targets, strict=False):
            if source is not None and target is not None and source in self.values:
                self.values[target], self._floors[target] = (
                    self.values[source],
                    self.floor_of(source),
                )
                if self.values[source] is not None:
                    self._dtypes[target] = self.dtype_of(source)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the values that the graphs inside it take from outside."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            graph = attribute.as_graph()
            used = [*(value for inner in graph for value in reads(inner)), *graph.outputs]
            yield from (value for value in used if value.graph is not graph)


def _folded(op: Op) -> list[Any]:
    if (tensor := ir.convenience.get_const_tensor(op.node.outputs[0])) is not None:
        return [tensor.numpy()]
    return op.evaluate(op.inputs)


def _lack(kind: str) -> str:
    if kind in _SIZED_BY_DATA:
        return "gives a result whose size depends on the data, which ncnn cannot"
    if kind in _RANKING:
        return "ranks values, which ncnn cannot"
    return "draws random numbers" if kind in RANDOM else "has no counterpart in ncnn"
