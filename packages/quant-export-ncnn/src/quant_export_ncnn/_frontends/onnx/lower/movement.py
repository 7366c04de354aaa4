"""Rules for the ops that only move values about."""

import itertools
import math

import numpy as np

from ...._ncnn.graph import Array
from .indexing import MOST_SELECTOR_VALUES, concat, crop, pad, resized, take, tile
from .op import Op, rule
from .tensor import Tensor, UnsupportedError, Value, matmul, moved, only_where, where


@rule("Reshape")
def _reshape(op: Op) -> Value:
    sizes = op.integers("shape", 1)
    return op.x.reshape([size or op.x.shape[axis] for axis, size in enumerate(sizes)])


@rule("Flatten")
def _flatten(op: Op) -> Value:
    return op.x.reshape([math.prod(op.x.shape[: op.get("axis", 1)]), -1])


@rule("Squeeze")
def _squeeze(op: Op) -> Value:
    axes = op.integers("axes", 1)
    return op.x.reshape(np.broadcast_to(0, op.x.shape).squeeze(tuple(axes) if axes else None).shape)


@rule("Unsqueeze")
def _unsqueeze(op: Op) -> Value:
    return op.x.reshape(
        np.expand_dims(np.broadcast_to(0, op.x.shape), op.integers("axes", 1)).shape
    )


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
    edges = np.minimum(np.cumsum([0, *sizes]), op.x.shape[axis]).tolist()
    return [crop(op.x, axis, *ends) for ends in itertools.pairwise(edges)]


@rule("Slice")
def _slice(op: Op) -> Value:
    x, starts, ends = op.x, op.integers("starts", 1), op.integers("ends", 2)
    axes = op.integers("axes", 3, range(len(starts)))
    steps = op.integers("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        indices = np.arange(size)[max(start, -size) : end : step]
        x = take(x, axis % x.ndim, indices) if isinstance(x, Tensor) else x.take(indices, axis)
    return x


@rule("Pad")
def _pad(op: Op) -> Value:
    x, mode = op.x, op.require("mode", "constant", "reflect", "edge", "wrap")
    sides = np.zeros((2, x.ndim), int)
    axes = op.integers("axes", 3, list(range(x.ndim)))
    sides[:, axes] = np.reshape(op.integers("pads", 1), (2, -1))
    fill = op.input(2, np.float32(op.get("value", 0)))
    return pad(x, sides[0].tolist(), sides[1].tolist(), mode=mode, fill=fill.reshape(()))


@rule("Trilu")
def _trilu(op: Op) -> Value:
    [kept] = op.evaluate([np.ones(op.x.shape[-2:], np.float32), op.constant(1)])
    return only_where(kept, op.x)


@rule("Gather")
def _gather(op: Op) -> Value:
    x, indices = op.inputs
    axis = op.get("axis", 0) % x.ndim
    size, shape = x.shape[axis], resized(x.shape, axis, *indices.shape)
    if not isinstance(indices, Tensor):
        return take(x, axis, np.where(indices < 0, indices + size, indices).ravel()).reshape(shape)
    rows = moved(x, axis, 0)
    picked = matmul(_one_hot(indices, size), rows.reshape([size, -1]))
    return moved(picked.reshape([indices.size, *rows.shape[1:]]), 0, axis).reshape(shape)


def _one_hot(indices: Tensor, size: int) -> Value:
    """A matrix with a row for each index."""
    if size * indices.size > MOST_SELECTOR_VALUES:
        raise UnsupportedError(
            f"picks {indices.size:,} of {size:,} rows by indices that are computed from the data"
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
    for other, size in enumerate(indices.shape):
        x = x if other == axis or size == x.shape[other] else crop(x, other, 0, size)
    x, indices = moved(x, axis, -1), moved(indices, axis, -1)
    selector = _one_hot(indices, x.shape[-1]).reshape([*indices.shape, -1])
    return moved(matmul(selector, x.reshape([*x.shape, 1])).reshape(indices.shape), -1, axis)


def _numbered(x: Value, start: int = 0) -> Array:
    return np.arange(start, start + x.size).reshape(x.shape)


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
