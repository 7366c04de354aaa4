"""What the calibration samples were like."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .fitting import Sample


class InputSummary:
    """Watches samples go by, since the data may be readable only once.

    Attributes:
        count: How many there were.
    """

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.count = 0
        self._ranges: list[tuple[float, float] | None] = [None] * len(inputs)
        self._flat_colours: object = None
        self._varied, self._all_dark = False, True

    @property
    def ranges(self) -> list[tuple[float, float]]:
        """The least and greatest value of each input."""
        return [found or (0.0, 0.0) for found in self._ranges]

    def watching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.count += 1
            for index, array in (x for x in enumerate(sample.arrays) if x[1].size):
                low, high = self._ranges[index] or (math.inf, -math.inf)
                self._ranges[index] = min(low, float(array.min())), max(high, float(array.max()))
            self._note_variety(sample)
            self._all_dark &= bool(sample.photo and sample.photo.is_dark)
            yield sample

    def require_variety(self, title: str, warn: Callable[[str], None]) -> None:
        if not self._varied:
            raise QuantizeError(
                f"All {self.count} samples in {title} are blank: all black, or of one flat colour "
                "or value. Scales from them would ruin the model. Give real samples, and "
                "scale any photos of 16 bits to 0..65535."
            )
        if self._all_dark:
            warn(
                f"All photos in {title} are nearly black. If they hold 10 or 12 bits in files of "
                "16, scale them to 0..65535 first."
            )

    def _note_variety(self, sample: Sample) -> None:
        if not self._varied:
            is_blank = sample.photo and sample.photo.is_blank
            colours = [[]] if is_blank else [_flat_colour(a) for a in sample.arrays if a.size]
            self._varied = None in colours or self._flat_colours not in (None, colours)
            self._flat_colours = colours


def _flat_colour(array: Array) -> list[float] | None:
    """The one value of the array, or of each channel of an image; None if there are more."""
    views = [array.reshape(1, -1)]
    if array.ndim >= 3 and array.size > 3:
        views += [array.reshape(3, -1)] if array.shape[-3] == 3 else []
        views += [array.reshape(-1, 3).T] if array.shape[-1] == 3 else []
    flat = (rows[:, 0].tolist() for rows in views if (rows == rows[:, :1]).all())
    return next(flat, None)
