"""The samples that are likeliest to show a fault that most do not."""

from collections.abc import Iterator

import numpy as np

from .fitting import Sample


class Extremes:
    """For each input, the samples with its greatest value, its least one, and the least energy."""

    def __init__(self) -> None:
        self._records: dict[tuple[int, int], tuple[float, Sample]] = {}

    def see(self, sample: Sample) -> None:
        for index, array in enumerate(sample.arrays):
            if not (x := array.astype(np.float32, copy=False)).size:
                continue
            for kind, score in enumerate(map(float, (x.max(), -x.min(), -np.abs(x).mean()))):
                if (record := self._records.get((index, kind))) is None or score > record[0]:
                    self._records[index, kind] = score, sample

    def __iter__(self) -> Iterator[Sample]:
        return iter({id(sample): sample for _, sample in self._records.values()}.values())
