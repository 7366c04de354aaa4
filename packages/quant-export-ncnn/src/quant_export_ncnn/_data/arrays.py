"""Read .npy and .npz files a row at a time, so that memory does not grow with them.

Only the header is parsed and the rest is taken as plain numbers: nothing is ever unpickled.
"""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._errors import QuantizeError, one_line
from .._ncnn.graph import Array
from .._support import limits


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile and numpy raise all sorts on damaged files.
        raise QuantizeError(
            f"Cannot read {name}: {one_line(error)}. Save it again with numpy.save or numpy.savez."
        ) from error


@dataclass(frozen=True)
class StoredArray:
    """An array whose header has been read."""

    name: str
    file: IO[bytes]
    size: int  # Bytes after the header.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool

    def check(self) -> None:
        if self.dtype.kind not in "fiub":
            what = (
                "pickled Python objects, which are never loaded"
                if self.dtype.hasobject
                else self.dtype
            )
            raise QuantizeError(
                f"{self.name} holds {what}. Save plain numbers; samples of different sizes can "
                "each have their own file in a folder."
            )
        needed = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or self.size < needed:
            raise QuantizeError(
                f"{self.name} is truncated: it has {self.size:,} of {needed:,} bytes. "
                "Save it again."
            )
        if self.size > needed:
            raise QuantizeError(
                f"{self.name} goes on after its first array, as when numpy.save is called several "
                "times on one file. Save numpy.stack(arrays) once, or give each a file of its own."
            )
        if self.fortran and needed > limits.UNSTREAMED_BYTES:
            raise QuantizeError(
                f"{self.name} is in Fortran order, for which the limit is 1 GiB. "
                "Save numpy.ascontiguousarray(array) instead."
            )

    def whole(self) -> Array:
        return self._read(self.shape)

    def __iter__(self) -> Iterator[Array]:
        if self.fortran:
            return iter(self.whole())
        return (self._read(self.shape[1:]) for _ in range(self.shape[0]))

    def _read(self, shape: tuple[int, ...]) -> Array:
        with _reading(self.name):
            values = np.frombuffer(
                self.file.read(math.prod(shape) * self.dtype.itemsize), self.dtype
            )
            return values.reshape(shape, order="F" if self.fortran else "C")


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """The file's arrays by key. That of an .npy file has the key ""."""
    with contextlib.ExitStack() as stack:
        with _reading(path):
            if path.suffix.lower() == ".npy":
                file = stack.enter_context(path.open("rb"))
                arrays = {"": _read_header(str(path), file, path.stat().st_size)}
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                arrays = {
                    key: _read_header(
                        f"{path}[{key!r}]", stack.enter_context(archive.open(info)), info.file_size
                    )
                    for info in archive.infolist()
                    if (key := info.filename.removesuffix(".npy")) != info.filename
                }
        yield arrays


def _read_header(name: str, file: IO[bytes], size: int) -> StoredArray:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    return StoredArray(name, file, size - file.tell(), shape, dtype, fortran)
