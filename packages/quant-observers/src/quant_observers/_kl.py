"""The range whose quantized distribution diverges least from the observed one.

This is TensorRT's entropy calibration, with guards against the distributions that mislead it.
"""

import math

import torch
from torch import Tensor

from ._bins import Distribution

BINS = 2048
_SPIKE = 2  # A bin is a spike beyond this multiple of its surroundings and of the median bin.


def least_divergence_range(values: Distribution, levels: int) -> tuple[float, float]:
    """Search for the right threshold, and then, if there are negative values, for the left."""
    low, high = -values.negative.greatest, values.positive.greatest
    edges = torch.linspace(low, high, BINS + 1, dtype=torch.float64, device="cpu")
    counts = _without_spikes(_even_bins(values, edges))
    zero = min(int((edges <= 0).sum()) - 1, BINS - 1)  # Every grid holds zero, so its bin stays.
    stop = _best_stop(counts, levels, least=zero + 1)
    start = stop - _best_stop(counts[:, :stop].flip(1), levels, least=stop - zero)
    return float(edges[start]), float(edges[stop])


def _even_bins(values: Distribution, edges: Tensor) -> Tensor:
    """The counts between `edges`, without exact zeros."""
    negative, positive = values.negative, values.positive
    below = negative.above((-edges).clamp(min=0))[0] - positive.above(edges.clamp(min=0))[0]
    # The outer bins are closed, so that values at an extreme (ReLU6) count.
    below[0], below[-1] = -positive.total, negative.total
    return below.diff().clamp(min=0)


def _without_spikes(counts: Tensor) -> Tensor:
    """``[2, bins]``: the counts with their spikes cut off, and what was cut off.

    A spike (softmax near zero, a constant background) diverges less the narrower the range is, and
    would pull the threshold in until most other values clip.
    """
    padded = torch.nn.functional.pad(counts, (2, 2))
    around = torch.maximum(padded[:-4], padded[4:])  # Two away, since an edge can split a spike.
    kept = counts.clamp(max=_SPIKE * around.clamp(min=counts[counts > 0].median()))
    return torch.stack([kept, counts - kept])


def _best_stop(counts: Tensor, levels: int, least: int) -> int:
    """How many bins to keep, `least` or more. Of equally good numbers, the greatest."""
    stops = torch.arange(counts.shape[1], max(least, levels) - 1, -1, device="cpu")
    return int(stops[divergences(counts[0], counts[1], stops, levels).argmin()])


def divergences(counts: Tensor, spikes: Tensor, stops: Tensor, levels: int) -> Tensor:
    """KL(P || Q) for each number of bins kept, from prefix sums.

    P is the kept bins, with the clipped values added to the last; `spikes` count only if clipped.
    Q shares the kept values of each level evenly among the bins where P is not zero. Q is not
    scaled up to make good the clipped values: otherwise keeping one bin and clipping all the rest
    would be a perfect score.
    """

    def prefix_sums(x: Tensor) -> Tensor:
        return torch.cat([x.new_zeros(1), x.cumsum(0)])

    mass, filled = prefix_sums(counts), prefix_sums((counts > 0).double())
    bounds = stops[:, None] * torch.arange(levels + 1, device="cpu") // levels
    q_mass, q_bins = mass[bounds].diff(), filled[bounds].diff()
    everything = prefix_sums(counts + spikes)
    clipped, last = everything[-1] - everything[stops], counts[stops - 1]
    q_bins[:, -1] += (last == 0) & (clipped > 0)
    p_mass = q_mass.clone()
    p_mass[:, -1] += clipped
    p_log_p = prefix_sums(counts.xlogy(counts))[stops - 1] + (last + clipped).xlogy(last + clipped)
    p_log_q = p_mass.xlogy(q_mass / q_bins.clamp(min=1)).sum(1)
    # Rounded, so that float noise does not choose among thresholds that all lose nothing.
    return ((p_log_p - p_log_q) / mass[-1]).nan_to_num(math.inf, math.inf).round(decimals=12)
