"""Taking parts of tensors, and joining them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...._ncnn.graph import Array
from .expressions import Blob
from .sizes import Dim, bounds, broadcast, is_dynamic, larger, on_sample, require_equal
from .tensor import (
    Layout,
    Tensor,
    UnsupportedError,
    Value,
    along,
    as_blob,
    expand,
    lead_of,
    matmul,
    moved,
)

_FEW_RUNS, _MOST_RUNS = 16, 2048
_MOST_SPARE_PADDING = 4096
MOST_SELECTOR_VALUES = 2**24  # In a matrix of zeros and ones that picks values by a product.


def _from_axis(x: Tensor, axis: int, sizes: Sequence[Dim]) -> Layout:
    """A layout in which `axis` is outermost in an axis of the blob, so its parts lie together."""
    x, order = x.in_memory()
    start = order.index(axis)
    return Layout.of(x, {i: n >= start for n, i in enumerate(order) if i == axis or sizes[i] != 1})


def _unshuffled(x: Tensor, axis: int) -> Tensor:
    """The tensor with the axis outermost, if that alternates among channels as in ShuffleNet.

    A `ShuffleChannel` does that with much less work than the reshaping that a `Crop` would need.
    """
    if len(x.blob.shape) != 3 or (order := x.memory_order()) is None:
        return x
    channels, height, width = x.blob.shape
    if x.shape[axis] == channels or not 1 != x.axes[axis][-1].stride == height * width:
        return x
    order = [axis, *(other for other in order if other != axis)]
    return x.transpose(order).copied().transpose(np.argsort(order).tolist())


def resized(shape: Sequence[Dim], axis: int, *sizes: Dim) -> list[Dim]:
    """The shape with `sizes` in place of that axis."""
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def crop(x: Value, axis: int, start: Dim, stop: Dim) -> Value:
    if not isinstance(x, Tensor):
        return x.take(range(start, stop), axis)
    if stop <= start:
        return np.zeros([1 if is_dynamic(n) else n for n in resized(x.shape, axis, 0)], np.float32)
    shape = resized(x.shape, axis, stop - start)
    if shape[axis] == x.shape[axis] or (x := x.narrowed()).shape[axis] == 1:
        return x.expand(shape)
    layout = _from_axis(x := _unshuffled(x, axis), axis, x.shape)
    blob, place = layout.blob(x), layout.axis_of(axis)
    inner = blob.shape[place] // x.shape[axis]
    part = x.net.crop(blob, place, start * inner, stop * inner)
    return layout.tensor(part, resized(x.shape, axis, stop - start)).expand(shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not any(isinstance(x, Tensor) for x in parts):
        return np.concatenate(parts, axis)
    if len(parts := [x for x in parts if x.size != 0]) == 1:
        return parts[0]
    others = [resized(x.shape, axis, 1) for x in parts]
    for sizes in zip(*others, strict=True):
        for size in sizes:
            require_equal(sizes[0], size)
    shape, net = (
        resized(broadcast(*others), axis, sum(x.shape[axis] for x in parts)),
        lead_of(parts).net,
    )
    parts = [expand(net, x, resized(shape, axis, x.shape[axis])) for x in parts]
    if isinstance(past := parts[0], Tensor) and past.blob.name in net.growing:
        is_as_given = past.shape == past.blob.shape and past == Tensor.of(
            net, past.blob, past.shape
        )
        if is_as_given and bounds(past.shape[axis])[0] < 1:
            new = concat(parts[1:], axis)
            return Tensor.of(net, net.append(past.blob, as_blob(net, new, new.shape), axis), shape)
    layout = _from_axis(lead_of(parts), axis, shape)
    return layout.tensor(layout.net.concat([*map(layout.blob, parts)], layout.axis_of(axis)), shape)


def tile(x: Tensor, axis: int, count: Dim, each: bool = False) -> Tensor:
    """The whole axis `count` times, or `each` of its values."""
    size = x.shape[axis]
    own, repeated = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    view = x.reshape(resized(x.shape, axis, *own)).expand(resized(x.shape, axis, *repeated))
    return view.reshape(resized(x.shape, axis, size * count))


def take(x: Tensor, axis: int, indices: Array) -> Value:
    """Gather by a vector of constant indices, none of them negative."""
    size, count = x.shape[axis], len(indices)
    steps = np.diff(indices)
    if count and not 0 <= indices.min() <= int(indices.max()) < size:
        raise ValueError(f"its indices do not fit an axis of size {on_sample([size])[0]}")
    if (steps == 1).all():
        return crop(x, axis, *((int(indices[0]), int(indices[-1]) + 1) if count else (0, 0)))
    if is_dynamic(size):
        return take(crop(x, axis, 0, int(indices.max()) + 1), axis, indices)
    if steps[0] > 1 and (steps == steps[0]).all():
        return strided(x, axis, int(indices[0]), int(steps[0]), count)
    repeats = int(np.argmax(steps != 0)) + 1 if steps.any() else count
    if repeats > 1 and np.array_equal(indices[::repeats].repeat(repeats), indices):
        return tile(take(x, axis, indices[::repeats]), axis, repeats, each=True)
    edges = [0, *(np.flatnonzero(steps != 1) + 1), count]
    if len(edges) > _FEW_RUNS + 1 and (steps == -1).all():
        return flipped(take(x, axis, indices[::-1]), axis)
    if len(edges) > _FEW_RUNS + 1 and size * count <= MOST_SELECTOR_VALUES:
        return mixed(x, axis, indices[:, None] == np.arange(size))
    if len(edges) > _MOST_RUNS:
        raise UnsupportedError(f"picks {count:,} scattered values out of {size:,}")
    return concat([take(x, axis, indices[a:b]) for a, b in itertools.pairwise(edges)], axis)


def flipped(x: Tensor, axis: int) -> Value:
    if not is_dynamic(size := x.shape[axis]) and size <= _FEW_RUNS:  # Old releases lack `Flip`.
        return take(x, axis, np.arange(size)[::-1])
    part, layout = along(x, [axis])
    blob = x.net.flip(layout.blob(part), layout.axis_of(axis))
    return layout.tensor(blob, part.shape).expand(x.shape)


def strided(x: Tensor, axis: int, start: Dim, step: int, count: Dim) -> Value:
    """One column of the axis, seen as rows of `step` values."""
    if step == 1 or count == 1:
        return crop(x, axis, start, start + count)
    if is_dynamic(x.shape[axis], start, count):
        none, first = [0] * x.ndim, start
        x = pad(x, none, resized(none, axis, step - 1), "constant")
    elif (first := min(start, x.shape[axis] - count * step)) < 0:  # The last row is incomplete.
        last = start + step * (count - 1)
        others = strided(x, axis, start, step, count - 1)
        return concat([others, crop(x, axis, last, last + 1)], axis)
    rows = crop(x, axis, first, first + count * step).reshape(resized(x.shape, axis, count, step))
    column = crop(rows, axis + 1, start - first, start - first + 1)
    return column.reshape(resized(x.shape, axis, count))


def mixed(x: Tensor, axis: int, matrix: Array) -> Tensor:
    """Each new place along the axis is the sum of the old ones, weighted by a row of `matrix`."""
    rows = moved(x, axis, -1)
    product = matmul(rows.reshape((-1, matrix.shape[1])), matrix.T.astype(np.float32))
    result: Tensor = moved(product.reshape((*rows.shape[:-1], len(matrix))), -1, axis)
    return result


def planes(x: Tensor, axes: Sequence[int]) -> Layout:
    """The blob with these one or two axes as height and width, and all others as channels."""
    others = [axis for axis in x.memory_order() or range(x.ndim) if axis not in axes]
    return Layout(x.net, [others, list(axes[:-1]), list(axes[-1:])])


def pad(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], mode: str, fill: Value = 0.0
) -> Value:
    """Pad a tensor. `mode` is as in numpy. A negative amount cuts."""
    if is_dynamic(*before, *after):
        return _pad_and_crop(x, before, after, mode, fill)
    for axis, size in enumerate(x.shape):
        x = crop(x, axis, max(-before[axis], 0), size - max(-after[axis], 0))
    sides = np.maximum([before, after], 0).T
    if not sides.any():
        return x
    x, order = x.in_memory()
    inner = sorted(order[-2:], key=order.index)
    is_native = len(inner) == 2 and not np.delete(sides, inner, 0).any() and mode != "wrap"
    if mode == "reflect":
        is_native &= all(size > most for size, most in zip(x.shape, sides.max(1), strict=True))
    if is_native and not isinstance(fill, Tensor):
        layout, amounts = planes(x, inner), sides[inner].ravel().tolist()
        blob = x.net.pad(layout.blob(x), amounts, mode, np.asarray(fill).item())
        return layout.tensor(blob, [n + sum(sides[i].tolist()) for i, n in enumerate(x.shape)])
    for axis, amounts in enumerate(sides.tolist()):
        x = _pad_axis(x, axis, amounts, mode, fill) if any(amounts) else x
    return x


def _pad_axis(x: Tensor, axis: int, amounts: Sequence[int], mode: Any, fill: Value) -> Value:
    if mode == "constant":
        ends = [
            expand(x.net, fill, resized(x.shape, axis, n)) if n else np.zeros(0) for n in amounts
        ]
        return concat([ends[0], x, ends[1]], axis)
    size, width = x.shape[axis], {"edge": 1, "wrap": max(amounts)}.get(mode, max(amounts) + 1)
    if not is_dynamic(size) or size < width:
        return take(x, axis, np.pad(np.arange(int(size)), amounts, mode))
    # What is added comes from the two ends alone.
    edges = concat([crop(x, axis, 0, width), crop(x, axis, size - width, size)], axis)
    places = np.pad(np.arange(2 * width), amounts, mode)
    ends = [take(edges, axis, some) for some in (places[: amounts[0]], places[-amounts[1] :])]
    return concat([*ends[:1], x, *ends[1:][: amounts[1]]], axis)


def _pad_and_crop(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], mode: str, fill: Value
) -> Value:
    """`Padding` takes no expression, so it adds the most that can be needed."""

    def most(amount: Dim) -> int:
        return int(larger(int(n) if (n := bounds(amount)[1]) <= _MOST_SPARE_PADDING else amount, 0))

    y = pad(x, starts := [*map(most, before)], [*map(most, after)], mode, fill)
    for axis, (size, start) in enumerate(zip(x.shape, starts, strict=True)):
        y = crop(y, axis, start - before[axis], start + size + after[axis])
    return y


def looked_up(table: Array, indices: Tensor) -> Tensor:
    """The rows of a matrix, by a view of an input that ncnn is given as int32."""
    flat = indices.net.reshape(indices.blob, [math.prod(indices.blob.shape)])
    return in_place_of(indices, indices.net.embed(flat, table))


def in_place_of(indices: Tensor, rows: Blob) -> Tensor:
    """A view with one more axis, of a matrix with a row for each value in the indices' blob."""
    width = rows.shape[1]
    axes = [tuple(x._replace(stride=x.stride * width) for x in axis) for axis in indices.axes]
    columns = Tensor.of(indices.net, rows, rows.shape).axes[1]
    return replace(indices, blob=rows, axes=(*axes, columns))
