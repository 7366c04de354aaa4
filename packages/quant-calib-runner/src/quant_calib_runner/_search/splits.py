"""Which samples fit, and which are set aside to choose."""

from collections.abc import Sequence
from typing import Any

from .._kept import count_of, sliced
from .._trial import Comparison, Trial

_CHUNK = 4  # Samples in one run, which keeps a backward pass small.
_SAME_DB = 25  # Far below what another batch size does even in bfloat16, far above a wrong cut.


def split_batches(trial: Trial, batches: Sequence[Any], most: int) -> tuple[list[Any], list[Any]]:
    """Three quarters and one quarter of `most` samples, in small batches if the model allows."""
    size = max(min(_CHUNK, sum(map(count_of, batches)) // 8), 1)
    largest = max(batches, key=count_of)
    if count_of(largest) > size and _can_cut(trial, largest, size):
        batches = [
            sliced(batch, count, slice(start, start + size))
            for batch, count in zip(batches, map(count_of, batches), strict=True)
            for start in range(0, count, size)
        ][: -(-most // size)]
    return [x for index, x in enumerate(batches) if index % 4 != 1], list(batches[1::4])


def _can_cut(trial: Trial, batch: Any, size: int) -> bool:
    """Whether the first rows of the batch give the first rows of its outputs."""
    count, whole, comparison = count_of(batch), trial.exact(batch), Comparison()
    try:
        pairs = zip(whole, trial.exact(sliced(batch, count, slice(size))), strict=True)
        rows = [(x[:size], part) for x, part in pairs if x.shape[:1] == (count,)]
        comparison.add([x for x, _ in rows], [part for _, part in rows])
    except Exception:  # Whatever the model makes of a batch that was cut wrongly.
        return False
    return bool(rows) and comparison.db > _SAME_DB
