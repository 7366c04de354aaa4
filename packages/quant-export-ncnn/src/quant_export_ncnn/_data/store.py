"""Arrays that are needed again: in memory while they fit an allowance, and beyond it on disk."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, overload

import numpy as np

from .._ncnn.graph import Array

T = TypeVar("T")
K = TypeVar("K")


class SampleStore:
    def __init__(self, folder: Path, allowance: int) -> None:
        self._folder, self._room = folder, allowance

    def put(self, arrays: Mapping[K, Array]) -> Callable[[], dict[K, Array]]:
        """Returns what fetches them. Once that is dropped, their room is free again."""
        keys, size = list(arrays), sum(x.nbytes for x in arrays.values())
        if size <= self._room:
            self._use(size)
            weakref.finalize(held := lambda: dict(arrays), self._use, -size)
            return held
        number, name = tempfile.mkstemp(dir=self._folder)
        with os.fdopen(number, "wb") as file:
            for array in arrays.values():
                np.save(file, array)

        def read() -> dict[K, Array]:
            with Path(name).open("rb") as file:
                return {key: np.load(file) for key in keys}

        weakref.finalize(read, Path(name).unlink, missing_ok=True)
        return read

    def _use(self, size: int) -> None:
        self._room -= size


class Fetched(Sequence[T]):
    """Items that are fetched each time that they are used."""

    def __init__(self, fetchers: Sequence[Callable[[], T]]) -> None:
        self._fetchers = fetchers

    def __len__(self) -> int:
        return len(self._fetchers)

    def __iter__(self) -> Iterator[T]:
        return (fetch() for fetch in self._fetchers)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Fetched[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Fetched[T]":
        found = self._fetchers[index]
        return found() if callable(found) else Fetched(found)

    def where(self, keeps: Callable[[int], bool]) -> "Fetched[T]":
        """The items at the positions that `keeps` accepts."""
        return Fetched([x for index, x in enumerate(self._fetchers) if keeps(index)])
