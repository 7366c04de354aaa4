"""The geometry of the page's charts. The template draws it as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .schema import Histogram, LayerEntry

WIDTH, HEIGHT, LEFT, TOP = 960, 220, 44, 10
SMALL_WIDTH, SMALL_HEIGHT = 160, 30
_MOST_DB = 80  # Beyond this a layer is as good as exact.


@dataclass(frozen=True)
class Column:
    """A layer's place, and the height of each of its figures that was measured."""

    x: float
    layer: LayerEntry
    own: float | None
    effect: float | None
    accumulated: float | None


@dataclass(frozen=True)
class ErrorChart:
    """Worse is higher, so that the layers to look at stand out."""

    columns: list[Column]
    ticks: list[tuple[float, int]]
    bar: float

    @property
    def line(self) -> str:
        return " ".join(f"{c.x},{c.accumulated}" for c in self.columns if c.accumulated is not None)


def error_chart(layers: Sequence[LayerEntry]) -> ErrorChart:
    rows = [
        (
            x["own_sqnr_db"],
            None if x["float_reason"] else x["effect_sqnr_db"],
            x["accumulated_sqnr_db"],
        )
        for x in layers
    ]
    figures = [min(max(x, -10), _MOST_DB) for row in rows for x in row if x is not None] or [0]
    worst, best = 10 * math.floor(min(figures) / 10), 10 * math.floor(max(figures) / 10) + 10

    def height(figure: float) -> float:
        return round(TOP + HEIGHT * (min(max(figure, worst), best) - worst) / (best - worst), 1)

    step = (WIDTH - LEFT) / max(len(layers), 1)
    columns = [
        Column(
            round(LEFT + step * (i + 0.5), 1), layer, *(x if x is None else height(x) for x in row)
        )
        for i, (layer, row) in enumerate(zip(layers, rows, strict=True))
    ]
    ticks = [(height(figure), figure) for figure in range(worst, best + 1, 10)]
    return ErrorChart(columns, ticks, round(min(step * 0.7, 36), 1))


@dataclass(frozen=True)
class Sketch:
    """A histogram on a logarithmic scale, and the part of its width that int8 covers."""

    path: str
    covered: tuple[float, float] | None


def sketch(histogram: Histogram, chosen: Sequence[float] | None) -> Sketch:
    ends = [histogram["low"], histogram["high"], *(chosen or ())]
    low, span = min(ends), max(ends) - min(ends) or 1

    def place(value: float) -> float:
        return round(SMALL_WIDTH * (value - low) / span, 1)

    counts, start = histogram["counts"], histogram["low"]
    width, tallest = (histogram["high"] - start) / len(counts), math.log1p(max(counts)) or 1
    steps = "".join(
        f"V{SMALL_HEIGHT * (1 - math.log1p(count) / tallest):.0f}H{place(start + width * (i + 1))}"
        for i, count in enumerate(counts)
    )
    covered = (place(chosen[0]), place(chosen[1])) if chosen else None
    return Sketch(f"M{place(start)},{SMALL_HEIGHT}{steps}V{SMALL_HEIGHT}Z", covered)
