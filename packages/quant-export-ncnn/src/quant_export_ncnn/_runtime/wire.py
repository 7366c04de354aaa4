"""Messages between two processes: a line of JSON through a pipe, and arrays.

On Linux the arrays lie in shared memory, which spares two copies. Elsewhere they follow the line.
"""

import io
import itertools
import json
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ncnn.graph import Array

_ALIGNMENT = 64
_GREETING = b"\0quant-ncnn\n"


class Message(NamedTuple):
    fields: dict[str, Any]
    arrays: Sequence[Array] = ()


def new_shared_memory() -> int | None:
    """A file descriptor for both ends of one `Wire`, where the system has such a thing."""
    try:
        return os.memfd_create("quant-ncnn")
    except (AttributeError, OSError):
        return None


class Wire:
    """One direction. What `receive` gives is valid only until the other end sends again."""

    def __init__(self, pipe: io.BufferedIOBase, shared: int | None) -> None:
        self._pipe, self._shared = pipe, shared
        self._memory: mmap.mmap | bytes = b""

    def close(self) -> None:
        if self._shared is not None:
            os.close(self._shared)
        self._pipe.close()

    def greet(self) -> None:
        """Mark where the messages start: Python's own start-up may have printed to the pipe."""
        self._pipe.write(_GREETING)
        self._pipe.flush()

    def await_greeting(self) -> None:
        while not (line := self._pipe.readline()).endswith(_GREETING):
            if not line:
                raise EOFError

    def send(self, message: Message) -> None:
        layouts = [(array.dtype.str, array.shape) for array in message.arrays]
        places = self._places(layouts)
        for place, array in zip(places, message.arrays, strict=False):
            np.copyto(place, array)
        self._pipe.write(json.dumps([message.fields, layouts, bool(places)]).encode() + b"\n")
        for array in () if places else message.arrays:
            self._pipe.write(np.ravel(array).view(np.uint8).data)
        self._pipe.flush()

    def receive(self) -> Message:
        """Raises EOFError when the other process is gone."""
        line = self._pipe.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        fields, layouts, is_shared = json.loads(line)
        if is_shared:
            return Message(fields, self._places(layouts))
        arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
        for array in arrays:
            if self._pipe.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise EOFError
        return Message(fields, arrays)

    def _places(self, layouts: Sequence[tuple[str, Sequence[int]]]) -> list[Array]:
        """The places for such arrays in the shared memory, which only grows."""
        sizes = [np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layouts]
        *starts, end = itertools.accumulate((x + -x % _ALIGNMENT for x in sizes), initial=0)
        if self._shared is None or not end:
            return []
        if end > len(self._memory):
            if end > os.fstat(self._shared).st_size:
                try:
                    os.ftruncate(self._shared, end)
                except OSError:  # A limit on the size of files applies to it.
                    return []
            self._memory = mmap.mmap(self._shared, end)
        pairs = zip(layouts, starts, strict=True)
        return [np.ndarray(shape, dtype, self._memory, start) for (dtype, shape), start in pairs]
