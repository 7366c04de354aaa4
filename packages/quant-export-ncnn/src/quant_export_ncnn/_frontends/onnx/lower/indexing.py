"""Taking parts of tensors, and joining them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...._ncnn.graph import Array
from .tensor import Layout, Tensor, UnsupportedError, Value, along, expand, lead_of, matmul, moved

_FEW_RUNS, _MOST_RUNS = 16, 2048
MOST_SELECTOR_VALUES = 2**24  # In a matrix of zeros and ones that picks values by a product.


def _from_axis(x: Tensor, axis: int, sizes: Sequence[int]) -> Layout:
    """A layout in which `axis` is outermost in an axis of the blob, so its parts lie together."""
    x, order = x.in_memory()
    start = order.index(axis)
    return Layout.of(x, {i: n >= start for n, i in enumerate(order) if i == axis or sizes[i] > 1})


def _unshuffled(x: Tensor, axis: int) -> Tensor:
    """The tensor with the axis outermost, if that alternates among channels as in ShuffleNet.

    A `ShuffleChannel` does that with much less work than the reshaping that a `Crop` would need.
    """
    if len(x.blob.shape) != 3 or (order := x.memory_order()) is None:
        return x
    channels, height, width = x.blob.shape
    if x.shape[axis] == channels or not 1 < x.axes[axis][-1].stride == height * width:
        return x
    order = [axis, *(other for other in order if other != axis)]
    return x.transpose(order).copied().transpose(np.argsort(order).tolist())


def resized(shape: Sequence[int], axis: int, *sizes: int) -> list[int]:
    """The tensor of a blob that has `sizes` in place of that axis."""
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def crop(x: Value, axis: int, start: int, stop: int) -> Value:
    if not isinstance(x, Tensor):
        return x.take(range(start, stop), axis)
    shape = resized(x.shape, axis, max(stop - start, 0))
    if stop <= start:
        return np.zeros(shape, np.float32)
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
    if len(parts := [x for x in parts if x.size]) == 1:
        return parts[0]
    if len({tuple(resized(x.shape, axis)) for x in parts}) > 1:
        raise ValueError(f"the shapes {[list(x.shape) for x in parts]} cannot be joined")
    shape = resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    layout = _from_axis(lead_of(parts), axis, shape)
    return layout.tensor(layout.net.concat([*map(layout.blob, parts)], layout.axis_of(axis)), shape)


def tile(x: Tensor, axis: int, count: int, each: bool = False) -> Tensor:
    """The whole axis `count` times, or `each` of its values."""
    size = x.shape[axis]
    own, repeated = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    view = x.reshape(resized(x.shape, axis, *own)).expand(resized(x.shape, axis, *repeated))
    return view.reshape(resized(x.shape, axis, size * count))


def take(x: Tensor, axis: int, indices: Array) -> Value:
    """Gather by a vector of constant indices, none of them negative."""
    size, count = x.shape[axis], len(indices)
    steps = np.diff(indices)
    if count and not 0 <= indices.min() <= indices.max() < size:
        raise ValueError(f"its indices do not fit an axis of size {size}")
    if (steps == 1).all():
        return crop(x, axis, *((indices[0], indices[-1] + 1) if count else (0, 0)))
    if steps[0] > 1 and (steps == steps[0]).all():
        return _strided(x, axis, int(indices[0]), int(steps[0]), count)
    repeats = int(np.argmax(steps != 0)) + 1 if steps.any() else count
    if repeats > 1 and np.array_equal(indices[::repeats].repeat(repeats), indices):
        return tile(take(x, axis, indices[::repeats]), axis, repeats, each=True)
    edges = [0, *(np.flatnonzero(steps != 1) + 1), count]
    if len(edges) > _FEW_RUNS + 1 and (steps == -1).all():
        part, layout = along(take(x, axis, indices[::-1]), [axis])
        flipped = layout.tensor(x.net.flip(layout.blob(part), layout.axis_of(axis)), part.shape)
        return flipped.expand(resized(x.shape, axis, count))
    if len(edges) > _FEW_RUNS + 1 and size * count <= MOST_SELECTOR_VALUES:
        return mixed(x, axis, indices[:, None] == np.arange(size))
    if len(edges) > _MOST_RUNS:
        raise UnsupportedError(f"picks {count:,} scattered values out of {size:,}")
    return concat([take(x, axis, indices[a:b]) for a, b in itertools.pairwise(edges)], axis)


def _strided(x: Tensor, axis: int, start: int, step: int, count: int) -> Value:
    """One column of the axis, seen as rows of `step` values."""
    first = min(start, x.shape[axis] - count * step)
    if first < 0:  # The last row would be incomplete.
        last = start + step * (count - 1)
        others = take(x, axis, np.arange(start, last, step))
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
    x: Tensor, before: Sequence[int], after: Sequence[int], mode: str, fill: Value = 0.0
) -> Value:
    """Pad a tensor. `mode` is as in numpy. A negative amount cuts."""
    for axis, size in enumerate(x.shape):
        x = crop(x, axis, max(-before[axis], 0), size - max(-after[axis], 0))
    sides = np.maximum([before, after], 0).T
    if not sides.any():
        return x
    x, order = x.in_memory()
    inner = sorted(order[-2:], key=order.index)
    is_native = len(inner) == 2 and not np.delete(sides, inner, 0).any() and mode != "wrap"
    is_native &= mode != "reflect" or bool((sides.max(1) < x.shape).all())
    if is_native and not isinstance(fill, Tensor):
        layout, amounts = planes(x, inner), sides[inner].ravel().tolist()
        blob = x.net.pad(layout.blob(x), amounts, mode, np.asarray(fill).item())
        return layout.tensor(blob, (x.shape + sides.sum(1)).tolist())
    for axis, amounts in enumerate(sides.tolist()):
        if mode == "constant":
            ends = [resized(x.shape, axis, amount) for amount in amounts]
            first, last = (expand(fill, end) if all(end) else np.zeros(end) for end in ends)
            x = concat([first, x, last], axis)
        else:
            x = take(x, axis, np.pad(np.arange(x.shape[axis]), amounts, mode))  # type: ignore[call-overload]
    return x


def looked_up(table: Array, indices: Tensor) -> Tensor:
    """The rows of a matrix, by a view of an input that ncnn is given as int32."""
    rows = indices.net.embed(
        indices.net.reshape(indices.blob, [int(np.prod(indices.blob.shape))]), table
    )
    width = table.shape[1]
    axes = [tuple(x._replace(stride=x.stride * width) for x in axis) for axis in indices.axes]
    return replace(
        indices, blob=rows, axes=(*axes, Tensor.of(indices.net, rows, rows.shape).axes[1])
    )
