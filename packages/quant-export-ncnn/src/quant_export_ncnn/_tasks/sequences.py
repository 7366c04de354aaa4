"""The tasks whose result runs in time: text that is read by CTC, and sound."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import Measure
from .statistics import jackknife, measure, percentage
from .task import Outputs, Task

_FRAME = 512  # Samples of sound, for one spectrum.


class _Line(NamedTuple):
    difference: float  # The edits from float's text to int8's.
    length: int


def edit_distance(a: Sequence[object], b: Sequence[object]) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


@dataclass(frozen=True)
class ReadText(Task):
    """The task of reading text from scores for each step, by CTC's greedy rule.

    Attributes:
        blank: The class that stands for no symbol.
        names: Of the classes, with the blank or without it.
    """

    output: str
    blank: int
    names: Sequence[str] = ()

    def _symbols(self, outputs: Outputs) -> list[int]:
        best = outputs[self.output].argmax(-1).ravel()
        return [int(x) for x in best[np.diff(best, prepend=-1) != 0] if x != self.blank]

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Line:
        a, b = self._symbols(expected), self._symbols(actual)
        return _Line(edit_distance(a, b), max(len(a), len(b)))

    def measures(self, records: Sequence[_Line], thorough: bool) -> list[Measure]:
        if not (total := sum(x.length for x in records)):
            return []
        kept = total - int(sum(x.difference for x in records))
        same, count = sum(not x.difference for x in records), len(records)
        return [
            measure("symbols kept", percentage(kept, total), (98, 94), detail=f"{kept} of {total}"),
            measure("lines kept", percentage(same, count), None, detail=f"{same} of {count}"),
        ]

    def describe(self, sample: Sample, outputs: Outputs) -> Iterator[str]:
        yield self._text(outputs)

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        return photo, self._text(outputs)

    def _text(self, outputs: Outputs) -> str:
        names, symbols = list(self.names), self._symbols(outputs)
        if not names:
            return "symbols " + " ".join(map(str, symbols))
        if len(names) < outputs[self.output].shape[-1]:
            names.insert(self.blank, "")
        return "".join(names[x] if x < len(names) else " " for x in symbols)  # As PP-OCR has it.


class _Spectra(NamedTuple):
    difference: float  # The energy of the error in the magnitudes.
    signal: float


def _magnitudes(values: Array) -> Array:
    """Of a spectrum with its real and imaginary parts last, or else of a waveform's frames."""
    if values.shape[-1] == 2 and values.size > 2:
        return np.linalg.norm(values, axis=-1)  # type: ignore[no-any-return]
    size = min(values.shape[-1], _FRAME)
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(size // 2, size // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, size, -1)
    return np.abs(np.fft.rfft(frames[..., :: max(size // 4, 1), :] * np.hanning(size)))


@dataclass(frozen=True)
class Sound(Task):
    """The task of making sound. Ears go by its spectrum, and a shifted phase would ruin an SQNR."""

    output: str

    def record(
        self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool
    ) -> _Spectra:
        a, b = (_magnitudes(x[self.output].astype(np.float64)) for x in (expected, actual))
        return _Spectra(float(np.square(a - b).sum()), float(np.square(a).sum()))

    def measures(self, records: Sequence[_Spectra], thorough: bool) -> list[Measure]:
        def decibels(some: Sequence[_Spectra]) -> float:
            noise, signal = np.sum(some, 0)
            return -10 * math.log10(max(noise / max(signal, 1e-300), 1e-20))

        if not any(x.signal for x in records):
            return []
        found, detail = jackknife(records, decibels), "of the spectrum's magnitudes"
        return [measure("spectral SQNR", found, (25, 12), unit="dB", detail=detail, drop=None)]
