"""A tensor of any rank as a view of an ncnn blob, which has four axes at most.

Reshaping, transposing and broadcasting only change the view. Layers that move values are made when
an op needs a certain layout, so any chain of those ops costs no more than its net effect.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ...._ncnn.ports import format_shape
from ...._ncnn.schema import MOST_AXES
from .builder import Builder
from .expressions import Blob
from .sizes import (
    Dim,
    Shape,
    broadcast,
    is_dynamic,
    is_equal,
    magnitude,
    on_sample,
    plain,
    quotient,
)


class Factor(NamedTuple):
    """A part of an axis. One step along it is `stride` values in the blob; 0 repeats them."""

    size: Dim
    stride: Dim


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    merged: list[Factor] = []
    for size, stride in (x for x in factors if x.size != 1):
        if merged and merged[-1].stride == size * stride:
            size *= merged.pop().size
        merged.append(Factor(size, stride))
    return tuple(merged)


def _contiguous(shape: Sequence[Dim]) -> list[Factor]:
    return [Factor(plain(x), math.prod(map(plain, shape[i + 1 :]))) for i, x in enumerate(shape)]


def _regrouped(factors: Iterable[Factor], shape: Sequence[Dim]) -> list[tuple[Factor, ...]] | None:
    """The factors, grouped into other axes.

    None where an axis would end in the middle of a row of some factor.
    """
    left, axes = list(_merged(factors)), []
    for wanted in map(plain, shape):
        axis = []
        while wanted != 1:
            size, stride = left.pop(0)
            if (rest := quotient(size, wanted)) not in (None, 1):
                left.insert(0, Factor(rest, stride))
                size, stride = wanted, stride * rest
            axis.append(Factor(size, stride))
            if (wanted := quotient(wanted, size)) is None:
                return None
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
    def of(cls, net: Builder, blob: Blob, shape: Sequence[Dim]) -> Self:
        if (size := math.prod(shape)) != math.prod(blob.shape):
            assert is_equal(size, math.prod(blob.shape))
            blob = net.relabel(net.reshape(blob, [math.prod(blob.shape)]), [size])
        return cls(net, blob, tuple(_merged([x]) for x in _contiguous(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(x.size for x in axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def reshape(self, shape: Sequence[Dim]) -> Self:
        known = math.prod(size for size in shape if size != -1)
        shape = [self.size // known if size == -1 else size for size in shape]
        if not is_equal(math.prod(shape), self.size):
            before, after = (format_shape(on_sample(x)) for x in (self.shape, shape))
            raise ValueError(f"{before} cannot be reshaped to {after}")
        is_same = math.prod(shape) == self.size
        if is_same and (axes := _regrouped(itertools.chain(*self.axes), shape)) is not None:
            return replace(self, axes=tuple(axes))
        return self.of(self.net, self._in_order(), shape)

    def transpose(self, order: Sequence[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def expand(self, shape: Sequence[Dim]) -> Self:
        shape = broadcast(shape, self.shape)
        x = replace(self, axes=((),) * (len(shape) - self.ndim) + self.axes)
        if any(own not in (1, size) for own, size in zip(x.shape, shape, strict=True)):
            x = x.narrowed()
            is_kept = map(operator.eq, on_sample(x.shape), on_sample(shape))
            sizes = zip(x.shape, shape, is_kept, strict=True)
            x = x._relabeled([size if kept and own != 1 else 1 for own, size, kept in sizes])
        pairs = zip(x.axes, shape, strict=True)
        return replace(x, axes=tuple(axis or _merged([Factor(size, 0)]) for axis, size in pairs))

    def _relabeled(self, shape: Sequence[Dim]) -> Self:
        """The view with other expressions for its sizes, which are assumed to be equal."""
        if (order := self.memory_order()) is None:
            return self.copied()._relabeled(shape)
        blob, moved = self.blob, [axis for axis in order if self.shape[axis] != 1]
        if [size for size in blob.shape if size != 1] == [self.shape[axis] for axis in moved]:
            sizes = [1 if size == 1 else shape[moved.pop(0)] for size in blob.shape]
        else:
            blob, sizes = self.net.reshape(blob, [self.size]), [math.prod(shape)]
        lying = self.of(self.net, self.net.relabel(blob, sizes), [shape[axis] for axis in order])
        return lying.transpose(np.argsort(order).tolist())

    def narrowed(self, keep: Collection[int] = ()) -> Self:
        """The view with size 1 along the axes that only repeat values, but for those to `keep`."""
        varies = [any(factor.stride != 0 for factor in axis) for axis in self.axes]
        axes = (axis if i in keep or varies[i] else () for i, axis in enumerate(self.axes))
        return replace(self, axes=tuple(axes))

    def memory_order(self) -> list[int] | None:
        """The order of the axes in which this is the blob as it lies, if there is one."""
        axes = [_merged(axis) for axis in self.axes]
        if any(len(x) > 1 or (x and x[0].stride == 0) for x in axes):
            return None
        strides = {i: magnitude(x[0].stride) for i, x in enumerate(axes) if x}
        moved = iter(sorted(strides, key=strides.__getitem__, reverse=True))
        return [next(moved) if x else index for index, x in enumerate(axes)]

    def copied(self) -> Self:
        """A blob with the view's axes in order."""
        return self.of(self.net, self._in_order(), self.shape)

    def as_blob(self, shape: Sequence[Dim]) -> Blob:
        return self.net.reshape(self._in_order(), shape)

    def _in_order(self) -> Blob:
        factors = _merged(itertools.chain(*self.axes))
        blob = _permuted(self.net, self.blob, _merged(x for x in factors if x.stride != 0))
        for index, (count, stride) in enumerate(factors):
            if stride == 0:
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
        inner = ((s for s in places if magnitude(s) <= magnitude(x.stride)) for x in own)
        within = [places[max(strides, key=magnitude)] for strides in inner]
        return net.permute(blob, np.argsort(within, kind="stable").tolist())
    lying = sorted(wanted, key=lambda x: magnitude(x.stride), reverse=True)
    if len(wanted) <= MOST_AXES:
        whole = net.reshape(blob, [x.size for x in lying])
        return net.permute(whole, [lying.index(x) for x in wanted])
    # Four axes are enough to swap two neighbouring runs of factors. Take the swap that joins most.
    best: tuple[list[Dim], tuple[Factor, ...]] | None = None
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
    if len(blob.shape) != 3 or is_dynamic(blob.shape[0]):
        return None
    channels, height, width = blob.shape

    def gives(shape: Sequence[Dim], order: Sequence[int]) -> bool:
        factors = _contiguous(shape)
        is_whole = math.prod(shape) == channels * height * width
        return is_whole and _merged(factors[axis] for axis in order) == tuple(wanted)

    n, plane = wanted[1].size, height * width
    if plane != 1 and not is_dynamic(n) and gives((n, channels // n, plane), (1, 0, 2)):
        return net.shuffle_channels(blob, n)
    if is_dynamic(n := wanted[-1].size):
        return None
    if gives((channels // n**2, n, n, height, width), (0, 3, 1, 4, 2)):
        return net.shuffle_pixels(blob, n, blocks_first=False)
    if gives((n, n, channels // n**2, height, width), (2, 3, 0, 4, 1)):
        return net.shuffle_pixels(blob, n, blocks_first=True)
    return None
