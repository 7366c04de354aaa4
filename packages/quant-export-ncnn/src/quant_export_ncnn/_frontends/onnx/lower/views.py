"""A tensor of any rank as a view of an ncnn blob, which has four axes at most.

Reshaping, transposing and broadcasting only change the view. Layers that move values are made when
an op needs a certain layout, so any chain of those ops costs no more than its net effect.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ...._ncnn.schema import MOST_AXES, Sizes
from .builder import Blob, Builder


class Factor(NamedTuple):
    """A part of an axis. One step along it is `stride` values in the blob; 0 repeats them."""

    size: int
    stride: int


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for size, stride in (x for x in factors if x.size > 1):
        if merged and merged[-1].stride == size * stride:
            size *= merged.pop().size
        merged.append(Factor(size, stride))
    return tuple(merged)


def _contiguous(shape: Sequence[int]) -> list[Factor]:
    return [Factor(int(size), math.prod(map(int, shape[i + 1 :]))) for i, size in enumerate(shape)]


def _regrouped(factors: Iterable[Factor], shape: Sequence[int]) -> list[tuple[Factor, ...]] | None:
    """The factors, grouped into other axes.

    None where an axis would end in the middle of a row of some factor.
    """
    left, axes = list(_merged(factors)), []
    for wanted in map(int, shape):
        axis = []
        while wanted > 1:
            size, stride = left.pop(0)
            if size > wanted and size % wanted == 0:
                left.insert(0, Factor(size // wanted, stride))
                size, stride = wanted, stride * size // wanted
            elif wanted % size:
                return None
            axis.append(Factor(size, stride))
            wanted //= size
        axes.append(tuple(axis))
    return axes


@dataclass(frozen=True)
class View:
    """A tensor as strides into a blob.

    Attributes:
        axes: The factors of each, outermost first. Together they cover the blob once.
    """

    net: Builder
    blob: Blob
    axes: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, net: Builder, blob: Blob, shape: Sequence[int]) -> Self:
        assert math.prod(shape) == math.prod(blob.shape)
        return cls(net, blob, tuple(_merged([x]) for x in _contiguous(shape)))

    @property
    def shape(self) -> Sizes:
        return tuple(math.prod(x.size for x in axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: Sequence[int]) -> Self:
        known = math.prod(size for size in shape if size != -1)
        shape = [self.size // known if size == -1 else size for size in shape]
        if math.prod(shape) != self.size:
            raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(map(int, shape))}")
        axes = _regrouped(itertools.chain(*self.axes), shape)
        return self.copied().reshape(shape) if axes is None else replace(self, axes=tuple(axes))

    def transpose(self, order: Sequence[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Sequence[int]) -> Self:
        shape = np.broadcast_shapes(self.shape, tuple(shape))
        own = ((),) * (len(shape) - self.ndim) + self.axes
        pairs = zip(own, shape, strict=True)
        return replace(self, axes=tuple(x or _merged([Factor(size, 0)]) for x, size in pairs))

    def narrowed(self, keep: Collection[int] = ()) -> Self:
        """The view with size 1 along the axes that only repeat values, but for those to `keep`."""
        axes = (x if i in keep or any(f.stride for f in x) else () for i, x in enumerate(self.axes))
        return replace(self, axes=tuple(axes))

    def memory_order(self) -> list[int] | None:
        """The order of the axes in which this is the blob as it lies, if there is one."""
        axes = [_merged(axis) for axis in self.axes]
        if any(len(x) > 1 or (x and not x[0].stride) for x in axes):
            return None
        moved = iter(sorted((i for i, x in enumerate(axes) if x), key=lambda i: -axes[i][0].stride))
        return [next(moved) if x else index for index, x in enumerate(axes)]

    def copied(self) -> Self:
        """A blob with the view's axes in order."""
        return self.of(self.net, self._in_order(), self.shape)

    def as_blob(self, shape: Sequence[int]) -> Blob:
        return self.net.reshape(self._in_order(), shape)

    def _in_order(self) -> Blob:
        factors = _merged(itertools.chain(*self.axes))
        blob = _permuted(self.net, self.blob, _merged(x for x in factors if x.stride))
        for index, (count, stride) in enumerate(factors):
            if not stride:
                outer = math.prod(x.size for x in factors[:index])
                rows = self.net.reshape(blob, (outer, math.prod(blob.shape) // outer))
                blob = self.net.tile(rows, 1, count)
        return blob


def _permuted(net: Builder, blob: Blob, wanted: Sequence[Factor]) -> Blob:
    if len(wanted) < 2:
        return blob
    if shuffled := _shuffled(net, blob, wanted):
        return shuffled
    own, places = _contiguous(blob.shape), {x.stride: i for i, x in enumerate(wanted)}
    if places.keys() <= {x.stride for x in own}:  # Each factor is some of the blob's own axes.
        within = [places[max(s for s in places if s <= x.stride)] for x in own]
        return net.permute(blob, np.argsort(within, kind="stable").tolist())
    lying = sorted(wanted, key=lambda x: -x.stride)
    if len(wanted) <= MOST_AXES:
        whole = net.reshape(blob, [x.size for x in lying])
        return net.permute(whole, [lying.index(x) for x in wanted])
    # Four axes are enough to swap two neighbouring runs of factors. Take the swap that joins most.
    best: tuple[list[int], tuple[Factor, ...]] | None = None
    for i, j, k in itertools.combinations(range(len(lying) + 1), 3):
        runs = lying[:i], lying[i:j], lying[j:k], lying[k:]
        after = [*runs[0], *runs[2], *runs[1], *runs[3]]
        moved = dict(zip(after, _contiguous([x.size for x in after]), strict=True))
        left = _merged(moved[x] for x in wanted)
        if best is None or len(left) < len(best[1]):
            best = [math.prod(x.size for x in run) for run in runs], left
    assert best is not None
    return _permuted(net, net.permute(net.reshape(blob, best[0]), (0, 2, 1, 3)), best[1])


def _shuffled(net: Builder, blob: Blob, wanted: Sequence[Factor]) -> Blob | None:
    """The copy by a layer that ncnn has a fast kernel for, if one fits."""
    if len(blob.shape) != 3:
        return None
    channels, height, width = blob.shape

    def gives(shape: Sequence[int], order: Sequence[int]) -> bool:
        factors = _contiguous(shape)
        is_whole = math.prod(shape) == channels * height * width
        return is_whole and _merged(factors[axis] for axis in order) == tuple(wanted)

    if height * width > 1 and gives(
        (n := wanted[1].size, channels // n, height * width), (1, 0, 2)
    ):
        return net.shuffle_channels(blob, n)
    n = wanted[-1].size
    if gives((channels // n**2, n, n, height, width), (0, 3, 1, 4, 2)):
        return net.shuffle_pixels(blob, n, blocks_first=False)
    if gives((n, n, channels // n**2, height, width), (2, 3, 0, 4, 1)):
        return net.shuffle_pixels(blob, n, blocks_first=True)
    return None
