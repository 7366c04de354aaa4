"""Conditions on a model's inputs, outside of which the ncnn model would be wrong.

Each is a Python expression on the arrays ``in0``, ``in1`` and so on, such as
``in0.shape[2] % 32 == 0``. They are stored in report.json, so they are never given to `eval`.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import SampleError, one_line
from .._ncnn.graph import Array
from .._ncnn.ports import format_shape
from .fitting import Sample

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.In: np.isin,
}
_TERMS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "quotient"},
    **{ast.Mod: "modulo", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.GtE: ">="},
}
_AXIS = re.compile(r"in\d+\.shape\[\d+\]")
_LEAST_TRIED, _MOST_TRIED, _LONGEST_PERIOD, _MOST_REMAINDERS = 2**13, 2**20, 1024, 64


@functools.cache
def _parse(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _value(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    """The value of an expression. `inputs` has arrays by name, or sizes by their text."""
    match node:
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return _OPERATORS[type(op)](_value(a, inputs), _value(b, inputs))
        case ast.Call(ast.Name("min" | "max" as kind), [a, b]):
            pick = np.minimum if kind == "min" else np.maximum
            return pick(_value(a, inputs), _value(b, inputs))
        case ast.Call(ast.Attribute(ast.Name(name), "min" | "max" | "tolist" as method), []):
            return getattr(inputs[name], method)()
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
            return inputs[name].shape[axis] if name in inputs else inputs[f"{name}.shape[{axis}]"]
    return ast.literal_eval(node)


def as_terms(condition: str) -> Any:
    """The condition as nested lists of a kind and its operands, for code in other languages."""

    def terms(node: ast.expr) -> Any:
        match node:
            case ast.Compare(a, [ast.In()], [ast.Tuple(choices)]):
                return ["among", terms(a), *map(terms, choices)]
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return [_TERMS[type(op)], terms(a), terms(b)]
            case ast.Call(ast.Name("min" | "max" as kind), [a, b]):
                return [f"f{kind}", terms(a), terms(b)]
            case ast.Call(ast.Attribute(ast.Name(name), "min" | "max" as kind), []):
                return ["least" if kind == "min" else "most", int(name.removeprefix("in"))]
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
                return ["size", int(name.removeprefix("in")), axis]
        return float(ast.literal_eval(node))

    return terms(_parse(condition))


def first_unmet(conditions: Iterable[str], arrays: Sequence[Array]) -> str | None:
    """The first condition that these inputs fail. A ValueError says that one is no condition."""
    inputs = {f"in{index}": x for index, x in enumerate(arrays)}
    try:
        return next((x for x in conditions if not _value(_parse(x), inputs)), None)
    except (SyntaxError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"a condition cannot be evaluated ({one_line(error, 80)})") from error


def require_met(conditions: Iterable[str], sample: Sample, names: Sequence[str]) -> None:
    """Refuse a sample on which the ncnn model would be wrong. `names` are those of its inputs."""
    if (condition := first_unmet(conditions, sample.arrays)) is None:
        return
    found = []
    for index in dict.fromkeys(map(int, re.findall(r"\bin(\d+)", condition))):
        x = sample.arrays[index]
        if ".shape" in condition:
            what, advice = f"of shape {format_shape(x.shape)}", "Resize or pad it to such a size."
            advice = "Give fewer values." if " <= " in condition else advice
        elif ".tolist" in condition:
            what, advice = f"of value {x.tolist()}", "Quantize once for each value."
        else:
            what, advice = f"with values from {x.min()} to {x.max()}", "Keep them within that."
        found.append(f"in{index} is the input {names[index]!r}, {what}")
    raise SampleError(
        f"The ncnn model is right only where {condition}. In {sample.name}, "
        f"{' and '.join(found)}. {advice}"
    )


def simplify(conditions: Iterable[str], may_be_empty: Collection[str] = ()) -> list[str]:
    """The same conditions, with all those on one axis alone as its bounds and its remainders."""
    by_axis: dict[str, list[str]] = {}
    others: list[str] = []
    for condition in conditions:
        axes = set(_AXIS.findall(condition))
        (by_axis.setdefault(axes.pop(), []) if len(axes) == 1 else others).append(condition)
    found = []
    for axis, some in sorted(by_axis.items()):
        found += (short := _on_one_axis(axis, some))
        if axis in may_be_empty and _hold_at_zero(axis, short) and not _hold_at_zero(axis, some):
            found.append(f"{axis} >= 1")
    return found + others


def _hold_at_zero(axis: str, conditions: Iterable[str]) -> bool:
    with np.errstate(all="ignore"):
        return all(_value(_parse(x), {axis: np.int64(0)}) for x in conditions)


def _on_one_axis(axis: str, conditions: list[str]) -> list[str]:
    # Well beyond their greatest number, such conditions only repeat.
    count = max(_LEAST_TRIED, 64 * max(map(int, re.findall(r"\d+", " ".join(conditions)))))
    if count > _MOST_TRIED:
        return conditions
    sizes, is_met = np.arange(1, count + 1), np.ones(count, bool)
    with np.errstate(all="ignore"):
        for condition in conditions:
            is_met &= _value(_parse(condition), {axis: sizes})
    least, most = sizes[is_met][[0, -1]].tolist()
    if least == most:
        return [f"{axis} == {least}"]
    span = is_met[least - 1 : most]
    periods = range(1, min(len(span), _LONGEST_PERIOD + 1))
    period = next((n for n in periods if (span[n:] == span[:-n]).all()), 0)
    remainders = np.unique(sizes[is_met] % max(period, 1)).tolist()
    if not period or len(remainders) > _MOST_REMAINDERS:
        return conditions
    found = [f"{axis} >= {least}"] if least > min(x or period for x in remainders) else []
    found += [f"{axis} <= {most}"] if most <= count - period else []
    wanted = f"== {remainders[0]}" if len(remainders) == 1 else f"in {tuple(remainders)}"
    return found if period == 1 else [*found, f"{axis} % {period} {wanted}"]
