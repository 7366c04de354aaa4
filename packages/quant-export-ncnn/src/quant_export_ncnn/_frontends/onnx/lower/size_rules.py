"""Rules for the ops that a model applies to its own dynamic sizes.

Such values are arrays of objects, each an int, a `Fraction` or a `Size`. Once they give a whole
tensor its size, as in `Range`, the result is computed as the model runs.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from .builder import Builder
from .op import Op
from .sizes import Dim, is_dynamic, is_equal, is_whole, larger, smaller
from .tensor import Tensor, Value, as_tensor, count_up, reduce

# These only move the values of their first input, or of all, and the others say how.
_MOVING = {"Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Identity", "Flatten"}
_MOVING |= {"Concat", "Split", "Expand", "Tile"}
_MOST_DENOMINATOR = 1024


def has_sizes(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def as_array(values: Any, dtype: np.dtype[Any]) -> Array:
    """An array of objects if any value is dynamic, and else a plain one."""
    array = np.array(values, object)
    return array if is_dynamic(*array.flat) else array.astype(dtype)


def _truncated(x: Dim) -> Dim:
    return x // 1 if is_whole(x) or x >= 0 else -(-x // 1)


def _exact(x: Array) -> Array:
    """Floats as fractions. An ArithmeticError says that float32 would round their products."""
    if x.dtype.kind != "f":
        return x.astype(object)
    fractions = np.array(np.frompyfunc(Fraction, 1, 1)(x.astype(float)), object)
    if any(each.denominator > _MOST_DENOMINATOR for each in fractions.flat):
        raise ArithmeticError
    return fractions


def _ratio(a: Dim, b: Dim) -> Dim:
    if is_dynamic(b):
        raise ArithmeticError
    return a * (1 / Fraction(b))


_FORMULAS: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _ratio,
    "Mod": operator.mod,
    "Abs": lambda x: larger(x, -x),
    "Floor": lambda x: x // 1,
    "Ceil": lambda x: -(-x // 1),
    "Min": lambda *xs: functools.reduce(smaller, xs),
    "Max": lambda *xs: functools.reduce(larger, xs),
    "Where": lambda chosen, a, b: a if chosen else b,
    "Equal": is_equal,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}


def on_sizes(op: Op, dtype: np.dtype[Any]) -> list[Array] | None:
    """The outputs of an op of which no input is a `Tensor`. None if they are no sizes."""
    kind, inputs = op.node.op_type, op.inputs
    if kind in _MOVING:
        return _moved(op, dtype)
    if kind in ("Cast", "CastLike"):
        convert = {"f": lambda x: x, "b": bool}.get(dtype.kind, _truncated)
        return [as_array(np.frompyfunc(convert, 1, 1)(_exact(inputs[0])), dtype)]
    if kind == "ReduceProd" and inputs[0].ndim == 1:
        return [as_array(math.prod(inputs[0]), dtype).reshape([1] * op.get("keepdims", 1))]
    formula = _FORMULAS.get(kind)
    if kind == "Div" and dtype.kind != "f":
        formula = lambda a, b: a // b if is_dynamic(b) else _truncated(_ratio(a, b))  # noqa: E731
    if formula is None or op.get("fmod"):
        return None
    try:
        operands = [_exact(x) for x in inputs]
        if kind in ("Min", "Max") and not all(is_whole(y) for x in operands for y in x.flat):
            return None
        return [as_array(np.frompyfunc(formula, len(inputs), 1)(*operands), dtype)]
    except ArithmeticError:
        return None


def _moved(op: Op, dtype: np.dtype[Any]) -> list[Array] | None:
    """The op itself says where each value goes, given their numbers in place of the values."""
    count = len(op.inputs) if op.node.op_type == "Concat" else 1
    given, others = op.inputs[:count], op.inputs[count:]
    if any(map(has_sizes, others)):
        return None
    starts = np.cumsum([0, *(x.size for x in given)])
    numbers = [
        at + np.arange(x.size).reshape(x.shape) for at, x in zip(starts, given, strict=False)
    ]
    values = np.concatenate([x.ravel().astype(object) for x in given])
    return [as_array(values[places], dtype) for places in op.evaluate([*numbers, *others])]


def sized_by(op: Op, net: Builder) -> Tensor | None:
    """The result of an op that makes a tensor of a dynamic size out of nothing."""
    if op.node.op_type == "ConstantOfShape":
        fill: ir.TensorProtocol | None = op.get("value")
        value = np.zeros(()) if fill is None else fill.numpy().reshape(())
        return as_tensor(net, value).expand(_not_empty(op.inputs[0].tolist()))
    if op.node.op_type != "Range":
        return None
    start, stop, step = (_exact(x).item() for x in op.inputs)
    [count] = _not_empty([-(_ratio(start - stop, Fraction(float(step))) // 1)])
    first = as_numbers(net, np.array(start, object)) if is_dynamic(start) else float(start)
    result: Tensor = count_up(net, count) * float(step) + first
    if is_dynamic(start) and step == 1 and is_whole(start):
        net.ramps[result.blob.name] = start, 1
    return result


def _not_empty(shape: Sequence[Dim]) -> Sequence[Dim]:
    if not all(size >= 1 for size in shape):
        raise ValueError("its result is empty")
    return shape


def as_numbers(net: Builder, sizes: Array) -> Value:
    """Sizes as values to compute with, as in a division by the length."""
    if sizes.size > 1:
        return sizes.astype(np.float32)
    size = sizes.item()
    total: Any = 0
    for atoms, k in size.terms.items():
        term = float(k)
        for atom in atoms:
            # One more, since ncnn has no empty blob.
            [count] = _not_empty([size.of_atom(atom) + 1])
            term = (reduce("sum", as_tensor(net, np.ones(1)).expand([count]), [0]) - 1) * term
        total = total + term
    return total.reshape(sizes.shape)
