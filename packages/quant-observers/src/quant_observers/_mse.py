"""The range with the least squared error, from a histogram of magnitudes."""

from typing import NamedTuple

import torch
from torch import Tensor

_OCTAVES = 20  # How far below the greatest value the search looks.
_CANDIDATES = 128  # Per round. Each round searches between the neighbours of the last winner.
_ROUNDS = 2


class Bins(NamedTuple):
    """Ascending bins that do not overlap, as float64 vectors. Values are even within a bin."""

    lower: Tensor
    upper: Tensor
    counts: Tensor


def least_error_amax(bins: Bins, qmax: int) -> float:
    """Return the magnitude to put on `qmax` that gives the least rounding and clipping error."""
    greatest = float(bins.upper[-1])
    low, high = -float(_OCTAVES), 0.0
    for _ in range(_ROUNDS):
        octaves = torch.linspace(low, high, _CANDIDATES, dtype=torch.float64, device="cpu")
        candidates = greatest * octaves.exp2()
        best = int(_squared_errors(bins, candidates / qmax, qmax).argmin())
        low, high = float(octaves[max(best - 1, 0)]), float(octaves[min(best + 1, _CANDIDATES - 1)])
    return float(candidates[best])


def _squared_errors(bins: Bins, scales: Tensor, qmax: int) -> Tensor:
    """The summed squared error for each scale, less the sum of squares that they all share."""
    # Crossing the boundary b between two levels one step apart changes the squared error of x by
    # 2 * step * (b - x). So the total needs only the count and sum of the values above each b.
    boundaries = scales[:, None] * (torch.arange(qmax, dtype=torch.float64, device="cpu") + 0.5)
    count, total = _above(bins, boundaries)
    return 2 * scales * (boundaries * count - total).sum(1)


def _above(bins: Bins, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """How many values lie above each boundary, and their sum. No boundary is past the last bin."""
    index = torch.searchsorted(bins.upper, boundaries)
    lower, upper = bins.lower[index], bins.upper[index]
    cut = torch.maximum(boundaries, lower)
    share = torch.where(upper > lower, (upper - cut) / (upper - lower), 1.0)
    partial = bins.counts[index] * share

    def in_later_bins(values: Tensor) -> Tensor:
        return (values.flip(0).cumsum(0).flip(0) - values)[index]

    sums = bins.counts * (bins.lower + bins.upper) / 2
    return in_later_bins(bins.counts) + partial, in_later_bins(sums) + partial * (cut + upper) / 2
