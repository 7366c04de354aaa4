"""Rules for the ops that pick or place values by their indices."""

import math

import numpy as np

from ...._ncnn.graph import Array
from .indexing import MOST_SELECTOR_VALUES, concat, crop, in_place_of, resized, take
from .op import Op, rule
from .size_rules import has_sizes
from .sizes import Dim, is_dynamic, is_equal, on_sample
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    as_tensor,
    expand,
    is_positive,
    matmul,
    moved,
    narrowed,
    where,
)


@rule("Gather")
def _gather(op: Op) -> Value:
    x, indices = op.inputs
    return _gathered(x, op.get("axis", 0) % x.ndim, indices)


def _ramp(indices: Value) -> tuple[int, Dim, Dim] | None:
    """The axis, the first value and the count, for indices that only count up along one axis."""
    if not isinstance(indices, Tensor):
        return None
    start, step = indices.net.ramps.get(indices.blob.name, (0, 0))
    varying = [(axis, x) for axis, x in enumerate(indices.narrowed().axes) if x]
    if step != 1 or len(varying) != 1 or [x.stride for x in varying[0][1]] != [1]:
        return None
    return varying[0][0], start, indices.shape[varying[0][0]]


def _gathered(x: Value, axis: int, indices: Value) -> Value:
    size, shape = x.shape[axis], resized(x.shape, axis, *indices.shape)
    if isinstance(x, Tensor) and (ramp := _ramp(indices)):  # As from a mask of padding.
        _, start, count = ramp
        if start >= 0 and start + count <= size:
            part = crop(x, axis, start, start + count)
            return part.reshape(resized(x.shape, axis, *indices.narrowed().shape)).expand(shape)
    if isinstance(indices, Tensor):
        rows = moved(x, axis, 0).reshape([size, -1])
        if isinstance(x, Tensor):
            picked = matmul(_one_hot(indices, int(size)), rows)
        else:
            picked = _rows_of_a_table(rows, indices)
        picked = picked.reshape([indices.size, *resized(x.shape, axis)])
        return moved(picked, 0, axis).reshape(shape)
    if not is_dynamic(size, *indices.flat):
        return take(x, axis, np.where(indices < 0, indices + size, indices).ravel()).reshape(shape)
    if indices.dtype != object and indices.min(initial=0) >= 0:
        return take(x, axis, indices.ravel()).reshape(shape)
    places = [index + size if index < 0 else index for index in indices.ravel().tolist()]
    if not all(0 <= place < size for place in places):
        raise ValueError("its indices do not fit the axis")
    return concat([crop(x, axis, place, place + 1) for place in places], axis).reshape(shape)


def _rows_of_a_table(table: Array, indices: Tensor) -> Value:
    net, (size, width), count = indices.net, table.shape, math.prod(indices.blob.shape)
    start, step = net.ramps.get(indices.blob.name, (-1, 1))
    if step == 0:
        return as_tensor(net, table[int(start)]).expand([*indices.shape, width])
    if start >= 0 and start + count <= size:  # As for the embeddings of positions.
        rows = crop(as_tensor(net, table), 0, start, start + count).as_blob([count, width])
        return in_place_of(indices, rows)
    # `Embed` reads only int32, which no layer makes. Sampling the nearest column takes floats.
    places = Tensor.of(net, indices.blob, [1, count, 1])
    places = (places + is_positive(0 - places) * size) * (2 / size) + (1 / size - 1)
    grid = (places * np.array([1, 0])).as_blob([1, count, 2])
    columns = net.sample(net.constant(table.T[:, None]), grid, "nearest", "border", False)
    rows = Tensor.of(net, columns, [width, count]).transpose([1, 0]).as_blob([count, width])
    return in_place_of(indices, rows)


def _one_hot(indices: Tensor, size: int) -> Value:
    """A matrix with a row for each index."""
    if size * (count := math.prod(on_sample(indices.shape))) > MOST_SELECTOR_VALUES:
        raise UnsupportedError(
            f"picks {count:,} of {size:,} rows by indices that are computed from the data"
        )
    # A negative index counts from the end, so either of two numbers picks a row.
    distances = (indices.reshape([-1, 1]) - np.arange(size) + size / 2).unary("abs") - size / 2
    return (1 - distances.unary("abs")).clip(0, 1)


@rule("GatherElements")
def _gather_elements(op: Op) -> Value:
    x, indices = op.inputs
    if not isinstance(indices, Tensor):
        return _gather_anyhow(op)
    axis = op.axis(0)
    if not isinstance(x, Tensor) and narrowed(x).size == 1:
        return as_tensor(indices.net, narrowed(x)).expand(indices.shape)
    for other, size in enumerate(indices.shape):
        x = x if other == axis or size == x.shape[other] else crop(x, other, 0, size)
    x, indices = moved(x, axis, -1), moved(indices, axis, -1)
    selector = _one_hot(indices, int(x.shape[-1])).reshape([*indices.shape, -1])
    return moved(matmul(selector, x.reshape([*x.shape, 1])).reshape(indices.shape), -1, axis)


def _numbered(x: Value, start: int = 0) -> Array:
    shape = [*map(int, x.shape)]
    return np.arange(math.prod(shape)).reshape(shape) + int(start)


def _coordinates(op: Op) -> list[Value]:
    """The indices of a `GatherND` or a `ScatterND`, apart for each axis of the data."""
    indices, maker = op.inputs[1], op.node.inputs[1] and op.node.inputs[1].producer()
    count, parts = int(indices.shape[-1]), list[Value]()
    if maker and maker.op_type == "Concat":  # Before they were joined, more was known of them.
        parts = [op.value_of(value) for value in maker.inputs]
    if len(parts) != count or any(x.shape[-1] != 1 or has_sizes(x) for x in parts):
        parts = [crop(indices, indices.ndim - 1, i, i + 1) for i in range(count)]
    return [narrowed(x.reshape(x.shape[:-1])) for x in parts]


@rule("GatherND")
def _gather_nd(op: Op) -> Value:
    x, indices = op.inputs
    if not isinstance(indices, Tensor):
        return _gather_anyhow(op)
    op.require("batch_dims", 0)
    parts = _coordinates(op)
    shape, computed = (*indices.shape[:-1], *x.shape[len(parts) :]), list[Value]()
    for part in parts:
        axis = len(computed)
        if isinstance(part, Tensor) or part.size > 1:
            computed.append(part)
        else:
            index = part.reshape(()).astype(int)
            x = _gathered(x, axis, index) if isinstance(x, Tensor) else x.take(index, axis)
    flat = computed[0]
    if len(computed) > 1:
        sizes, flat = [*map(int, x.shape[: len(computed)])], 0
        for part, size in zip(computed, sizes, strict=True):
            is_negative = is_positive(0 - part) if isinstance(part, Tensor) else part < 0
            flat = flat * size + part + is_negative * size
        x = x.reshape([math.prod(sizes), *x.shape[len(sizes) :]])
    return expand(indices.net, _gathered(x, 0, flat), shape)


@rule("ReverseSequence", "Compress")
def _gather_anyhow(op: Op) -> Value:
    """The op itself says where each value goes, given their numbers in place of the values."""
    x, [numbers] = op.x, op.evaluate([_numbered(op.x), op.constant(1)])
    if numbers.ndim == x.ndim and numbers.size:
        places = np.unravel_index(numbers, x.shape)
        lines = [np.moveaxis(p, i, 0).reshape(p.shape[i], -1)[:, 0] for i, p in enumerate(places)]
        if np.array_equal(_numbered(x)[np.ix_(*lines)], numbers):
            for axis, indices in enumerate(lines):
                x = take(x, axis, indices)
            return x
    return take(x.reshape([-1]), 0, numbers.ravel()).reshape(numbers.shape)


def _covers_all(op: Op) -> bool:
    """Whether the indices name each place in its order, as for ``mask[..., :length] = other``."""
    shape, parts = op.inputs[0].shape, _coordinates(op)
    if op.inputs[2].ndim != len(shape) or op.inputs[1].ndim != len(parts) + 1:
        return False
    for axis, part in enumerate(parts):
        count = op.inputs[1].shape[axis]
        if isinstance(part, Tensor) and not is_dynamic(count) and count == 1:
            counts_up = part.net.ramps.get(part.blob.name) == (0, 0)
        elif isinstance(part, Tensor):
            counts_up = _ramp(part) == (axis, 0, count)
        else:
            counts_up = part.size == part.shape[axis] == count
            counts_up = counts_up and np.array_equal(part.ravel(), np.arange(count))
        if not counts_up or not is_equal(count, shape[axis]):
            return False
    return True


@rule("ScatterND", "ScatterElements")
def _scatter(op: Op) -> Value:
    op.require("reduction", "none")
    if op.node.op_type == "ScatterND" and isinstance(op.inputs[1], Tensor) and _covers_all(op):
        return expand(op.inputs[1].net, op.inputs[2], op.inputs[0].shape)
    x, indices, updates = op.inputs[0], op.constant(1), op.inputs[2]
    [numbers] = op.evaluate([_numbered(x), indices, _numbered(updates, x.size)])
    changed = numbers >= x.size
    lines = [np.unique(places) for places in np.nonzero(changed)]
    box = numbers[np.ix_(*lines)] - x.size
    if np.array_equal(box.ravel(), np.arange(updates.size)):  # As in ``x[:, 2:4] = y``.
        placed = updates.reshape(box.shape)
        for axis, line in enumerate(lines):
            nearest = np.minimum(np.searchsorted(line, np.arange(x.shape[axis])), len(line) - 1)
            is_tensor = isinstance(placed, Tensor)
            placed = take(placed, axis, nearest) if is_tensor else placed.take(nearest, axis)
        return where(changed, placed, x)
    both = concat([x.reshape([-1]), updates.reshape([-1])], 0)
    return take(both, 0, numbers.ravel()).reshape(x.shape)
