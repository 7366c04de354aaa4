"""Rules for the ops that treat each value by itself. Logic becomes arithmetic on 0 and 1."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...._ncnn.schema import FLOAT_MAX
from .op import RULES, Op, rule
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    along,
    binary,
    expand,
    is_positive,
    narrowed,
    where,
)

_UNARY = ["Abs", "Neg", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Asin", "Acos"]
_ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Max": "max", "Min": "min"}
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
    "Atanh": lambda x: ((1 + x) / (1 - x)).unary("log") * 0.5,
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
        slope = narrowed(expand(slope, x.shape))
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
    return [op.x, np.ones(op.x.shape, bool)]


@rule(*_ARITHMETIC)
def _arithmetic(op: Op) -> Value:
    return functools.reduce(functools.partial(binary, _ARITHMETIC[op.node.op_type]), op.inputs)


@rule("Mean")
def _mean(op: Op) -> Value:
    return functools.reduce(functools.partial(binary, "add"), op.inputs) / len(op.inputs)


def _quotient(op: Op, rounding: str) -> Value:
    """The quotient of whole numbers. ncnn may multiply by a reciprocal, and so fall short."""
    a, b = op.inputs
    if op.dtype_of(op.node.inputs[0]).kind == "f":
        return (a / b).unary(rounding)
    sign = _sign(b) if isinstance(b, Tensor) else np.sign(b)
    toward = sign if rounding == "floor" else _sign(a) if isinstance(a, Tensor) else np.sign(a)
    return ((a + toward * 0.25) / b).unary(rounding)


@rule("Div")
def _div(op: Op) -> Value:
    is_whole = op.dtype_of(op.node.inputs[0]).kind != "f"
    return _quotient(op, "trunc") if is_whole else binary("div", *op.inputs)


@rule("Mod")
def _mod(op: Op) -> Value:
    return op.inputs[0] - _quotient(op, "trunc" if op.get("fmod") else "floor") * op.inputs[1]


def raised(x: Tensor, power: float) -> Value:
    """A power of values that are not negative. ncnn's logarithm of 0 is NaN."""
    return binary("pow", x.clip(1e-37, FLOAT_MAX), power)


@rule("Pow")
def _pow(op: Op) -> Value:
    x, power = op.inputs
    if isinstance(power, Tensor) or power.size != 1 or power.ndim > x.ndim:
        return binary("pow", x, power)
    if (number := float(power.item())) == 0.5:
        return x.unary("sqrt")
    if not number.is_integer() or not 0 < abs(number) <= 16:
        return binary("pow", x, number) if number.is_integer() else raised(x, number)
    # ncnn goes through the logarithm, which a negative value lacks.
    result = x.unary("square") if abs(number) > 1 else x
    for _ in range(int(abs(number)) - 2):
        result = result * x
    return result if number > 0 else 1 / result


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


ELEMENTWISE = frozenset(kind for kind, found in RULES.items() if found.__module__ == __name__)
