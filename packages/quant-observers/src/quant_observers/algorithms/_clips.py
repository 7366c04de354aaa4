"""The ranges that a search rates, and the one that should do best on samples that it has not seen.

The error falls gently as a range narrows, and then rises steeply where it starts to clip. So the
best range for a few samples lies at the foot of that rise, and other samples are clipped. Each
sample therefore also stands for slightly larger and smaller ones, as in a kernel density estimate.
"""

import math
import statistics
from bisect import bisect
from collections.abc import Sequence

_LEAST_SPAN = 1.8  # Between the widest range that is tried and the narrowest.
# Gauss-Hermite points of the standard normal distribution, and their weights.
_NORMAL = ((-2.857, 0.0113), (-1.356, 0.222), (0, 0.5334), (1.356, 0.222), (2.857, 0.0113))
_MOST_BANDWIDTH, _CHOICES, _LEAST_SHARE = 0.3, 48, 1e-12


def candidate_clips(amax: float, start: float, count: int) -> list[float]:
    """Ranges to try against the model's output, from one that clips nothing down to `start`."""
    ratio = min(start / amax, 1 / _LEAST_SPAN)
    return [amax * ratio ** (index / (count - 1)) for index in range(count)]


def best_clip(clips: Sequence[float], errors: Sequence[float], amax: Sequence[float]) -> float:
    """The range of least expected error. It may be wider than any of `clips`.

    Args:
        clips: From `candidate_clips`.
        errors: What each of them costs on the samples. At least one is above zero.
        amax: The greatest magnitude in each sample.
    """
    # In logarithms, with the widest of `clips` at zero.
    ranges = [math.log(clip / clips[0]) for clip in reversed(clips)]
    costs = [math.log(max(error / max(errors), _LEAST_SHARE)) for error in reversed(errors)]
    sizes = [math.log(x) for x in amax if x]
    bandwidth = 1.06 * statistics.pstdev(sizes) * len(sizes) ** -0.2  # Silverman's rule.
    shifts = [(point * min(bandwidth, _MOST_BANDWIDTH), weight) for point, weight in _NORMAL]

    def cost(at: float) -> float:
        if at >= 0:  # Only rounding is left, which grows with the square of the step.
            return costs[-1] + 2 * at
        low = max(bisect(ranges, at) - 1, 0)
        slope = (costs[low + 1] - costs[low]) / (ranges[low + 1] - ranges[low])
        return costs[low] + (slope if at >= ranges[0] else min(slope, 2)) * (at - ranges[low])

    def expected(at: float) -> float:
        # A sample that is f times as large has f squared times the error of a range 1 / f as wide.
        return sum(weight * math.exp(cost(at - shift) + 2 * shift) for shift, weight in shifts)

    is_bounded = amax.count(max(amax)) > 1  # As after ReLU6.
    widest = 0 if is_bounded else shifts[-1][0]
    choices = (widest + (ranges[0] - widest) * i / (_CHOICES - 1) for i in range(_CHOICES))
    return clips[0] * math.exp(min(choices, key=expected))
