"""A model's inputs and outputs, as ONNX declares them and as ncnn takes them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ._ncnn.graph import Array

Shape = tuple[int | None, ...]  # None is an axis of any size.


def common_shape(first: Shape, second: Shape) -> Shape:
    return tuple(a if a == b else None for a, b in zip(first, second, strict=False))


def format_shape(shape: Sequence[int | None]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def format_shapes(shapes: Iterable[Sequence[int | None]]) -> str:
    return ", ".join(map(format_shape, shapes))


@dataclass(frozen=True, kw_only=True)
class Input:
    """What one sample must look like. Its batch axis, if it has one, has size 1."""

    name: str
    shape: Shape
    dtype: str
    batch_axis: int | None


@dataclass(frozen=True, kw_only=True)
class Port:
    """The ncnn blob of an input or output. `batch_axis` is the ONNX axis that it lacks."""

    blob: str
    batch_axis: int | None
    dtype: str = "float32"

    def to_ncnn(self, array: Array) -> Array:
        array = np.atleast_1d(array).astype(self.dtype, copy=False)
        return array[None] if self.batch_axis is None else np.moveaxis(array, self.batch_axis, 0)

    def from_ncnn(self, array: Array, shape: Shape) -> Array:
        """Give the array the ONNX `shape` where it can have it: ncnn drops axes of size 1."""
        if self.batch_axis is not None and self.batch_axis < array.ndim:
            array = np.moveaxis(array, 0, self.batch_axis)
        sizes = [size for size in array.shape if size != 1]
        if len(sizes) != sum(size != 1 for size in shape):
            return array[0] if array.ndim > len(shape) and len(array) == 1 else array
        return array.reshape([1 if size == 1 else sizes.pop(0) for size in shape])


def make_feed(ports: Sequence[Port], arrays: Sequence[Array]) -> Mapping[str, Array]:
    return {port.blob: port.to_ncnn(array) for port, array in zip(ports, arrays, strict=True)}
