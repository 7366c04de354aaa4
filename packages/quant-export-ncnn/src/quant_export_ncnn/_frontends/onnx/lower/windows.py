"""Rules for convolution and pooling, in every mode of padding and rounding."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ...._ncnn.graph import Array
from ...._ncnn.schema import SAME_LOWER, SAME_UPPER
from .builder import Window
from .elementwise import raised
from .indexing import concat, crop, pad, planes, resized, strided
from .op import Op, rule
from .sizes import Dim, is_dynamic, larger, plain, require_equal
from .tensor import Layout, Tensor, UnsupportedError, Value, as_tensor, binary, expand

_MOST_COPIES = 64  # Of a layer, one for each sample of a batch.


def _spans(window: Window) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(window.kernel, window.dilations, strict=True)]


def _window(
    op: Op, kernel: Sequence[int], totals: Callable[[Window], Sequence[Dim]] | None
) -> Window:
    """The window of a convolution or a pooling.

    `totals` gives the padding of each axis, where the op does not spell it out.
    """
    count = len(kernel)
    pads, ones = op.get("pads", [0] * 2 * count), [1] * count
    window = Window(
        kernel, op.get("strides", ones), op.get("dilations", ones), pads[:count], pads[count:]
    )
    if totals is None:
        return window
    halves = [x // 2 for x in totals(window)], [x - x // 2 for x in totals(window)]
    before, after = halves if op.get("auto_pad") == "SAME_UPPER" else halves[::-1]
    return window._replace(before=before, after=after)


def _sliding(op: Op, kernel: Sequence[int]) -> Window:
    def totals(window: Window) -> list[Dim]:
        axes = zip(op.x.shape[2:], window.strides, _spans(window), strict=True)
        needed = [span - 1 - (size - 1) % step for size, step, span in axes]
        # Where more values than this are left over, ONNX Runtime skips some at the start.
        spare = 1 + (op.node.op_type == "Conv") + (op.get("auto_pad") == "SAME_LOWER")
        if not all(total >= -spare for total in needed):
            raise UnsupportedError(
                "has SAME padding with a stride far above its kernel, on which runtimes disagree"
            )
        return [larger(total, 0) for total in needed]

    return _window(op, kernel, totals if op.get("auto_pad", "").startswith("SAME") else None)


def _counts(sizes: Sequence[Dim], window: Window) -> list[Dim]:
    axes = zip(sizes, window.before, window.after, _spans(window), window.strides, strict=True)
    counts = [
        (size + before + after - span) // step + 1 for size, before, after, span, step in axes
    ]
    return _not_empty(counts)


def _not_empty(counts: list[Dim]) -> list[Dim]:
    if not all(count >= 1 for count in counts):
        raise ValueError("its kernel does not fit into the input")
    return counts


def _by_rule(op: Op, window: Window) -> Window | None:
    """The window with ncnn's own rule for SAME, which holds for any size, if that applies."""
    same = {"SAME_UPPER": SAME_UPPER, "SAME_LOWER": SAME_LOWER}.get(op.get("auto_pad"))
    if same and op.x.ndim == 4 and 1 < max(window.strides) <= min(_spans(window)):
        return window._replace(before=[same] * 2, after=[same] * 2)
    return None


def _padded_first(x: Tensor, window: Window, fill: float) -> tuple[Tensor, Window]:
    padded = pad(x, [0, 0, *window.before], [0, 0, *window.after], "constant", np.float32(fill))
    none = [0] * len(window.kernel)
    return padded, window._replace(before=none, after=none)


def _weights(op: Op) -> Array:
    weight: Array = op.constant(1)
    if not 3 <= weight.ndim <= 5:
        raise UnsupportedError(f"has {weight.ndim - 2} spatial axes, and ncnn has three at most")
    return weight


def _with_bias(op: Op, y: Value) -> Value:
    return y + op.input(2, np.zeros(1)).reshape([-1, *[1] * (y.ndim - 2)])


def _for_each(x: Tensor, one: Callable[[Tensor], Tensor]) -> Value:
    """ncnn's layers take one sample."""
    if (count := x.narrowed(keep=range(1, x.ndim)).shape[0]) > _MOST_COPIES:
        raise UnsupportedError(f"has a batch of {count}, and ncnn takes one sample at a time")
    y = concat([one(crop(x, 0, index, index + 1)) for index in range(count)], 0)
    return y.expand([x.shape[0], *y.shape[1:]])


@rule("Conv")
def _conv(op: Op) -> Value:
    x, weight, groups = op.x, _weights(op), op.get("group", 1)
    window = _sliding(op, weight.shape[2:])
    sizes = _counts(x.shape[2:], window)
    require_equal(x.shape[1], weight.shape[1] * groups)
    if x.shape[0] == 1 and (by_rule := _by_rule(op, window)):
        window = by_rule
    elif is_dynamic(*window.before, *window.after):
        x, window = _padded_first(x, window, 0)

    def convolve(x: Tensor, window: Window) -> Tensor:
        counts = sizes if min(window.before) < 0 else _counts(x.shape[2:], window)
        blob = x.net.convolve(x.as_blob(x.shape[1:]), weight, groups, window, counts)
        return Tensor.of(x.net, blob, (1, *blob.shape))

    if x.ndim == 3:  # The samples are rows, of which the kernel sees one.
        flat = Window(
            *((first, *rest) for first, rest in zip((1, 1, 1, 0, 0), window, strict=True))
        )
        y = convolve(x.transpose([1, 0, 2]).reshape([1, x.shape[1], x.shape[0], -1]), flat)
        return _with_bias(op, y.reshape(y.shape[1:]).transpose([1, 0, 2]))
    if x.ndim == 4 and x.shape[0] != 1:
        return _with_bias(op, _stacked(x, window, sizes[0], convolve))
    return _with_bias(op, _for_each(x, lambda one: convolve(one, window)))


def _stacked(
    x: Tensor, window: Window, height: Dim, convolve: Callable[[Tensor, Window], Tensor]
) -> Value:
    """The samples one below the other, far enough apart that no wanted window sees two."""
    (batch, channels, own, _), step, span = x.shape, window.strides[0], _spans(window)[0]
    rows = -(-((height - 1) * step + span) // step)
    below = rows * step - own - window.before[0]
    tall = pad(x, [0, 0, window.before[0], 0], [0, 0, below, 0], "constant").transpose([1, 0, 2, 3])
    after = [max(span - step, 0), window.after[1]]
    window = window._replace(before=[0, window.before[1]], after=after)
    y = convolve(tall.reshape([1, channels, batch * rows * step, -1]), window)
    return crop(y.reshape([y.shape[1], batch, rows, -1]), 2, 0, height).transpose([1, 0, 2, 3])


@rule("ConvTranspose")
def _conv_transpose(op: Op) -> Value:
    x, weight, groups = op.x, _weights(op), op.get("group", 1)
    extra = np.array(op.get("output_padding", [0] * (x.ndim - 2)))

    def whole(window: Window) -> Array:
        sizes: Array = (np.array(x.shape[2:]) - 1) * window.strides + _spans(window) + extra
        return sizes

    def totals(window: Window) -> list[int]:
        if wanted := op.get("output_shape"):
            return [int(total) for total in whole(window) - wanted[2 - x.ndim :]]
        # With a stride above the kernel, ONNX Runtime gives less than SAME asks for.
        return [max(int(total), 0) for total in _spans(window) + extra - window.strides]

    is_computed = op.get("output_shape") or op.get("auto_pad", "").startswith("SAME")
    window = _window(op, weight.shape[2:], totals if is_computed else None)
    sizes = _not_empty([*map(plain, whole(window) - window.before - window.after)])
    require_equal(x.shape[1], len(weight))
    # What the output lacks of the wanted size is added at its end.
    before = np.maximum(window.before, 0)
    after = np.add(window.before, window.after) - before
    window = window._replace(before=before.tolist(), after=np.maximum(after, 0).tolist())
    added = (extra + np.maximum(-after, 0)).tolist()
    filters = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = filters.reshape(-1, *filters.shape[2:])

    def one(x: Tensor) -> Tensor:
        blob = x.net.convolve(x.as_blob(x.shape[1:]), filters, groups, window, sizes, added)
        return Tensor.of(x.net, blob, (1, *blob.shape))

    return _with_bias(op, _for_each(x, one))


@rule("MaxPool", "AveragePool", "LpPool")
def _pool(op: Op) -> Value:
    if op.is_used(1):
        raise UnsupportedError("gives the indices of the maxima, which ncnn does not")
    x, given = op.x, _sliding(op, op.get("kernel_shape"))
    window = _rounded_up(x.shape[2:], given) if op.get("ceil_mode") else given
    if op.node.op_type == "MaxPool":
        is_plain = is_dynamic(*window.after) and max(window.dilations) == 1
        return _pooled("max", x, window, False, _by_rule(op, window) if is_plain else None)
    if op.node.op_type == "LpPool":
        power = op.get("p", 2)
        means = _pooled("mean", raised(x.unary("abs"), power), window, counts_pads=True)
        return raised(means * math.prod(window.kernel), 1 / power)
    counts_pads = bool(op.get("count_include_pad"))
    is_plain = max(window.dilations) == 1 and not is_dynamic(*window.before, *window.after)
    if is_plain and (not counts_pads or window == given):
        return _pooled("mean", x, window, counts_pads)
    y = _pooled("mean", x, window, counts_pads=True)
    # What ceil_mode adds to the padding is never counted.
    if is_dynamic(*x.shape[2:]):
        ones = as_tensor(x.net, np.ones([1] * x.ndim)).expand([1, 1, *x.shape[2:]])
        if counts_pads:
            ones, rest = _padded_first(ones, given, 1)
            window = rest._replace(after=[*map(operator.sub, window.after, given.after)])
        return y / _pooled("mean", ones, window, counts_pads=True)
    for axis, size in enumerate(x.shape[2:]):
        taps = np.arange(window.kernel[axis]) * window.dilations[axis] - window.before[axis]
        places = taps[:, None] + np.arange(y.shape[axis + 2]) * window.strides[axis]
        low, high = (-given.before[axis], size + given.after[axis]) if counts_pads else (0, size)
        shares = ((low <= places) & (places < high)).mean(0)
        y = y / shares.reshape(-1, *[1] * (x.ndim - axis - 3))
    return y


def _rounded_up(sizes: Sequence[Dim], window: Window) -> Window:
    """The window padded for a last, partial step, if that starts before the end of the input."""
    if is_dynamic(*window.after):  # SAME leaves no partial step.
        return window
    after = []
    for size, span, (_, step, _, before, own) in zip(
        sizes, _spans(window), zip(*window, strict=True), strict=True
    ):
        most = min(own + step - 1, span - 1)
        if not is_dynamic(size):  # No more than the last window reads, or than was given.
            most = max(most - (size + before + most - span) % step, min(own, most))
        after.append(most)
    return window if after == list(window.after) else window._replace(after=after)


def _pooled(
    kind: str, x: Tensor, window: Window, counts_pads: bool, by_rule: Window | None = None
) -> Value:
    """The last two axes at once, and any others one by one."""
    counts, window = _counts(x.shape[2:], window), by_rule or window
    if max(window.dilations) > 1 or is_dynamic(*window.before, *window.after):
        x, window = _padded_first(x, window, -np.inf if kind == "max" else 0.0)
    if max(window.dilations) > 1:
        for axis, (count, k, step, gap, *_) in enumerate(zip(counts, *window, strict=True), 2):
            taps = [strided(x, axis, tap * gap, step, count) for tap in range(k)]
            x = functools.reduce(functools.partial(binary, "max" if kind == "max" else "add"), taps)
        return x if kind == "max" else x / math.prod(window.kernel)
    spatial = list(range(2, x.ndim))
    for axes in (spatial[-2:], *([axis] for axis in spatial[:-2])):
        layout: Layout = planes(x, axes)
        fields = (
            [neutral, *(values[axis - 2] for axis in axes)][-2:]
            for neutral, values in zip((1, 1, 1, 0, 0), window, strict=True)
        )
        shape = list(x.shape)
        for axis in axes:
            shape = resized(shape, axis, counts[axis - 2])
        sizes = [1, *(shape[axis] for axis in axes)][-2:]
        blob = x.net.pool(kind, layout.blob(x), Window(*fields), sizes, counts_pads)
        x = layout.tensor(blob, shape)
    return x


@rule("DeformConv")
def _deform_conv(op: Op) -> Value:
    x, weight, groups = op.x, _weights(op), op.get("group", 1)
    if x.ndim != 4:
        raise UnsupportedError(f"has {x.ndim - 2} spatial axes, and ncnn's has two")
    window, parts = _sliding(op, weight.shape[2:]), op.get("offset_group", 1)
    require_equal(x.shape[1], weight.shape[1] * groups)
    sizes, width = _counts(x.shape[2:], window), int(x.shape[1]) // parts
    # ncnn's has no groups of either kind, so the weights are spread out and the parts added up.
    dense = np.einsum(
        "goi...,gh->gohi...", weight.reshape(groups, -1, *weight.shape[1:]), np.eye(groups)
    )
    dense = dense.reshape(len(weight), -1, *weight.shape[2:])
    fields = [expand(x.net, y, [1, *sizes]) for y in (op.inputs[2], op.input(4)) if y is not None]

    def one(index: int, part: int) -> Tensor:
        blobs = []
        for y in (x, *fields):
            count = y.shape[1] // parts
            own = crop(crop(y, 0, index, index + 1), 1, part * count, (part + 1) * count)
            blobs.append(as_tensor(x.net, own).as_blob(own.shape[1:]))
        blob = x.net.convolve_deformed(blobs, dense[:, part * width :][:, :width], window)
        return Tensor.of(x.net, blob, (1, *blob.shape))

    samples = [sum(one(index, part) for part in range(parts)) for index in range(x.shape[0])]
    return concat(samples, 0) + op.input(3, np.zeros(1)).reshape([-1, 1, 1])
