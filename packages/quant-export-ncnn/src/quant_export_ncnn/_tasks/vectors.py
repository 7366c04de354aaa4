"""The tasks whose result is numbers: regression, and embeddings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import Measure
from .statistics import cosine_similarity, jackknife, mean_percentage, measure, sketch, variation
from .task import Outputs, Task


class _Error(NamedTuple):
    difference: float
    noise: float
    size: int
    sketch: Array

    @classmethod
    def of(cls, expected: Array, actual: Array, difference: float | None = None) -> "_Error":
        noise = float(np.square(actual - expected, dtype=np.float64).sum())
        return cls(
            noise if difference is None else difference, noise, actual.size, sketch(expected)
        )


def _explained(records: Sequence[_Error], limits: tuple[float, float]) -> list[Measure]:
    """R² in percent: of float's variation between samples, the share that int8 follows."""

    def percent(some: Sequence[_Error]) -> float:
        varied = variation([x.sketch for x in some])
        return max(100 - 100 * sum(x.noise for x in some) / varied, 0) if varied else 0

    if len(records) < 3 or not variation([x.sketch for x in records]):
        return []
    found = jackknife(records, percent).mapped(lambda x: min(max(x, 0), 100))
    return [measure("R²", found, limits, detail="of how float's values vary between samples")]


@dataclass(frozen=True)
class Regress(Task):
    """The task of giving numbers, such as landmarks, angles or depths."""

    output: str

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Error:
        return _Error.of(expected[self.output], actual[self.output])

    def measures(self, records: Sequence[_Error], thorough: bool) -> list[Measure]:
        def typical(some: Sequence[_Error]) -> float:
            return math.sqrt(sum(x.noise for x in some) / sum(x.size for x in some))

        error = jackknife(records, typical).mapped(lambda x: max(x, 0))
        detail = f"in the unit of {self.output!r}"
        found = _explained(records, (98, 85))
        return [*found, measure("RMS error", error, None, unit="", detail=detail)] if found else []


@dataclass(frozen=True)
class Embed(Task):
    """The task of giving a vector to compare by. Those of tokens are pooled by their mean.

    Attributes:
        mask: The position of the input that is 0 for the tokens of padding.
    """

    output: str
    mask: int | None = None

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Error:
        a, b = (self._pooled(sample, x[self.output]) for x in (expected, actual))
        return _Error.of(a, b, 1 - cosine_similarity(a, b).item())

    def _pooled(self, sample: Sample, values: Array) -> Array:
        rows = np.atleast_2d(values.squeeze())
        kept = None if self.mask is None else sample.arrays[self.mask].ravel() != 0
        pooled: Array = (rows if kept is None or not kept.any() else rows[kept]).mean(0)
        return pooled / max(float(np.linalg.norm(pooled)), 1e-30)

    def measures(self, records: Sequence[_Error], thorough: bool) -> list[Measure]:
        cosines = [1 - x.difference for x in records]
        detail = f"{100 * min(cosines):.1f}% at worst"
        cosine = measure("cosine similarity", mean_percentage(cosines), (99, 95), detail=detail)
        # Vectors that all point one way have a high cosine, however little tells them apart.
        explained: list[Measure] = [{**x, "drop": None} for x in _explained(records, (90, 60))]
        return [cosine, *explained]
