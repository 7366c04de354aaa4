"""How far a figure from few samples could be off, as 95% intervals, and what grade it earns."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from .._ncnn.graph import Array
from .._report.schema import Grade, Measure

T = TypeVar("T")
_Z = 1.96
_SKETCHED = 256
# Student's t for the jackknife, by the number of groups.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None

    def mapped(self, function: Callable[[float], float]) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(function(self.value))
        return Estimate(function(self.value), *sorted(map(function, (self.low, self.high))))


def cosine_similarity(a: Array, b: Array) -> Array:
    """Along the last axis. Two zero vectors are alike."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    cosines: Array = (a * b).sum(-1) / np.maximum(lengths, 1e-300)
    return np.where(lengths > 0, cosines, np.all(a == b, -1))


def sketch(values: Array) -> Array:
    """A few sums of the values with random signs. Two sketches lie as far apart as their arrays."""
    flat = np.pad(values.ravel(), (0, -values.size % _SKETCHED)).reshape(-1, _SKETCHED)
    return (flat * _signs(len(flat))).sum(0, dtype=np.float64)  # type: ignore[no-any-return]


@functools.lru_cache(8)
def _signs(rows: int) -> Array:
    return np.random.default_rng(0).integers(0, 2, (rows, _SKETCHED), np.int8) * 2 - 1  # type: ignore[no-any-return]


def variation(sketches: Sequence[Array]) -> float:
    """The energy by which these samples differ from the mean of all that there are."""
    return float(np.var(sketches, 0, ddof=1).sum()) * len(sketches) if len(sketches) > 1 else 0


def percentage(count: int, total: int) -> Estimate:
    """A share with Wilson's interval, which is right at 0% and 100% too."""
    share, extra = count / total, _Z**2 / total
    middle = (share + extra / 2) / (1 + extra)
    half = math.sqrt(extra * (share * (1 - share) + extra / 4)) / (1 + extra)
    return Estimate(100 * share, 100 * max(middle - half, 0), 100 * min(middle + half, 1))


def jackknife(items: Sequence[T], statistic: Callable[[Sequence[T]], float]) -> Estimate:
    """An interval from the statistic with each tenth of the items left out."""
    value, groups = statistic(items), min(len(items), max(_T))
    if groups < 2:
        return Estimate(value)
    rests = ([x for i, x in enumerate(items) if i % groups != out] for out in range(groups))
    half = _T[groups] * math.sqrt((groups - 1) * float(np.var([*map(statistic, rests)])))
    return Estimate(value, value - half, value + half)


def mean_percentage(shares: Sequence[float]) -> Estimate:
    found = jackknife(shares, lambda some: 100 * float(np.mean(some)))
    return found.mapped(lambda x: min(x, 100))


def measure(
    name: str,
    value: Estimate,
    limits: tuple[float, float] | None,
    *,
    unit: str = "%",
    detail: str = "",
    drop: Callable[[float], float] | None = lambda x: 100 - x,
) -> Measure:
    """A figure against the float model. It is good, and fair, from its two `limits` up."""
    low, high = (None, None) if value.low is None else (_rounded(x) for x in value[1:])
    return Measure(
        name=name,
        unit=unit,
        value=_rounded(value.value),
        float_value=None,
        drop=_rounded(drop(value.value)) if drop and limits else None,
        low=low,
        high=high,
        detail=detail,
        grades=_grades(value, limits) if limits else None,
        good_from=limits[0] if limits else None,
    )


def loss_share(measures: Iterable[Measure]) -> float:
    """The greatest loss against float, as a share of what its measure still calls good."""

    def share(measure: Measure, good: float) -> float:
        if measure["unit"] == "dB":
            return float(10 ** (min(good - measure["value"], 100) / 10))
        return (100 - measure["value"]) / (100 - good)

    against_float = (x for x in measures if x["float_value"] is None)
    return max((share(x, good) for x in against_float if (good := x["good_from"])), default=0)


def labelled_measure(name: str, of_float: float, drop: Estimate, detail: str) -> Measure:
    """A figure against the labels. Its interval is that of the `drop`, which is much narrower."""
    kept = measure(name, drop.mapped(lambda x: 100 - x), (99, 97), detail=detail)
    low, high = (None, None) if drop.low is None else (_rounded(x) for x in drop[1:])
    value, of_float = _rounded(of_float - drop.value), _rounded(of_float)
    return {**kept, "value": value, "float_value": of_float, "low": low, "high": high}


def _rounded(value: float | None) -> float:
    value = float(value or 0)
    return round(value, 3) if abs(value) >= 1 else float(f"{value:.3g}")


def _grades(value: Estimate, limits: tuple[float, float]) -> list[Grade]:
    """The grades at worst, as measured and at best."""
    low, high = (-math.inf, math.inf) if value.low is None else value[1:]
    return [
        "good" if x >= limits[0] else "fair" if x > limits[1] else "poor"
        for x in (low or 0, value.value, high or 0)
    ]
