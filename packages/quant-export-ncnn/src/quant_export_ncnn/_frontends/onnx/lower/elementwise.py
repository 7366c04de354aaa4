"""Rules for the ops that treat each value by itself. Logic becomes arithmetic on 0 and 1."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...._ncnn.schema import FLOAT_MAX
from .op import RULES, VIEWING, Op, rule
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    aligned,
    along,
    as_tensor,
    binary,
    expand,
    is_positive,
    lead_of,
    where,
)

_UNARY = ["Abs", "Neg", "Floor", "Ceil", "Sqrt", "Exp", "Sin", "Cos", "Tan", "Asin", "Acos"]
_ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Max": "max", "Min": "min"}
_TINY = 1e-37  # Near the least float32 that ncnn does not take for zero.
_MOST_WHOLE_POWER = 2**10
# ONNX's attributes with their defaults, in the order of ncnn's params.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Relu": ("ReLU", {}),
    "LeakyRelu": ("ReLU", {"alpha": 0.01}),
    "Sigmoid": ("Sigmoid", {}),
    "Tanh": ("TanH", {}),
    "Erf": ("Erf", {}),
    "Mish": ("Mish", {}),
    "Elu": ("ELU", {"alpha": 1.0}),
    "Selu": ("SELU", {"alpha": 1.6732632, "gamma": 1.050701}),
    "HardSigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("HardSwish", {"alpha": 1 / 6, "beta": 0.5}),
}


def _log_1p(x: Value) -> Value:
    return (x + 1).unary("log")


def _differ(a: Value, b: Value) -> Tensor:
    return is_positive((a - b).unary("abs"))


def _logarithm(x: Tensor) -> Value:
    """ncnn's own gives NaN for 0 on most CPUs."""
    logarithm = x.clip(_TINY, FLOAT_MAX).unary("log")
    return binary("min", logarithm, (is_positive(x) * 2 - 1) * FLOAT_MAX)


def _as_divisor(x: Tensor) -> Value:
    """ncnn may refine a reciprocal, and so give NaN for a division by 0 or by infinity."""
    return x.clip(-FLOAT_MAX, FLOAT_MAX) + (1 - _differ(x, 0)) * 1e-30


def _sign(x: Tensor) -> Value:
    return is_positive(x) - is_positive(x.unary("neg"))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "Identity": lambda x: x,
    "Sign": _sign,
    "Softsign": lambda x: x / (x.unary("abs") + 1),
    # ncnn's own overflows above 88.
    "Softplus": lambda x: x.clip(0, FLOAT_MAX) + _log_1p(x.unary("abs").unary("neg").unary("exp")),
    "Sinh": lambda x: (x.unary("exp") - x.unary("neg").unary("exp")) * 0.5,
    "Cosh": lambda x: (x.unary("exp") + x.unary("neg").unary("exp")) * 0.5,
    "Asinh": lambda x: _sign(x) * (x.unary("abs") + (x * x + 1).unary("sqrt")).unary("log"),
    "Acosh": lambda x: (x + (x * x - 1).unary("sqrt")).unary("log"),
    "Atanh": lambda x: _logarithm(1 + x) * 0.5 - _logarithm(1 - x) * 0.5,
    "Reciprocal": lambda x: 1 / x,  # ncnn's own is approximate.
    "Not": lambda x: 1 - x,
    "And": lambda a, b: a * b,
    "Or": lambda a, b: binary("max", a, b),
    "Xor": lambda a, b: (a - b).unary("abs"),
    "Equal": lambda a, b: 1 - _differ(a, b),
    "Greater": lambda a, b: is_positive(a - b),
    "Less": lambda a, b: is_positive(b - a),
    "GreaterOrEqual": lambda a, b: 1 - is_positive(b - a),
    "LessOrEqual": lambda a, b: 1 - is_positive(a - b),
    "Where": where,
}


@rule(*_UNARY, "Atan", "Round")
def _unary(op: Op) -> Value:
    return op.x.unary(op.node.op_type.lower())


@rule(*_FORMULAS)
def _formula(op: Op) -> Value:
    return _FORMULAS[op.node.op_type](*op.inputs)


@rule(*_ACTIVATIONS)
def _activation(op: Op) -> Value:
    kind, defaults = _ACTIVATIONS[op.node.op_type]
    return op.x.activation(kind, *(op.get(*pair) for pair in defaults.items()))


@rule("PRelu")
def _prelu(op: Op) -> Value:
    x, slope = op.inputs
    if isinstance(x, Tensor) and not isinstance(slope, Tensor):
        slope = aligned(slope, x.shape)
        axes = [axis for axis, size in enumerate(slope.shape) if size > 1]
        if not axes:
            return x.activation("ReLU", slope.item())
        lying, layout = along(x, axes)
        if layout.groups[0] == axes and len(layout.groups) < 4:  # Old releases skip four axes.
            return layout.tensor(x.net.prelu(layout.blob(lying), slope), lying.shape).expand(
                x.shape
            )
    return binary("max", x, 0) + binary("min", x, 0) * slope


@rule("Gelu")
def _gelu(op: Op) -> Value:
    return op.x.activation("GELU", int(op.get("approximate") == "tanh"))


@rule("Dropout")
def _dropout(op: Op) -> Value:
    if op.constant(2, False) and op.constant(1, 0.5):
        raise UnsupportedError("drops values at random, since it was exported in training mode")
    return [op.x, expand(op.x.net, np.True_, op.x.shape)]


@rule(*_ARITHMETIC)
def _arithmetic(op: Op) -> Value:
    return functools.reduce(functools.partial(binary, _ARITHMETIC[op.node.op_type]), op.inputs)


@rule("Mean")
def _mean(op: Op) -> Value:
    return functools.reduce(functools.partial(binary, "add"), op.inputs) / len(op.inputs)


def _floor_quotient(a: Value, b: Value) -> Value:
    """Of whole numbers, with `b` above 0. ncnn may multiply by a reciprocal, and be off by one."""
    near = binary("div", a, b).unary("floor")
    rest = a - near * b
    return near + (rest - b + 1).clip(0, 1) - (0 - rest).clip(0, 1)


def _quotient(op: Op, rounding: str) -> Value:
    a, b = op.inputs
    if op.dtype_of(op.node.inputs[0]).kind == "f":
        return (a / b).unary(rounding)
    a_sign, b_sign = (_sign(x) if isinstance(x, Tensor) else np.sign(x) for x in (a, b))
    if rounding == "floor":
        return _floor_quotient(a * b_sign, b * b_sign)
    return _floor_quotient(a * a_sign, b * b_sign) * a_sign * b_sign


@rule("Div")
def _div(op: Op) -> Value:
    is_whole = op.dtype_of(op.node.inputs[0]).kind != "f"
    return _quotient(op, "trunc") if is_whole else binary("div", *op.inputs)


@rule("Mod")
def _mod(op: Op) -> Value:
    return op.inputs[0] - _quotient(op, "trunc" if op.get("fmod") else "floor") * op.inputs[1]


@rule("Log")
def _log(op: Op) -> Value:
    return op.x.unary("log") if _is_above_zero(op, op.node.inputs[0]) else _logarithm(op.x)


def _is_above_zero(op: Op, value: ir.Value | None) -> bool:
    """Whether the model itself keeps the value from 0, as with an epsilon."""
    if (maker := value.producer() if value else None) is None:
        return False
    if maker.op_type in {"Sqrt", "Pow", "Cast", *VIEWING}:
        return _is_above_zero(op, maker.inputs[0])
    given = map(op.value_of, maker.inputs[:2]) if maker.op_type in ("Add", "Clip", "Max") else ()
    return any(isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.min() > 0 for x in given)


def raised(x: Tensor, power: Value) -> Value:
    """A power of values that are not negative. ncnn goes through the logarithm, which 0 lacks."""
    result = binary("pow", x.clip(_TINY, FLOAT_MAX), power)
    if not isinstance(power, Tensor) and np.min(power) >= 0.25:
        return result
    is_rising = is_positive(power) if isinstance(power, Tensor) else np.greater(power, 0)
    return result * (1 - (1 - is_positive(x)) * is_rising)


@rule("Pow")
def _pow(op: Op) -> Value:
    x, power = op.inputs
    if not isinstance(x, Tensor) and x.min() > 0:
        return binary("pow", x, power)
    if isinstance(power, Tensor) or power.size != 1 or power.ndim > x.ndim:
        return _signed_power(as_tensor(lead_of(op.inputs).net, x), power)
    if (number := float(power.item())) == 0.5:
        return x.unary("sqrt")
    if not number.is_integer():
        return raised(x, number)
    if not 0 < abs(number) <= _MOST_WHOLE_POWER:
        return _signed_power(x, power)
    result = x
    for bit in f"{int(abs(number)):b}"[1:]:
        result = result.unary("square") * x if bit == "1" else result.unary("square")
    return result if number > 0 else 1 / _as_divisor(result)


def _signed_power(x: Tensor, power: Value) -> Value:
    halves = (power * 0.5).unary("floor") if isinstance(power, Tensor) else np.floor(power * 0.5)
    return raised(x.unary("abs"), power) * (1 - is_positive(0 - x) * (power - halves * 2) * 2)


@rule("Clip")
def _clip(op: Op) -> Value:
    low, high = op.input(1, op.get("min", -FLOAT_MAX)), op.input(2, op.get("max", FLOAT_MAX))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return binary("min", binary("max", op.inputs[0], low), high)
    low, high = (float(np.asarray(x).item()) for x in (low, high))
    return op.x.clip(min(low, high), high)


@rule("Cast", "CastLike")
def _cast(op: Op) -> Value:
    given = op.dtype_of(op.node.inputs[0])
    is_like = op.node.op_type == "CastLike"
    wanted = op.dtype_of(op.node.inputs[1]) if is_like else ir.DataType(op.get("to")).numpy()
    if not isinstance(x := op.inputs[0], Tensor):
        return x.astype(wanted)
    if wanted.kind not in "fiub" or (wanted.kind == "f" and wanted.itemsize < 2):
        raise UnsupportedError(f"converts to {wanted.name}, and ncnn computes in float32")
    if wanted.kind == "b" and given.kind != "b":
        return _differ(x, 0)
    return x.unary("trunc") if wanted.kind in "iu" and given.kind == "f" else x


# The values outside of which an op gives NaN or infinity.
_DOMAINS = {
    **dict.fromkeys(("Asin", "Acos"), (-1.0, 1.0)),
    "Sqrt": (0.0, FLOAT_MAX),
    "Log": (_TINY, FLOAT_MAX),
    "Acosh": (1.0, FLOAT_MAX),
    "Atanh": (-1 + 1e-7, 1 - 1e-7),
    **dict.fromkeys(("Exp", "Sinh", "Cosh"), (-88.0, 88.0)),
}
_MOST_STEPS = 8  # From an op to one that may drop or bound its result.
_BOUNDING = {"Atan", "Tanh", "Sigmoid", "Clip", "Min", "Max", "Exp", "Greater", "Less"}


def with_finite_result(op: Op) -> Op:
    """The op on inputs within its domain, if the model may go on from NaN or infinity to a number.

    ncnn chooses by arithmetic, which a NaN in the branch that is not taken would poison.
    """
    kind, inputs, result = op.node.op_type, list(op.inputs), op.node.outputs[0]
    if not isinstance(x := inputs[-1], Tensor) or op.dtype_of(op.node.inputs[-1]).kind != "f":
        return op
    if kind in _DOMAINS and reaches(result, {"Where"}):
        inputs[-1] = x.clip(*_DOMAINS[kind])
    may_be_zero = kind in ("Div", "Reciprocal") and not _is_above_zero(op, op.node.inputs[-1])
    if may_be_zero and reaches(result, {"Where", *_BOUNDING}):
        inputs[-1] = _as_divisor(x)
    return replace(op, inputs=inputs)


def reaches(value: ir.Value, kinds: set[str], steps: int = _MOST_STEPS) -> bool:
    """Whether an op of these kinds soon takes the value, with only such ops between as keep it."""
    return steps > 0 and any(
        node.op_type in kinds or reaches(node.outputs[0], kinds, steps - 1)
        for node, _ in value.uses()
        if node.op_type in ELEMENTWISE | VIEWING | {"Concat"}
    )


ELEMENTWISE = frozenset(kind for kind, found in RULES.items() if found.__module__ == __name__)
