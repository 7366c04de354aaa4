"""A histogram as a distribution: how many values lie above a point, and where a count is passed."""

from typing import NamedTuple

import torch
from torch import Tensor


class Bins(NamedTuple):
    """Magnitudes in ascending, filled bins, as float64 vectors. Values are even within a bin."""

    lower: Tensor
    upper: Tensor
    counts: Tensor

    @property
    def greatest(self) -> float:
        return float(self.upper[-1]) if len(self.upper) else 0.0

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def above(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """How many values lie above each point, and their sum."""
        if not len(self.upper):
            return torch.zeros_like(points), torch.zeros_like(points)
        index = torch.searchsorted(self.upper, points).clamp_(max=len(self.upper) - 1)
        lower, upper = self.lower[index], self.upper[index]
        cut = points.clamp(lower, upper)
        share = torch.where(upper > lower, (upper - cut) / (upper - lower), points < upper)
        partial = self.counts[index] * share
        sums = self.counts * (self.lower + self.upper) / 2
        return (
            _in_later_bins(self.counts)[index] + partial,
            _in_later_bins(sums)[index] + partial * (cut + upper) / 2,
        )

    def exceeded_by(self, count: float) -> float:
        """The magnitude that `count` values exceed, or 0 if there are no more than that."""
        if count >= self.total:
            return 0.0
        later = _in_later_bins(self.counts)
        index = int((later > count).sum())
        share = (count - later[index]) / self.counts[index]
        return float(self.upper[index] - share * (self.upper[index] - self.lower[index]))


class Distribution(NamedTuple):
    """All observed values. For a symmetric grid, the negative ones count as positive."""

    negative: Bins
    zeros: int
    positive: Bins


def percentile_range(values: Distribution, percentile: float, tails: int) -> tuple[float, float]:
    """The range that holds `percentile` percent of the values, with the rest split over `tails`."""
    share = (100 - percentile) / 100 / tails
    nonzero = values.negative.total + values.positive.total
    # Where almost all values are zero, so is their percentile, and that would erase the others.
    for total in (nonzero + values.zeros, nonzero):
        below, above = (s.exceeded_by(share * total) for s in (values.negative, values.positive))
        if below or above:
            return -below, above
    return -values.negative.greatest, values.positive.greatest


def _in_later_bins(values: Tensor) -> Tensor:
    return torch.cat([values[1:].flip(0).cumsum(0).flip(0), values.new_zeros(1)])
