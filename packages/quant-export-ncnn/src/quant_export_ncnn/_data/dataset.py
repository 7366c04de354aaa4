"""One stream of samples from any form of data, read once and never held whole."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._errors import QuantizeError, as_path, one_line
from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .._support import machine
from .arrays import open_arrays
from .files import PhotoList, find_files, is_array_file
from .fitting import PhotoFacts, Sample, fitted_shape, pick, require_fit, split_batch
from .images import read_photo, to_rgb
from .preprocess import Preprocess

Data = str | os.PathLike[str] | Image.Image | Iterable[Any] | PhotoList
_DARK = 16  # What is left of 12 bits in a file of 16.
_MOST_DECODERS = 5  # Each holds a photo at its full size.
_AHEAD_BYTES, _MOST_AHEAD = 2**26, 100  # Decoded while the model is still being converted.


class Dataset:
    """The samples of `data`.

    Attributes:
        title: What to call the data in messages.
        total: The number of samples, if it is known before reading them.
    """

    def __init__(
        self,
        data: Data,
        inputs: Sequence[Input],
        recipe: Callable[[], Preprocess],
        warn: Callable[[str], None],
        title: str = "data",
        reading: Callable[..., None] = lambda *_: None,
    ) -> None:
        """`recipe` is called only if there are photos, and `reading` with the files to be read."""
        self._reading = reading
        self._data = data
        self._inputs = inputs
        self._recipe = recipe
        self._files: list[Path] = []
        self.title = title
        self.total: int | None = None
        if isinstance(data, PhotoList):
            self.title, self._files, self.total = data.title, data.files, len(data.files)
            reading(*self._files)
        elif isinstance(data, str | os.PathLike):
            self.title = os.fspath(data)
            path = as_path(f"--{title.replace('_', '-')}", data)
            self._files = find_files(path, warn)
            reading(path, *self._files)
            if not is_array_file(self._files[0]):
                self.total = len(self._files)
        elif not isinstance(data, Iterable | Image.Image) and not hasattr(data, "__getitem__"):
            raise QuantizeError(f"The data is a {type(data).__name__}. Give a path or an iterable.")

    def __iter__(self) -> Iterator[Sample]:
        empty = True
        for sample in self._samples():
            empty = False
            yield sample
        if empty:
            raise QuantizeError(
                f"There are no samples in {self.title}. Give at least one, and mind that an "
                "iterator can be read only once."
            )

    def _samples(self) -> Iterator[Sample]:
        data = self._data
        if self.total or isinstance(data, PhotoList):
            yield from self._photo_files()
        elif isinstance(data, str | os.PathLike):
            for path in self._files:
                yield from self._file(path)
        elif isinstance(data, Image.Image):
            yield from self._item(data, self.title)
        elif isinstance(data, Mapping) or hasattr(data, "__array__"):
            yield from self._stack(self._arrays(data, self.title), self.title)
        else:
            for index, item in enumerate(data):
                yield from self._item(item, f"{self.title}[{index}]")

    def _photo_files(self) -> Iterator[Sample]:
        """Decodes ahead on other threads, while the model runs."""
        self._recipe()  # Here, so that its errors and warnings come once.
        most, decoders = 1, min(max(machine.usable_cores() // 3, 2), _MOST_DECODERS)
        pool = ThreadPoolExecutor(decoders)
        ahead: deque[Future[list[Sample]]] = deque()
        try:
            for path in self._files:
                ahead.append(pool.submit(list, self._file(path)))
                while len(ahead) > most:
                    [sample] = ahead.popleft().result()
                    room = _AHEAD_BYTES // sample.arrays[0].nbytes
                    most = max(min(room, _MOST_AHEAD), 1)
                    yield sample
            while ahead:
                yield from ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _file(self, path: Path) -> Iterator[Sample]:
        if not is_array_file(path):
            yield from self._photo(read_photo(path), str(path), path)
            return
        with open_arrays(path) as by_key:
            stored = pick(by_key, self._inputs, str(path))
            for array in (x for x in stored if x is not None):
                array.check()
            yield from self._stack(stored, str(path))

    def _photo(self, image: Image.Image, name: str, path: Path | None = None) -> Iterator[Sample]:
        recipe = self._recipe()
        arrays = pick({"": recipe.apply(image, name)}, self._inputs, name)
        (sample,) = split_batch(arrays, self._inputs, name)
        scale, offset = recipe.placement(image.size)
        facts = PhotoFacts(
            path=path,
            size=image.size,
            scale=scale,
            offset=offset,
            is_blank=image.getcolors(maxcolors=1) is not None,
            is_dark=bool(
                np.asarray(image.resize((64, 64), Image.Resampling.NEAREST)).max() < _DARK
            ),
        )
        yield replace(sample, photo=facts)

    def _stack(self, arrays: Sequence[Any], name: str) -> Iterator[Sample]:
        """Arrays, stored or in memory, whose first axis counts samples; or else one sample."""
        given = zip(arrays, self._inputs, strict=True)
        pairs = [(array.shape, spec) for array, spec in given if array is not None]
        if not all(shape and fitted_shape(shape[1:], spec) is not None for shape, spec in pairs):
            for shape, spec in pairs:
                require_fit(shape, spec, name)
            whole = [a if isinstance(a, np.ndarray | None) else a.whole() for a in arrays]
            yield from split_batch(whole, self._inputs, name)
            return
        counts = {spec.name: shape[0] for shape, spec in pairs}
        if len(set(counts.values())) > 1:
            raise QuantizeError(
                f"{name} has different numbers of samples for the inputs: {counts}. The first "
                "axis of each array must count the samples."
            )
        for shape, spec in pairs:
            require_fit(shape[1:], spec, name)
        columns = (itertools.repeat(None) if a is None else map(np.asarray, a) for a in arrays)
        for index, row in enumerate(zip(*columns, strict=False)):
            for sample in split_batch(row, self._inputs, f"{name}[{index}]"):
                starts = not index and max(counts.values()) > 1
                yield replace(sample, starts_sequence=True) if starts else sample

    def _item(self, item: Any, name: str) -> Iterator[Sample]:
        first = item[0] if isinstance(item, tuple | list) and item else item
        if isinstance(first, str | os.PathLike):
            self._reading(Path(first))
            return self._file(Path(first))
        if isinstance(first, Image.Image):
            try:
                image = to_rgb(first)
            except (OSError, ValueError) as error:
                raise QuantizeError(f"Cannot read the photo {name}: {one_line(error)}.") from error
            return self._photo(image, name)
        return split_batch(self._arrays(item, name), self._inputs, name)

    def _arrays(self, item: Any, name: str) -> list[Array | None]:
        """One array per input. What follows them in a tuple, such as a label, is ignored."""
        if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping | tuple):
            item = item[0]
        if isinstance(item, Mapping):
            values = pick(item, self._inputs, name)
        elif isinstance(item, tuple) or (
            isinstance(item, list) and item and hasattr(item[0], "ndim")
        ):
            values = list(item[: len(self._inputs)])
        else:
            values = [item]
        if any(spec.default is None for spec in self._inputs[len(values) :]):
            raise QuantizeError(
                f"{name} has {len(values)} arrays, but the model's inputs are "
                f"{[spec.name for spec in self._inputs]}. Give a dict or a tuple with one for each."
            )
        values += [None] * (len(self._inputs) - len(values))
        pairs = zip(values, self._inputs, strict=True)
        return [
            None if x is None and s.default is not None else to_array(x, name) for x, s in pairs
        ]


def to_array(value: Any, name: str) -> Array:
    if hasattr(value, "detach"):  # A torch tensor, perhaps on a GPU or in bfloat16.
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged lists.
        array = np.array(None)
    if array.dtype.kind not in "fiub":
        raise QuantizeError(
            f"{name} is a {type(value).__name__} and not an array of numbers. "
            "Give arrays, tensors, photos, or dicts or tuples of them."
        )
    return array
