"""Rules for reductions, softmax and the norms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...._ncnn.schema import FLOAT_MAX
from .indexing import crop, flipped, mixed, pad, resized
from .op import Op, rule
from .sizes import is_dynamic, quotient
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    along,
    binary,
    by_rows,
    expand,
    is_positive,
    reduce,
)

# What a mask's infinity is raised to before a softmax, so that fp16 holds it.
MASKED = -6e4


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Value:
    greatest = reduce("max", x, axes)
    return reduce("sum", (x - greatest).unary("exp"), axes).unary("log") + greatest


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Value]] = {
    "ReduceSum": lambda x, axes: reduce("sum", x, axes),
    "ReduceMean": lambda x, axes: reduce("mean", x, axes),
    "ReduceMax": lambda x, axes: reduce("max", x, axes),
    "ReduceMin": lambda x, axes: reduce("min", x, axes),
    "ReduceProd": lambda x, axes: reduce("prod", x, axes),
    "ReduceSumSquare": lambda x, axes: reduce("sum of squares", x, axes),
    "ReduceL1": lambda x, axes: reduce("sum", x.unary("abs"), axes),
    "ReduceL2": lambda x, axes: reduce("sum of squares", x, axes).unary("sqrt"),
    "ReduceLogSum": lambda x, axes: reduce("sum", x, axes).unary("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_REDUCTIONS)
def _reduction(op: Op) -> Value:
    x, everything = op.x, [] if op.get("noop_with_empty_axes") else range(op.x.ndim)
    axes = [axis % x.ndim for axis in op.integers("axes", 1) or everything]
    result = _REDUCTIONS[op.node.op_type](x, axes)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if op.get("keepdims", 1) else result.reshape(kept)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Op) -> Value:
    return reduce("max" if "Max" in op.node.op_type else "mean", op.x, range(2, op.x.ndim))


def _softmax_input(op: Op, node: ir.Node) -> tuple[Tensor, int]:
    """The input and its axis. Before opset 13, that stood for all the axes from there on."""
    x = op.value_of(node.inputs[0])
    axis = node.attributes.get_int("axis", -1 if op.opset >= 13 else 1) % x.ndim
    x = x.reshape([*x.shape[:axis], -1]) if op.opset < 13 else x
    return x.clip(MASKED, FLOAT_MAX) if op.floor_of(node.inputs[0]) < MASKED else x, axis


@rule("Softmax")
def _softmax(op: Op) -> Value:
    whole, axis = _softmax_input(op, op.node)
    x, layout = along(whole, [axis])
    result = layout.tensor(x.net.softmax(layout.blob(x), layout.axis_of(axis)), x.shape)
    return result.expand(whole.shape).reshape(op.x.shape)


@rule("LogSoftmax")
def _log_softmax(op: Op) -> Value:
    x, axis = _softmax_input(op, op.node)
    x = x - reduce("max", x, [axis])
    return (x - reduce("sum", x.unary("exp"), [axis]).unary("log")).reshape(op.x.shape)


@rule("IsNaN")
def _is_nan(op: Op) -> Value:
    """A softmax gives NaN in the rows that are wholly masked with infinity. Ours gives none."""
    softmax = (value := op.node.inputs[0]) and value.producer()
    if not softmax or softmax.op_type != "Softmax":
        raise UnsupportedError("looks for NaN, which ncnn cannot tell from a number")
    if op.floor_of(softmax.inputs[0]) > -np.inf:
        return expand(op.x.net, np.False_, op.x.shape)
    x, axis = _softmax_input(op, softmax)
    return (1 - is_positive(reduce("max", x, [axis]) - MASKED)).expand(x.shape).reshape(op.x.shape)


@rule("CumSum")
def _cumulative_sum(op: Op) -> Value:
    axis = op.integers("axis", 1)[0] % op.x.ndim
    x, layout = along(flipped(op.x, axis) if op.get("reverse") else op.x, [axis])
    sums = layout.tensor(x.net.cumulative_sum(layout.blob(x), layout.axis_of(axis)), x.shape)
    if op.get("exclusive"):
        none = [0] * x.ndim
        sums = pad(sums, resized(none, axis, 1), none, "constant")
        sums = crop(sums, axis, 0, x.shape[axis])
    return (flipped(sums, axis) if op.get("reverse") else sums).expand(op.x.shape)


def normalized(x: Tensor, axes: Sequence[int], epsilon: float, centred: bool = True) -> Tensor:
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    sizes = [x.shape[axis] for axis in axes]
    length, plane = math.prod(sizes), x.blob.shape[1:]
    is_of_planes = len(plane) == 2 and 1 not in plane and not is_dynamic(x.blob.shape[0])
    is_of_planes = is_of_planes and quotient(length, math.prod(plane)) is not None
    if centred and is_of_planes and x.transpose(order).memory_order() == list(range(x.ndim)):
        return replace(x, blob=x.net.normalize_groups(x.blob, x.size // length, epsilon))
    rows = by_rows(
        x.transpose(order), len(axes), lambda b: x.net.normalize_rows(b, epsilon, centred), sizes
    )
    return rows.transpose(np.argsort(order).tolist())


@rule("LayerNormalization", "RMSNormalization")
def _layer_norm(op: Op) -> Value:
    x, axes, epsilon = op.x, range(op.axis(-1), op.x.ndim), op.get("epsilon", 1e-5)
    centred = op.node.op_type == "LayerNormalization"
    result = normalized(x, axes, epsilon, centred) * op.inputs[1] + op.input(2, 0)
    if not op.is_used(1) and not op.is_used(2):
        return result
    mean = reduce("mean", x, axes)
    variance = reduce("mean", (x - mean).unary("square"), axes)
    return [result, mean, 1 / (variance + epsilon).unary("sqrt")]


def _by_channel(x: Value, rank: int) -> Value:
    return x.reshape([-1, *[1] * (rank - 2)])


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(op: Op) -> Value:
    x, groups = op.x, op.get("num_groups", op.x.shape[1])
    rows = normalized(x.reshape([x.shape[0], groups, -1]), [2], op.get("epsilon", 1e-5))
    # Opset 18 has a scale for each group.
    result = rows.reshape(x.shape) if op.inputs[1].size == x.shape[1] else rows
    scale, bias = (_by_channel(given, result.ndim) for given in op.inputs[1:])
    return (result * scale + bias).reshape(x.shape)


@rule("BatchNormalization")
def _batch_norm(op: Op) -> Value:
    op.require("training_mode", 0)
    scale, bias, mean, variance = (_by_channel(op.constant(i), op.x.ndim) for i in range(1, 5))
    factor = scale / np.sqrt(variance.astype(np.float64) + op.get("epsilon", 1e-5))
    return op.x * factor + (bias - mean * factor)


@rule("LpNormalization")
def _lp_norm(op: Op) -> Value:
    length = _REDUCTIONS[f"ReduceL{op.require('p', 2, 1)}"](op.x, [op.axis(-1)])
    return op.x / binary("max", length, 1e-30)


@rule("LRN")
def _local_response_norm(op: Op) -> Value:
    size, channels = op.get("size"), np.arange(op.x.shape[1])
    offsets = channels - channels[:, None]
    sums = mixed(op.x.unary("square"), 1, (-((size - 1) // 2) <= offsets) & (offsets <= size // 2))
    base = sums * (op.get("alpha", 1e-4) / size) + op.get("bias", 1.0)
    return op.x * binary("pow", base, -op.get("beta", 0.75))


def spelled_out_norm(op: Op) -> Value | None:
    """``x / sqrt(mean(x**2) + eps)``, as before opset 17. Its squares would overflow in fp16."""

    def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
        node = value.producer() if value else None
        return node if node and node.op_type in kinds else None

    def scalar(value: ir.Value | None) -> float | None:
        x = op.value_of(value)
        return None if isinstance(x, Tensor) or x.size != 1 else float(x.item())

    def mean_axes(mean: ir.Node) -> list[int]:
        axes = (
            op.value_of(mean.inputs[1])
            if len(mean.inputs) > 1
            else mean.attributes.get_ints("axes")
        )
        is_plain = mean.attributes.get_int("keepdims", 1) and isinstance(
            axes, np.ndarray | tuple | list
        )
        return sorted(int(axis) % op.inputs[0].ndim for axis in axes) if is_plain else []

    if op.node.op_type not in ("Div", "Mul") or not isinstance(op.inputs[0], Tensor):
        return None
    x, divisor = op.node.inputs
    if op.node.op_type == "Mul":
        inverse = made_by(divisor, "Reciprocal", "Div")
        is_inverse = inverse and (len(inverse.inputs) == 1 or scalar(inverse.inputs[0]) == 1)
        divisor = inverse.inputs[-1] if inverse and is_inverse else None
    add = (root := made_by(divisor, "Sqrt")) and made_by(root.inputs[0], "Add")
    mean = add and made_by(add.inputs[0], "ReduceMean")
    square = mean and made_by(mean.inputs[0], "Pow", "Mul")
    if not (add and mean and square) or (epsilon := scalar(add.inputs[1])) is None:
        return None
    is_square = square.inputs[1] is x if square.op_type == "Mul" else scalar(square.inputs[1]) == 2
    is_same = op.value_of(square.inputs[0]) is op.value_of(x)  # A Cast may stand between.
    if not is_same or not is_square or not (axes := mean_axes(mean)):
        return None
    centre = (difference := made_by(x, "Sub")) and made_by(difference.inputs[1], "ReduceMean")
    if (
        difference
        and centre
        and centre.inputs[0] is difference.inputs[0]
        and mean_axes(centre) == axes
    ):
        return normalized(op.value_of(difference.inputs[0]), axes, epsilon)
    return normalized(op.inputs[0], axes, epsilon, centred=False)
