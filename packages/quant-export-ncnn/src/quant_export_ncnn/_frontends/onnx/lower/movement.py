"""Rules for the ops that only move values about."""

import itertools
import math

import numpy as np

from ...._ncnn.graph import Array
from .indexing import (
    MOST_SELECTOR_VALUES,
    concat,
    crop,
    flipped,
    in_place_of,
    pad,
    resized,
    strided,
    take,
    tile,
)
from .op import Op, rule
from .sizes import Dim, is_dynamic, is_equal, larger, on_sample, require_equal, smaller
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    as_tensor,
    count_up,
    expand,
    is_positive,
    matmul,
    moved,
    narrowed,
    only_where,
    where,
)

_FAR = 2**31 - 2  # The end of a slice that stands for the end of the axis.


@rule("Reshape")
def _reshape(op: Op) -> Value:
    sizes = [int(n) if is_dynamic(n) and n < 1 else n for n in op.integers("shape", 1)]
    return op.x.reshape([op.x.shape[axis] if n == 0 else n for axis, n in enumerate(sizes)])


@rule("Flatten")
def _flatten(op: Op) -> Value:
    return op.x.reshape([math.prod(op.x.shape[: op.get("axis", 1)]), -1])


@rule("Squeeze")
def _squeeze(op: Op) -> Value:
    shape = op.x.shape
    axes = op.integers("axes", 1) or [i for i, size in enumerate(shape) if is_equal(size, 1)]
    axes = [axis % len(shape) for axis in axes]
    for axis in axes:
        require_equal(shape[axis], 1)
    return op.x.reshape([size for axis, size in enumerate(shape) if axis not in axes])


@rule("Unsqueeze")
def _unsqueeze(op: Op) -> Value:
    shape, axes = list(op.x.shape), op.integers("axes", 1)
    for axis in sorted(axis % (op.x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return op.x.reshape(shape)


@rule("Transpose")
def _transpose(op: Op) -> Value:
    return op.x.transpose(op.get("perm", range(op.x.ndim)[::-1]))


@rule("Expand")
def _expand(op: Op) -> Value:
    return op.x.expand(op.integers("shape", 1))


@rule("Tile")
def _tile(op: Op) -> Value:
    x = op.x
    for axis, count in enumerate(op.integers("repeats", 1)):
        x = tile(x, axis, count)
    return x


@rule("DepthToSpace")
def _depth_to_space(op: Op) -> Value:
    (batch, channels, height, width), n = op.x.shape, op.get("blocksize")
    if op.require("mode", "DCR", "CRD") == "DCR":
        blocks = op.x.reshape([batch, n, n, -1, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = op.x.reshape([batch, -1, n, n, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape([batch, channels // n**2, height * n, width * n])


@rule("SpaceToDepth")
def _space_to_depth(op: Op) -> Value:
    (batch, channels, height, width), n = op.x.shape, op.get("blocksize")
    blocks = op.x.reshape([batch, channels, height // n, n, width // n, n])
    is_dcr = op.require("mode", "DCR", "CRD") == "DCR"
    order = [0, 3, 5, 1, 2, 4] if is_dcr else [0, 1, 3, 5, 2, 4]
    return blocks.transpose(order).reshape([batch, -1, height // n, width // n])


@rule("Concat")
def _concat(op: Op) -> Value:
    return concat(op.inputs, op.axis())


@rule("Split")
def _split(op: Op) -> Value:
    axis, count = op.axis(0), len(op.node.outputs)
    sizes = op.integers("split", 1) or [-(-op.x.shape[axis] // count)] * count
    edges = [0, *itertools.accumulate(sizes)]
    if op.integers("split", 1):
        require_equal(edges[-1], op.x.shape[axis])
    edges = [min(edge, op.x.shape[axis]) for edge in edges[:-1]] + [op.x.shape[axis]]
    return [crop(op.x, axis, *ends) for ends in itertools.pairwise(edges)]


@rule("Slice")
def _slice(op: Op) -> Value:
    x, starts, ends = op.x, op.integers("starts", 1), op.integers("ends", 2)
    axes = op.integers("axes", 3, range(len(starts)))
    steps = op.integers("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if is_dynamic(size := x.shape[axis], start, end):
            x = _slice_any_size(as_tensor(op.x.net, x), axis % x.ndim, start, end, int(step))
        else:
            indices = np.arange(size)[max(start, -size) : end : step]
            x = take(x, axis % x.ndim, indices) if isinstance(x, Tensor) else x.take(indices, axis)
    return x


def _slice_any_size(x: Tensor, axis: int, start: Dim, end: Dim, step: int) -> Value:
    size = x.shape[axis]

    def from_the_start(place: Dim) -> Dim:
        if not is_dynamic(place) and abs(place) >= _FAR:
            return size if place > 0 else -1
        return place + size if place < 0 else place

    start, end = from_the_start(start), from_the_start(end)
    if step < 0:
        x, start, end, step = flipped(x, axis), size - 1 - larger(start, 0), size - 1 - end, -step
    start, end = larger(start, 0), smaller(end, size)
    if end <= start:
        return crop(x, axis, 0, 0)
    return strided(x, axis, start, step, (end - start + step - 1) // step)


@rule("Pad")
def _pad(op: Op) -> Value:
    x, mode = op.x, op.require("mode", "constant", "reflect", "edge", "wrap")
    sides = np.zeros((2, x.ndim), object)
    axes = op.integers("axes", 3, list(range(x.ndim)))
    sides[:, axes] = np.array(op.integers("pads", 1), object).reshape(2, -1)
    fill = op.input(2, np.float32(op.get("value", 0)))
    return pad(x, sides[0].tolist(), sides[1].tolist(), mode=mode, fill=fill.reshape(()))


@rule("Trilu")
def _trilu(op: Op) -> Value:
    rows, columns = (count_up(op.x.net, size) for size in op.x.shape[-2:])
    above = columns - rows.reshape([-1, 1]) - int(np.ravel(op.constant(1, 0))[0])
    kept = ((above if op.get("upper", 1) else 0 - above) + 1).clip(0, 1)
    return expand(op.x.net, only_where(kept, op.x), op.x.shape)


@rule("Gather")
def _gather(op: Op) -> Value:
    x, indices = op.inputs
    axis = op.get("axis", 0) % x.ndim
    size, shape = x.shape[axis], resized(x.shape, axis, *indices.shape)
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
    if start >= 0 and int(start) + count <= size:  # As for the embeddings of positions.
        rows = crop(as_tensor(net, table[int(start) :]), 0, 0, count).as_blob([count, width])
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


@rule("GatherND", "ReverseSequence", "Compress")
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


@rule("ScatterND", "ScatterElements")
def _scatter(op: Op) -> Value:
    op.require("reduction", "none")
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
