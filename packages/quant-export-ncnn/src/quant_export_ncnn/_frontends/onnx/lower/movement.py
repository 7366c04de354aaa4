"""Rules for the ops that only move values about."""

import itertools
import math

import numpy as np

from .indexing import (
    concat,
    crop,
    flipped,
    pad,
    strided,
    take,
    tile,
)
from .op import Op, rule
from .sizes import Dim, is_dynamic, is_equal, larger, require_equal, smaller
from .tensor import (
    Tensor,
    Value,
    as_tensor,
    count_up,
    expand,
    only_where,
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
    is_window = is_dynamic(start) and not is_dynamic(size) and end <= size  # As of positions.
    start, end = larger(start, 0), end if is_window else smaller(end, size)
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
