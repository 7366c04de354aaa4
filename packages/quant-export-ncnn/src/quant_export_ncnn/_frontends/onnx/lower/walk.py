"""Go through an ONNX graph for one size of its inputs: compute what is constant, build the rest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._errors import one_line
from ...._ncnn.ports import format_shapes
from . import movement, products, recurrent, sampling, windows  # noqa: F401 (They add their rules.)
from .builder import Builder
from .curves import Curves
from .elementwise import ELEMENTWISE
from .functions import definition, has_definition
from .indexing import looked_up
from .op import RULES, NotConstantError, Op
from .reductions import spelled_out_norm
from .tensor import Tensor, UnsupportedError, Value, narrowed

VIEWING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
_KEEPING_MASKS = ELEMENTWISE | VIEWING | {"Slice", "Concat", "Pad", "Tile", "Gather", "Trilu"}
_LOGICAL = {"Equal", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "IsNaN"}
_SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Unique"}
_RANKING = {"TopK", "ArgMax", "ArgMin", "Hardmax"}
POST_PROCESSING = _SIZED_BY_DATA | _RANKING
_RANDOM = {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Multinomial"}
_MOST_TURNS = 256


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
    """A view of an input that ncnn is given as int32, which only `Embed` can read.

    Attributes:
        limit: They are below this.
    """

    view: Tensor
    limit: int

    def as_floats(self) -> Tensor:
        return looked_up(np.arange(self.limit)[:, None], self.view).reshape(self.view.shape)


def looked_up_rows(value: ir.Value) -> int:
    """The length of the longest constant table that this value picks rows of, if any."""

    def lengths(value: ir.Value) -> Iterator[int]:
        for node, index in value.uses():
            if _keeps_indices(node) and not index:
                yield from lengths(node.outputs[0])
            elif node.op_type == "Gather" and index and not node.attributes.get_int("axis"):
                source = node.inputs[0]
                table = None if source is None else ir.convenience.get_const_tensor(source)
                yield from () if table is None else table.numpy().shape[:1]

    return max(lengths(value), default=0)


def _keeps_indices(node: ir.Node) -> bool:
    is_cast = node.op_type == "Cast" and node.attributes.get_int("to") in (6, 7)  # To int32 or 64.
    return node.op_type in VIEWING or is_cast


class Walk:
    """One pass over an ONNX graph with real sizes, which applies each node's rule.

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

    def value_of(self, value: ir.Value | None) -> Value:
        found = None if value is None else self.values[value]
        return found.as_floats() if isinstance(found, Indices) else found

    def dtype_of(self, value: ir.Value | None) -> np.dtype[Any]:
        assert value is not None
        found = self.values[value]
        return found.dtype if isinstance(found, np.ndarray) else self._dtypes[value]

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
                self.net.owner = node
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
            if not any(isinstance(x, Tensor) for x in inputs) and kind not in _RANDOM:
                self.values.update(zip(node.outputs, _folded(op), strict=False))
            elif kind in ("Shape", "Size"):
                [self.values[node.outputs[0]]] = op.evaluate([np.broadcast_to(0, op.x.shape)])
            elif kind in RULES:
                self._apply(op)
            elif has_definition(kind, opset) and kind not in POST_PROCESSING:
                self._call(*definition(op), node.inputs, node.outputs)
            else:
                raise UnsupportedError(_lack(kind))
        except (ValueError, IndexError, TypeError, RuntimeError, NotImplementedError) as error:
            shapes = format_shapes(x.shape for x in given if isinstance(x, Tensor | np.ndarray))
            raise UnsupportedError(f"fails on inputs of {shapes}: {one_line(error)}") from error
        return None

    def _apply(self, op: Op) -> None:
        node, kind = op.node, op.node.op_type
        result = self._curves.activation(op) or spelled_out_norm(op) or RULES[kind](op)
        dtype = self.dtype_of(node.inputs[kind in ("Where", "CastLike")])
        dtype = ir.DataType(op.get("to")).numpy() if kind == "Cast" else dtype
        dtype = np.dtype(bool) if kind in _LOGICAL else dtype
        floor = min(map(self.floor_of, node.inputs)) if kind in _KEEPING_MASKS else 0
        for value, x in zip(
            node.outputs, result if isinstance(result, list) else [result], strict=False
        ):
            is_own = isinstance(x, Tensor) or np.asarray(x).dtype == bool
            self.values[value] = x if is_own else np.asarray(x, dtype)
            self._dtypes[value], self._floors[value] = dtype, floor

    def _indexed(self, node: ir.Node, opset: int) -> Value | None:
        first, *others = (x and self.values[x] for x in node.inputs)
        if _keeps_indices(node) and isinstance(first, Indices):
            op = Op(node, opset, [first.view, *others], self.value_of, self.dtype_of, self.floor_of)
            return Indices(RULES[node.op_type](op), first.limit)
        if node.op_type != "Gather" or node.attributes.get_int("axis"):
            return None
        if not isinstance(first, np.ndarray) or not isinstance(indices := others[0], Indices):
            return None
        rows = looked_up(first.reshape(len(first), -1), indices.view)
        return rows.reshape([*indices.view.shape, *first.shape[1:]])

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
        owner = self.net.owner
        for node in graph:
            self.net.owner = node if node.name else owner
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
    return "draws random numbers" if kind in _RANDOM else "has no counterpart in ncnn"
