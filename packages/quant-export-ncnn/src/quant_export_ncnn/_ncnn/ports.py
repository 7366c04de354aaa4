"""A model's inputs and outputs, as ONNX declares them and as ncnn takes them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._errors import QuantizeError, require_sizes
from .graph import Array
from .schema import MOST_AXES

Shape = tuple[int | None, ...]  # None is an axis of any size.
IfEmpty = Literal["fed", "computed"]
ShapeOption = Sequence[int] | Mapping[str, Sequence[int]]


def common_shape(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=False))


def shapes_by_index(names: list[str], shape: ShapeOption | None) -> dict[int, tuple[int, ...]]:
    if shape is None:
        return {}
    if not isinstance(shape, Mapping):
        if len(names) > 1:
            raise QuantizeError(
                f"The model has the inputs {names}, so --shape must say which it is for, "
                f"as in --shape {names[0]}=1,3,224,224."
            )
        shape = {names[0]: shape}
    indices = {f"in{i}": i for i in range(len(names))} | {name: i for i, name in enumerate(names)}
    for name in shape:
        if name not in indices:
            raise QuantizeError(f"--shape names {name!r}, but the model's inputs are {names}.")
    return {indices[name]: tuple(require_sizes("--shape", sizes)) for name, sizes in shape.items()}


def format_shape(shape: Sequence[int | None]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def format_shapes(shapes: Iterable[Sequence[int | None]]) -> str:
    return ", ".join(map(format_shape, shapes))


@dataclass(frozen=True, kw_only=True)
class Input:
    """What one sample must look like. Its batch axis, if it has one, has size 1.

    Attributes:
        default: The value of an input that a sample may leave out, as nested lists or one number.
        may_be_empty: Whether its dynamic axis may have size 0, as that of a cache does at first.
    """

    name: str
    shape: Shape
    dtype: str
    batch_axis: int | None
    default: Any = None
    may_be_empty: bool = False


@dataclass(frozen=True, kw_only=True)
class Port:
    """The ncnn blob of an input or output. Of more than four axes, it has the first ones merged.

    Attributes:
        blob: It is empty for an input that ncnn does not take, since it has one value only.
        batch_axis: The ONNX axis that it lacks.
        rows: For indices, the length of their table. ncnn would take any negative one for 0.
        if_empty: For an input that may be, whether ncnn is fed it all the same, or computes it.
    """

    blob: str
    batch_axis: int | None
    dtype: str = "float32"
    rows: int = 0
    if_empty: IfEmpty | None = None

    def to_ncnn(self, array: Array) -> Array:
        array = np.atleast_1d(array).astype(self.dtype, copy=False)
        array = np.where(array < 0, array + self.rows, array) if self.rows else array
        array = array[None] if self.batch_axis is None else np.moveaxis(array, self.batch_axis, 0)
        array = array[:, None] if array.ndim == 1 else array  # One number, such as a length.
        is_merged = array.ndim > MOST_AXES + 1
        return array.reshape(len(array), -1, *array.shape[1 - MOST_AXES :]) if is_merged else array

    def from_ncnn(self, array: Array, shape: Shape) -> Array:
        """Give the array the ONNX `shape` where it can have it."""
        known, free = math.prod(filter(None, shape)), shape.count(None)
        if len(array) == 1 and (array.size == known or (free == 1 and array.size % known == 0)):
            return array.reshape([size or -1 if free == 1 else size or 1 for size in shape])
        if self.batch_axis is not None and self.batch_axis < array.ndim:
            array = np.moveaxis(array, 0, self.batch_axis)
        if array.ndim == len(shape):
            return array
        sizes = [size for size in array.shape if size != 1]  # ncnn drops axes of size 1.
        if len(sizes) != sum(size != 1 for size in shape):
            return array[0] if array.ndim > len(shape) and len(array) == 1 else array
        return array.reshape([1 if size == 1 else sizes.pop(0) for size in shape])


def make_feed(ports: Sequence[Port], arrays: Sequence[Array]) -> Mapping[str, Array]:
    return {
        port.blob: port.to_ncnn(array)
        for port, array in zip(ports, arrays, strict=True)
        if port.blob and (array.size or port.if_empty != "computed")
    }
