"""Whether a step is kept, from its errors and its rival's on the same validation samples.

Errors are as from `Backend.measure`. On so few samples a gain of a decibel may be chance, so a step
that usually helps is kept unless it clearly does not, and any other must clearly help.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_LEAST_GAIN_DB = 0.05
_CLEAR_LOSS_DB, _MOST_ERROR_DB = 1.5, 4
_LIKELY, _UNLIKELY = 2, -1  # The standard errors that are added to a gain.
_FAR = 1e30  # Stands for no noise, or for no end of it.


def _shares(totals: Tensor) -> Tensor:
    """The noise over the signal. A part without signal has no scale, and counts as 0."""
    signals, noises = totals.unbind(-2)
    return (noises / signals).where(signals > 0, 0).nan_to_num(_FAR, _FAR)


def _worst(totals: Tensor) -> Tensor:
    return -10 * _shares(totals).amax(-1).clamp(min=1 / _FAR).log10()


def _overall(totals: Tensor) -> Tensor:
    return -10 * _shares(totals).sum(-1).clamp(min=1 / _FAR).log10()


def worst_db(errors: Tensor) -> float:
    """The SQNR of the worst part."""
    share = float(_shares(errors.sum(0)).max())
    return -10 * math.log10(share) if share else math.inf


def _gain(new: Tensor, old: Tensor, figure: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The gain in decibels, and its standard error by the jackknife."""
    count, gain = len(new), float(figure(new.sum(0)) - figure(old.sum(0)))
    if count < 2:
        return gain, 0.0
    others = 1 - torch.eye(count, dtype=new.dtype, device=new.device)
    left_out = [figure(torch.tensordot(others, x.nan_to_num(_FAR, _FAR), 1)) for x in (new, old)]
    error = float((left_out[0] - left_out[1]).std()) * (count - 1) / math.sqrt(count)
    # One ruined sample makes the error as great as the loss, and that is no chance.
    return gain, min(error, _MOST_ERROR_DB)


def improves(new: Tensor, old: Tensor, *, is_likely: bool = False, allowed_db: float = 0) -> bool:
    """Whether the worst part gains; or the others do, and that one stays as it is.

    Args:
        is_likely: Whether the change gets the benefit of what chance explains.
        allowed_db: What the worst part may lose.
    """
    benefit = _LIKELY if is_likely else _UNLIKELY
    gain, error = _gain(new, old, _worst)
    if gain + benefit * error > (-allowed_db if allowed_db else _LEAST_GAIN_DB):
        return True
    overall, overall_error = _gain(new, old, _overall)
    return abs(gain) <= _LEAST_GAIN_DB < overall + benefit * overall_error


def gain_so_far(new: Tensor, old: Tensor) -> float:
    """The gain of the worst part on the samples that `new` has."""
    return float(_worst(new.sum(0)) - _worst(old[: len(new)].sum(0)))


def has_lost(new: Tensor, old: Tensor) -> bool:
    """Whether the first samples show such a loss that the others need not be run."""
    gain, error = _gain(new, old[: len(new)], _worst)
    return gain + _LIKELY * error < -_CLEAR_LOSS_DB
