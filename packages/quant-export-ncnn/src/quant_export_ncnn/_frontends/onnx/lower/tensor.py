"""Arithmetic on views. Constants are numpy arrays, and the functions here take either."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...._ncnn.graph import Array
from ...._ncnn.schema import FLOAT_MAX, MOST_AXES
from .builder import Builder
from .expressions import Blob
from .sizes import Dim, Shape, broadcast, is_dynamic, magnitude
from .views import View

Value = Any  # A `Tensor`, an array or a number. Checked types would need a cast at each operator.
_IN_NUMPY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


class UnsupportedError(Exception):
    """ncnn cannot compute a node. The message says why, to follow the node's name."""


def _operator(kind: str, reverse: bool = False) -> Callable[[Tensor, Value], Value]:
    return lambda x, other: binary(kind, other, x) if reverse else binary(kind, x, other)


class Tensor(View):
    """Values that depend on the model's input. Integers and booleans are held as floats."""

    __array_ufunc__ = None  # So that an array leaves an operator to us.
    __add__, __radd__ = _operator("add"), _operator("add")
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reverse=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reverse=True)

    def unary(self, kind: str) -> Tensor:
        return replace(self, blob=self.net.unary(kind, self.blob))

    def activation(self, kind: str, *arguments: float) -> Tensor:
        return replace(self, blob=self.net.activation(kind, self.blob, *arguments))

    def clip(self, low: float, high: float) -> Tensor:
        if low == 0 and high >= FLOAT_MAX:
            return self.activation("ReLU")
        return self.activation("Clip", low, high)

    def in_memory(self) -> tuple[Tensor, list[int]]:
        """The tensor and its `memory_order`, for which it is copied if need be."""
        order = self.memory_order()
        return (self.copied(), list(range(self.ndim))) if order is None else (self, order)


def as_tensor(net: Builder, x: Value) -> Tensor:
    """A constant as a tensor, which can have dynamic sizes."""
    if isinstance(x, Tensor):
        return x
    values = narrowed(x)
    sizes = [size for size in values.shape if size > 1]
    blob = net.constant(values.reshape(sizes if 0 < len(sizes) <= MOST_AXES else [-1]))
    return Tensor.of(net, blob, values.shape).expand(np.shape(x))


def count_up(net: Builder, count: Dim) -> Value:
    """numpy's `arange`."""
    return Tensor.of(net, net.count_up(count), [count]) if is_dynamic(count) else np.arange(count)


def expand(net: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    if isinstance(x, Tensor) or is_dynamic(*broadcast(shape, np.shape(x))):
        return as_tensor(net, x).expand(shape)
    return np.broadcast_to(x, broadcast(shape, np.shape(x)))


def aligned(x: Value, shape: Sequence[Dim]) -> Value:
    """An operand with the rank of the result, and size 1 where it does not vary."""
    if isinstance(x, Tensor):
        return x.expand(shape).narrowed()
    return narrowed(np.reshape(x, (1,) * (len(shape) - np.ndim(x)) + np.shape(x)))


def narrowed(x: Value) -> Value:
    """The tensor with size 1 along the axes on which it does not vary."""
    if isinstance(x, Tensor):
        return x.narrowed()
    x = np.asarray(x)
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if not x.strides[axis] or (x == first).all() else x
    return x


def moved(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return x.transpose(order)


def as_blob(net: Builder, x: Value, shape: Sequence[Dim]) -> Blob:
    return x.as_blob(shape) if isinstance(x, Tensor) else net.constant(x.reshape(shape))


def lead_of(values: Sequence[Value]) -> Tensor:
    """The one whose layout the others are brought to, so that the least is moved."""

    def merit(x: Tensor) -> tuple[object, bool, bool, int]:
        order = x.memory_order()
        return magnitude(x.size), order is not None, order == list(range(x.ndim)), -x.blob.age

    return max((x for x in values if isinstance(x, Tensor)), key=merit)


@dataclass(frozen=True)
class Layout:
    """How the axes of a tensor lie in a blob.

    Attributes:
        groups: For each axis of a blob, the axes of a tensor that it holds. The others have size 1.
    """

    net: Builder
    groups: list[list[int]]

    @classmethod
    def of(cls, lead: Tensor, keys: Mapping[int, Hashable]) -> Layout:
        """The layout for these axes.

        `keys` has the axes in memory order. Neighbours with one key may share a blob's axis.
        """
        left, own = list(keys), list[list[int]]()
        for size in lead.blob.shape:
            own.append(group := [left.pop(0)] if left and size == lead.shape[left[0]] else [])
            while left and magnitude(math.prod(lead.shape[i] for i in group)) < magnitude(size):
                group.append(left.pop(0))
        layout = cls(lead.net, own)
        is_apart = all(len({keys[axis] for axis in group}) < 2 for group in own)
        if not left and is_apart and layout._sizes(lead.shape) == lead.blob.shape:
            return layout
        return cls(lead.net, [list(x) for _, x in itertools.groupby(keys, keys.get)] or [[]])

    def axis_of(self, axis: int) -> int:
        return next(index for index, group in enumerate(self.groups) if axis in group)

    def blob(self, x: Value) -> Blob:
        return as_blob(self.net, x.transpose(self._order(x.ndim)), self._sizes(x.shape))

    def tensor(self, blob: Blob, shape: Sequence[Dim]) -> Tensor:
        order = self._order(len(shape))
        lying = Tensor.of(self.net, blob, [shape[axis] for axis in order])
        return lying.transpose(np.argsort(order).tolist())

    def _sizes(self, shape: Sequence[Dim]) -> Shape:
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def _order(self, rank: int) -> list[int]:
        held = list(itertools.chain(*self.groups))
        return held + [axis for axis in range(rank) if axis not in held]


def along(x: Tensor, axes: Collection[int]) -> tuple[Tensor, Layout]:
    """The tensor in a layout where no axis of the blob holds both some of `axes` and others."""
    x, order = x.narrowed(keep=axes).in_memory()
    return x, Layout.of(x, {i: i in axes for i in order if i in axes or x.shape[i] != 1})


def binary(kind: str, a: Value, b: Value) -> Value:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return _IN_NUMPY[kind](np.asarray(a, np.float32), np.asarray(b, np.float32))
    a, b = (x if isinstance(x, Tensor) else np.asarray(x, np.float32) for x in (a, b))
    shape = broadcast(a.shape, b.shape)
    a, b = (aligned(x, shape) for x in (a, b))
    if not isinstance(a, Tensor) and kind in ("add", "mul", "max", "min"):
        a, b = b, a
    if not isinstance(b, Tensor) and b.size == 1:
        if b.item() != _NEUTRAL.get(kind):
            a = replace(a, blob=a.net.with_number(kind, a.blob, b.item(), number_first=False))
        return a.expand(shape)
    if not isinstance(a, Tensor) and a.size == 1:
        blob = b.net.with_number(kind, b.blob, a.item(), number_first=True)
        return replace(b, blob=blob).expand(shape)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and _lie_alike(a, b):
        return replace(a, blob=a.net.binary(kind, a.blob, b.blob)).expand(shape)
    sizes = broadcast(a.shape, b.shape)
    lead, order = lead_of([a, b]).in_memory()
    varies = {i: (a.shape[i] != 1, b.shape[i] != 1) for i in order if sizes[i] != 1}
    layout = Layout.of(lead, varies)
    if len(layout.groups) > MOST_AXES:
        a, b = expand(lead.net, a, sizes), expand(lead.net, b, sizes)
        layout = Layout(lead.net, [order])
    blob = lead.net.binary(kind, layout.blob(a), layout.blob(b))
    return layout.tensor(blob, sizes).expand(shape)


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    return a.axes == b.axes and a.blob.shape == b.blob.shape


def reduce(kind: str, x: Tensor, axes: Collection[int]) -> Tensor:
    """The reduced axes stay, with size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not (axes := [axis for axis in axes if x.shape[axis] != 1]):
        return x.unary("square") if kind == "sum of squares" else x
    x, layout = along(x, axes)
    if len(layout.groups) > MOST_AXES:
        first = reduce(kind, x, axes[:1])
        return reduce("sum" if kind == "sum of squares" else kind, first, axes[1:]).expand(shape)
    blob = x.net.reduce(kind, layout.blob(x), sorted(set(map(layout.axis_of, axes))))
    left = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return layout.tensor(blob, left).expand(shape)


def is_positive(x: Tensor) -> Tensor:
    """1 or 0."""
    return x.clip(0, 1).unary("ceil")


def only_where(condition: Value, x: Value) -> Value:
    """`x` or 0. A product would make NaN of an infinite `x`, as a mask is in fp16."""
    if not isinstance(x, Tensor) and np.abs(x).max() < 2**15:
        return binary("mul", condition, x) if np.any(x) else np.float32(0)
    limit = binary("max", (condition * 2 - 1) * FLOAT_MAX, 0)
    return binary("max", binary("min", x, limit), 0 - limit)


def where(condition: Value, a: Value, b: Value) -> Value:
    # The values come first, so that the result has its sizes in their terms.
    shape = broadcast(*(getattr(x, "shape", ()) for x in (a, b, condition)))
    net = lead_of([condition, a, b]).net
    if not isinstance(condition := narrowed(condition), Tensor):
        if condition.size == 1:
            return expand(net, a if condition.item() else b, shape)
        condition = condition.astype(np.float32)
    a, b = narrowed(a), narrowed(b)
    return expand(net, binary("add", only_where(condition, a), only_where(1 - condition, b)), shape)


def matmul(a: Value, b: Value) -> Tensor:
    """The matrix product, for ranks of two or more. It never becomes a layer with weights."""
    net = lead_of([a, b]).net
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    sizes = [size for size in batch if size != 1]
    sizes = sizes if len(sizes) <= MOST_AXES - 2 else [math.prod(sizes)]
    # Attention's keys lie with their features innermost.
    is_transposed = isinstance(b, Tensor) and any(x.stride == 1 for x in b.axes[-2])

    def blob(x: Value) -> Blob:
        if math.prod(x.shape[:-2]) == 1:
            return as_blob(net, x, (*[1] * len(sizes), *x.shape[-2:]))
        return as_blob(net, expand(net, x, (*batch, 1, 1)), (*sizes, *x.shape[-2:]))

    product = net.matmul(blob(a), blob(moved(b, -1, -2) if is_transposed else b), is_transposed)
    return Tensor.of(net, product, (*batch, a.shape[-2], b.shape[-1]))


def by_rows(x: Tensor, count: int, make: Callable[[Blob], Blob], sizes: Sequence[int]) -> Tensor:
    """`make` gets a matrix whose rows are the last `count` axes, and gives rows of `sizes`."""
    first, shape = x.ndim - count, x.shape
    x = x.narrowed(keep=range(first, x.ndim))
    rows = [axis for axis in x.memory_order() or range(x.ndim) if axis < first]
    blob = make(Layout(x.net, [rows, list(range(first, x.ndim))]).blob(x))
    result = Layout(x.net, [rows]).tensor(blob, (*x.shape[:first], *sizes))
    return result.expand((*shape[:first], *sizes))


def linear(x: Tensor, weight: Array) -> Tensor:
    """A linear layer over the last axis. `weight` is ``[outputs, inputs]``."""

    def make(rows: Blob) -> Blob:
        # A decoder's one token stays a row, which can be rounded by its own range.
        is_vector = rows.shape[0] == 1 and not x.net.growing
        return x.net.linear(x.net.reshape(rows, rows.shape[is_vector:]), weight)

    return by_rows(x, 1, make, [len(weight)])
