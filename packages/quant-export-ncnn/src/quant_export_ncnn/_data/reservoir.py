"""What the calibration samples were like, and a few of them to verify with."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence

from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .fitting import Sample


class Survey:
    """Watches samples go by, since the data may be readable only once.

    Attributes:
        count: How many there were.
        ranges: The least and greatest value of each input.
    """

    def __init__(self, inputs: Sequence[Input], most: int = 64, most_bytes: int = 2**27) -> None:
        self._most, self._most_bytes = most, most_bytes
        self.count = 0
        self.ranges = [(math.inf, -math.inf)] * len(inputs)
        self._kept: dict[int, Sample] = {}
        self._flat_colours: object = None
        self._varied = False

    def watching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.count += 1
            self.ranges = [
                (min(low, float(array.min())), max(high, float(array.max())))
                for (low, high), array in zip(self.ranges, sample.arrays, strict=True)
            ]
            self._note_variety(sample)
            self._keep(sample)
            yield sample

    @property
    def kept(self) -> list[Sample]:
        """Those with the lowest checksums: a fair draw, and the same in any order of the data."""
        return [self._kept[checksum] for checksum in sorted(self._kept)]

    def require_variety(self, title: str) -> None:
        if not self._varied:
            raise QuantizeError(
                f"All {self.count} samples in {title} are blank: all black, or of one flat colour "
                "or value. Scales from them would ruin the model. Give real samples."
            )

    def _note_variety(self, sample: Sample) -> None:
        if not self._varied:
            colours = [[]] if sample.blank_photo else [_flat_colour(a) for a in sample.arrays]
            self._varied = None in colours or self._flat_colours not in (None, colours)
            self._flat_colours = colours

    def _keep(self, sample: Sample) -> None:
        checksum = 0
        for array in sample.arrays:
            checksum = zlib.crc32(array.data, checksum)
        self._kept.setdefault(checksum, sample)
        while len(self._kept) > 1 and (
            len(self._kept) > self._most
            or sum(a.nbytes for kept in self._kept.values() for a in kept.arrays) > self._most_bytes
        ):
            del self._kept[max(self._kept)]


def _flat_colour(array: Array) -> list[float] | None:
    """The one value of the array, or of each channel of an image; None if there are more."""
    views = [array.reshape(1, -1)]
    if array.ndim >= 3 and array.size > 3:
        views += [array.reshape(3, -1)] if array.shape[-3] == 3 else []
        views += [array.reshape(-1, 3).T] if array.shape[-1] == 3 else []
    flat = (rows[:, 0].tolist() for rows in views if (rows == rows[:, :1]).all())
    return next(flat, None)
