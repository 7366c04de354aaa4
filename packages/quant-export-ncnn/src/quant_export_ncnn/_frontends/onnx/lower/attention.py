"""Attention's two products, its masks and its softmax as one `SDPA`, with or without a cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...._ncnn.schema import FLOAT_MAX
from .expressions import Blob
from .op import Op
from .reductions import MASKED
from .sizes import Dim, is_dynamic, is_equal
from .tensor import (
    Tensor,
    Value,
    aligned,
    as_blob,
    binary,
    expand,
    is_positive,
    moved,
    reduce,
    where,
)

_HANDING_ON = {"Identity", "Cast", "CastLike", "Dropout", "Reshape"}
_LEAST_MASK = -1e4  # A score that is replaced by this or less counts for nothing.
_MOST_STEPS = 12


@dataclass(frozen=True)
class _Scores:
    """``queries @ keys * scale + bias``, where the keys have their features first.

    Attributes:
        bias: As ``[heads, rows, columns]``, with size 1 where it does not vary.
    """

    queries: Tensor
    keys: Tensor
    scale: float
    bias: Value = None

    @property
    def heads(self) -> Dim:
        return math.prod(self.queries.shape[:-2])

    def plus(self, term: Value, shape: Sequence[Dim]) -> "_Scores | None":
        term = aligned(term, shape)
        if (heads := math.prod(term.shape[:-2])) not in (1, self.heads):
            return None
        term = term.reshape([heads, *term.shape[-2:]])
        return replace(self, bias=term if self.bias is None else binary("add", self.bias, term))

    def times(self, factor: float) -> "_Scores":
        bias = None if self.bias is None else binary("mul", self.bias, factor)
        return replace(self, scale=self.scale * factor, bias=bias)


def attention(op: Op) -> Tensor | None:
    """The result of a `MatMul` that ends an attention."""
    weights, values = op.inputs
    if not (isinstance(weights, Tensor) and isinstance(values, Tensor) and values.net.forms.sdpa):
        return None
    softmax, zeroes_masked_rows = _softmax_before(op)
    if not softmax or not (scores := _scores(op, softmax.inputs[0], _MOST_STEPS)):
        return None
    net, heads, (rows, columns) = values.net, scores.heads, weights.shape[-2:]
    if is_dynamic(heads) or math.prod(weights.shape[:-2]) != heads or values.ndim != weights.ndim:
        return None
    queries = scores.queries.reshape([heads, rows, -1])
    keys, values = _grouped(
        _by_head(moved(scores.keys, -1, -2), scores.queries.shape), _by_head(values, weights.shape)
    )
    masks, is_open = [], np.ones(1)
    if (bias := scores.bias) is not None:
        if op.floor_of(softmax.inputs[0]) < MASKED:
            bias = bias.clip(MASKED, FLOAT_MAX)
            is_open = _open_rows(bias)
        shape = bias.shape[0], rows, columns
        masks = [as_blob(net, expand(net, bias, shape), shape)]
    # In a row that is wholly masked, ONNX gives all keys one weight, unless the model zeroes it.
    zeroes = zeroes_masked_rows and op.floor_of(softmax.inputs[0]) == -np.inf
    queries = queries if zeroes else queries * is_open
    wholes = [x.blob for x in (keys, values)] if _are_caches(keys, values) else []
    pair = [_last_part(x) if wholes else x.as_blob(x.shape) for x in (keys, values)]
    blob = net.attend([queries.as_blob(queries.shape), *pair, *masks], scores.scale, wholes)
    result = Tensor.of(net, blob, blob.shape) * (is_open if zeroes else 1)
    shaped: Tensor = result.reshape([*weights.shape[:-1], values.shape[-1]])
    return shaped


def _maker(op: Op, value: ir.Value | None) -> ir.Node | None:
    """The node that computes a value, past those that leave each of its matrices as it is."""
    while value and (node := value.producer()):
        if node.op_type not in _HANDING_ON:
            return node
        before, after = op.value_of(node.inputs[0]), op.value_of(value)
        if before.shape[-2:] != after.shape[-2:] or op.dtype_of(value).kind != "f":
            break
        value = node.inputs[0]
    return None


def _number(x: Value) -> float | None:
    is_number = isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind == "f"
    return float(x.item()) if is_number else None


def _softmax_before(op: Op) -> tuple[ir.Node | None, bool]:
    """The softmax over the keys, and whether zeros take the place of its NaN."""
    node, zeroes = _maker(op, op.node.inputs[0]), False
    if node and node.op_type == "Where" and _number(op.value_of(node.inputs[1])) == 0:
        test = node.inputs[0] and node.inputs[0].producer()
        if test and test.op_type == "IsNaN" and test.inputs[0] is node.inputs[2]:
            node, zeroes = _maker(op, node.inputs[2]), True
    if not node or node.op_type != "Softmax":
        return None, False
    rank = op.value_of(node.inputs[0]).ndim
    axis = node.attributes.get_int("axis", -1 if op.opset >= 13 else 1)
    return (node if rank > 1 and axis % rank == rank - 1 else None), zeroes


def _factor(op: Op, node: ir.Node | None) -> tuple[ir.Value | None, float] | None:
    """The other input and the factor, if the node only multiplies by a number above 0."""
    if not node or node.op_type not in ("Mul", "Div"):
        return None
    for side in (1, 0) if node.op_type == "Mul" else (1,):
        if (number := _number(op.value_of(node.inputs[side]))) and 0 < number < math.inf:
            return node.inputs[1 - side], number if node.op_type == "Mul" else 1 / number
    return None


def _scores(op: Op, value: ir.Value | None, steps: int) -> _Scores | None:
    result = op.value_of(value)
    if not steps or not isinstance(result, Tensor) or not (node := _maker(op, value)):
        return None

    def before(value: ir.Value | None) -> _Scores | None:
        is_whole = op.value_of(value).shape == shape
        return _scores(op, value, steps - 1) if is_whole else None

    shape, given = op.value_of(node.outputs[0]).shape, [op.value_of(x) for x in node.inputs]
    if node.op_type == "MatMul":
        return _product(op, node)
    if step := _factor(op, node):
        return (found := before(step[0])) and found.times(step[1])
    for side in (0, 1) if len(given) == 2 else ():
        if node.op_type == "Add" and (found := before(node.inputs[side])):
            return found.plus(given[1 - side], shape)
        if node.op_type == "Max" and (_number(given[1 - side]) or 0) < MASKED:
            return before(node.inputs[side])
    for side in (1, 2) if node.op_type == "Where" else ():
        fill = _number(given[3 - side]) or 0
        if fill <= _LEAST_MASK and (found := before(node.inputs[side])):
            choices = [np.float32(0), np.float32(fill)][:: 1 if side == 1 else -1]
            choose = where if isinstance(given[0], Tensor) else np.where
            return found.plus(choose(given[0], *choices), shape)
    return None


def _product(op: Op, node: ir.Node) -> _Scores | None:
    sides, scale = [], 1.0
    for value in node.inputs:
        rank = op.value_of(value).ndim
        while step := _factor(op, value.producer() if value else None):
            value, scale = step[0], scale * step[1]
        if not isinstance(x := op.value_of(value), Tensor) or x.ndim != rank:
            return None
        sides.append(x)
    queries, keys = sides
    is_plain = op.value_of(node.outputs[0]).shape[:-1] == queries.shape[:-1]
    return _Scores(queries, keys, scale) if is_plain and keys.ndim == queries.ndim > 1 else None


def _by_head(x: Tensor, like: Sequence[Dim]) -> Tensor:
    return x.expand([*like[:-2], 1, 1]).reshape([math.prod(like[:-2]), *x.shape[-2:]])


def _grouped(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Both with one head for each group of queries, where they only repeat within it."""
    if not (last := keys.axes[0][-1:]) or last[0].stride != 0 or last != values.axes[0][-1:]:
        return keys, values
    first, second = (replace(x, axes=(x.axes[0][:-1], *x.axes[1:])) for x in (keys, values))
    return first, second


def _open_rows(bias: Value) -> Value:
    """1 for each row that may attend to some key, and 0 for the others."""
    if isinstance(bias, Tensor):
        return is_positive(reduce("max", bias, [2]) - MASKED)
    return (bias.max(2, keepdims=True) > MASKED).astype(np.float32)


def _are_caches(keys: Tensor, values: Tensor) -> bool:
    """Whether each is the whole of a past and its new part, with the heads outermost."""
    net = keys.net

    def is_cache(x: Tensor) -> bool:
        if x.blob.name not in net.appended or x.blob.name in net.cached:
            return False
        past, new = net.appended[x.blob.name]
        is_in_order = x.blob.shape == (1, *x.shape) and x == Tensor.of(net, x.blob, x.shape)
        return is_in_order and past.shape[2] != x.shape[1] != new.shape[2]

    if not (net.forms.own_caches and is_cache(keys) and is_cache(values)):
        return False
    pasts = (net.appended[x.blob.name][0].shape[2] for x in (keys, values))
    return keys.blob != values.blob and is_equal(*pasts)


def _last_part(cache: Tensor) -> Blob:
    new = cache.net.appended[cache.blob.name][1]
    return cache.net.reshape(new, new.shape[1:])
