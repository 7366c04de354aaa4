"""Batches that are kept, to run the model on them again."""

import copy
import random
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ._batches import fields_of, is_dataclass, sample_count, tensors
from ._calling import likely_inputs


def count_of(batch: Any) -> int:
    return sample_count(likely_inputs(batch))


def copied(batch: Any) -> Any:
    """The loader may use its buffers again, and the model may write to its input."""
    try:
        return copy.deepcopy(batch)
    except (TypeError, RuntimeError, copy.Error):
        return batch


class Kept:
    """A fair draw of about so many `samples`, in at most `room` bytes unless that leaves one batch.

    With ``samples=1`` it is the first batch.
    """

    def __init__(self, samples: int, room: int = 0) -> None:
        self._samples, self._room, self._random = samples, room, random.Random(0)
        self._drawn: list[tuple[float, int, int, Any]] = []
        self._bar = 1.0

    def add(self, batch: Any) -> None:
        lot = self._random.random()
        if lot >= self._bar:
            return
        size = sum(x.nbytes for x in tensors(batch))
        self._drawn.append((lot, count_of(batch), size, copied(batch)))
        self._drawn.sort(key=lambda entry: entry[0])
        self._bar *= self._samples > 1
        while len(others := self._drawn[:-1]) > 1 and (
            sum(entry[1] for entry in others) >= self._samples
            or sum(entry[2] for entry in self._drawn) > self._room
        ):
            self._bar = self._drawn.pop()[0]

    @property
    def batches(self) -> list[Any]:
        return [entry[3] for entry in self._drawn]


def sliced(batch: Any, count: int, rows: slice) -> Any:
    """Some of the `count` samples, from whatever in the batch has that length."""
    if isinstance(batch, Tensor):  # A view would take all the batch along when it is copied.
        return batch[rows].clone() if batch.shape[:1] == (count,) else batch
    if type(batch).__name__ == "ndarray":
        return batch[rows] if batch.shape[:1] == (count,) else batch
    if isinstance(batch, Mapping):
        twin = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            twin[key] = sliced(value, count, rows)
        return twin
    if isinstance(batch, tuple | list):
        has_rows = any(getattr(item, "shape", ())[:1] == (count,) for item in batch)
        is_samples = len(batch) == count and not has_rows
        items = batch[rows] if is_samples else [sliced(item, count, rows) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if is_dataclass(batch):
        twin = copy.copy(batch)
        for name, value in fields_of(batch).items():
            object.__setattr__(twin, name, sliced(value, count, rows))
        return twin
    return batch
