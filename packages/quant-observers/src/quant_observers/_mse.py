"""The scale and zero point with the least squared error, from a histogram."""

import math

import torch
from torch import Tensor

from ._bins import Bins, Distribution
from ._spec import LEAST_SCALE, QuantSpec, middle

_OCTAVES = 20  # How far below the scale that clips nothing the search looks.
_CANDIDATES = 128  # Per round. Each round searches between the neighbours of the last winner.
_ROUNDS = 2


def least_error_qparams(values: Distribution, spec: QuantSpec, widest: float) -> tuple[float, int]:
    """Return the best scale and zero point, given the scale `widest` that clips nothing."""
    low, high = -float(_OCTAVES), 0.0
    if not spec.symmetric and not spec.power_of_two and len(values.negative.counts):
        # Zero must fall on a step, so clipping nothing on either side can take one step more.
        high = math.log2(1 + 1 / (spec.qmax - spec.qmin - 1))
    count, rounds = (_OCTAVES + 1, 1) if spec.power_of_two else (_CANDIDATES, _ROUNDS)
    for _ in range(rounds):
        octaves = torch.linspace(low, high, count, dtype=torch.float64, device="cpu")
        scales = (widest * octaves.exp2()).clamp(LEAST_SCALE, 1 / LEAST_SCALE)
        errors, zero_points = _errors(values, scales, spec)
        best = int(errors.argmin())
        low, high = float(octaves[max(best - 1, 0)]), float(octaves[min(best + 1, count - 1)])
    return float(scales[best]), int(zero_points[best])


def _errors(values: Distribution, scales: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """The least error of each scale over all zero points, and the zero point that gives it."""
    if spec.symmetric:
        errors = _errors_by_steps(values.positive, scales, spec.qmax - middle(spec))[:, -1]
        return errors, torch.full_like(errors, middle(spec))
    steps = spec.qmax - spec.qmin
    below = _errors_by_steps(values.negative, scales, steps)
    above = _errors_by_steps(values.positive, scales, steps)
    errors, steps_below = (below + above.flip(1)).min(1)
    return errors, steps_below + spec.qmin


def _errors_by_steps(bins: Bins, scales: Tensor, most: int) -> Tensor:
    """``[scales, most + 1]``: the squared error with 0 to `most` steps, less that with none."""
    # Crossing the boundary b between two levels one step apart changes the squared error of x by
    # 2 * step * (b - x). So the total needs only the count and sum of the values above each b.
    steps = scales[:, None]
    boundaries = steps * (torch.arange(most, dtype=torch.float64, device="cpu") + 0.5)
    count, total = bins.above(boundaries)
    return torch.nn.functional.pad((2 * steps * (boundaries * count - total)).cumsum(1), (1, 0))
