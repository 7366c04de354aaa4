"""Hold arrays to the model's inputs, and cut batches into single samples."""

import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import Input, format_shape
from .._support import limits

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class PhotoFacts:
    """The photo that a sample was made of. Pairs have the width first.

    Attributes:
        scale, offset: What takes a place in the photo to one in the model's input.
        is_blank: Whether it has one colour, which a letterbox would hide.
    """

    path: Path | None
    size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[int, int]
    is_blank: bool
    is_dark: bool


@dataclass(frozen=True)
class Sample:
    """One finite array per input, in its shape and dtype. `name` lets the user find it.

    Attributes:
        left_out: The positions of the inputs that the data lacks, which have their default.
        starts_sequence: Whether it is the first of several frames in a file or an array.
        in_loop: For a streaming model, the arrays with the int8 model's own states.
    """

    name: str
    arrays: tuple[Array, ...]
    photo: PhotoFacts | None = None
    left_out: tuple[int, ...] = ()
    starts_sequence: bool = False
    in_loop: tuple[Array, ...] | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def checksum(self) -> int:
        return functools.reduce(lambda start, x: zlib.crc32(x.data, start), self.arrays, 0)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape for array in self.arrays)

    def with_own_states(self) -> "Sample":
        """The sample as the int8 model gets it."""
        return replace(self, arrays=self.in_loop) if self.in_loop else self


def pick(by_key: Mapping[Any, T], inputs: Sequence[Input], name: str) -> list[T | None]:
    """One value per input, by ONNX or ncnn name. Other keys, such as labels, are ignored.

    None stands for an input that is left out, and has a default.
    """
    needed = [spec for spec in inputs if spec.default is None]
    if len(by_key) == len(needed) == 1:
        return [next(iter(by_key.values())) if spec in needed else None for spec in inputs]
    keys = [spec.name if spec.name in by_key else f"in{i}" for i, spec in enumerate(inputs)]
    pairs = zip(inputs, keys, strict=True)
    if missing := [spec.name for spec, key in pairs if key not in by_key and spec in needed]:
        has = "one array" if list(by_key) == [""] else f"the keys {list(by_key)}"
        raise QuantizeError(
            f"{name} has {has}, and nothing for the model's inputs {missing}. "
            "Give an .npz file or a dict keyed by input name."
        )
    return [by_key.get(key) for key in keys]


def fitted_shape(shape: tuple[int, ...], spec: Input) -> tuple[int, ...] | None:
    """`shape` with the axes of size 1 that it leaves out, or None if it cannot be a batch."""
    missing = len(spec.shape) - len(shape)
    ones = [axis for axis, size in enumerate(spec.shape) if size == 1]
    if not 0 <= missing <= len(ones):
        return None
    ones.sort(key=lambda axis: axis != spec.batch_axis)
    for axis in sorted(ones[:missing]):
        shape = (*shape[:axis], 1, *shape[axis:])
    for axis, (size, wanted) in enumerate(zip(shape, spec.shape, strict=True)):
        is_empty = size == 0 and not spec.may_be_empty
        if axis != spec.batch_axis and (is_empty or wanted not in (None, size)):
            return None
    return shape


def require_fit(shape: tuple[int, ...], spec: Input, name: str) -> tuple[int, ...]:
    fitted = fitted_shape(shape, spec)
    if fitted is None:
        advice = "Reshape the data, or check that it was made for this model."
        if spec.batch_axis is None and shape[1:] == spec.shape[1:] != ():
            advice = "If the input's first axis is a batch, export the model with a batch of 1."
        elif len(shape) >= 3 and fitted_shape((*shape[:-3], shape[-1], *shape[-3:-1]), spec):
            advice = "The channels come last in the data: move them before the height."
        raise QuantizeError(
            f"{name} has the shape {format_shape(shape)}, but the input {spec.name!r} takes "
            f"{format_shape(spec.shape)}. {advice}"
        )
    values = math.prod(size for axis, size in enumerate(fitted) if axis != spec.batch_axis)
    if values > limits.SAMPLE_VALUES:
        raise QuantizeError(
            f"{name} has {values:,} values a sample, and the limit is {limits.SAMPLE_VALUES:,}. "
            "Cut it into smaller samples."
        )
    return fitted


def split_batch(
    arrays: Sequence[Array | None], inputs: Sequence[Input], name: str
) -> Iterator[Sample]:
    """Each sample of a batch, which may be a batch of one without its batch axis."""
    pairs = [
        (array.reshape(require_fit(array.shape, spec, name)), spec)
        for array, spec in zip(arrays, inputs, strict=True)
        if array is not None
    ]
    sizes = {s.name: a.shape[s.batch_axis] for a, s in pairs if s.batch_axis is not None}
    if len(set(sizes.values())) > 1:
        raise QuantizeError(f"{name} has batches of different sizes, {sizes}. Make them equal.")
    count = max(sizes.values(), default=1)
    for index in range(count):
        label = name if count == 1 else f"{name}, row {index}"
        rows = {
            s.name: a if s.batch_axis is None else a.take([index], s.batch_axis) for a, s in pairs
        }
        given = (_cast(rows[s.name] if s.name in rows else _default(s), s, label) for s in inputs)
        left_out = tuple(place for place, spec in enumerate(inputs) if spec.name not in rows)
        starts = count > 1 and not index
        yield Sample(label, tuple(given), left_out=left_out, starts_sequence=starts)


def _default(spec: Input) -> Array:
    array = np.array(spec.default)
    return array if array.ndim else np.broadcast_to(array, [size or 1 for size in spec.shape])


def _cast(array: Array, spec: Input, name: str) -> Array:
    """Always a copy, since a loader may fill the same buffer again."""
    with np.errstate(all="ignore"):
        cast = np.array(array, spec.dtype, order="C")
        exact = cast.dtype.kind == "f" or np.array_equal(cast.astype(np.int32), array)
    if not np.isfinite(cast).all():
        raise QuantizeError(
            f"{name} has NaN or infinity in the input {spec.name!r}. Repair or remove that sample."
        )
    if not exact:
        raise QuantizeError(
            f"{name} has values that the {spec.dtype} input {spec.name!r} cannot take: fractions, "
            "or numbers too large for it or for ncnn's 32 bits. Check the data."
        )
    return cast
