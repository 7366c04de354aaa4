"""Messages between the two processes: a line of JSON, then the raw bytes of its arrays."""

import io
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ncnn.graph import Array


class Message(NamedTuple):
    fields: dict[str, Any]
    arrays: Sequence[Array] = ()


def send(pipe: io.BufferedIOBase, message: Message) -> None:
    layouts = [(array.dtype.str, array.shape) for array in message.arrays]
    pipe.write(json.dumps([message.fields, layouts]).encode() + b"\n")
    for array in message.arrays:
        pipe.write(np.ravel(array).view(np.uint8).data)
    pipe.flush()


def receive(pipe: io.BufferedIOBase) -> Message:
    """Raises EOFError when the other process is gone."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields, layouts = json.loads(line)
    arrays = [np.empty(shape, dtype) for dtype, shape in layouts]
    for array in arrays:
        if pipe.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
    return Message(fields, arrays)
