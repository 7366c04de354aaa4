"""Integers and biases that keep a layer's output near the float one, and not just its weights."""

import torch
from torch import Tensor

from ._hessian import Hessian

_BLOCK = 128
_TRIED_TAPS, _MOST_TRIES, _NARROWEST = 512, 32, 0.85
_DAMPING = 0.01  # Of the mean second moment, and more where there are few patches to go by.


def gptq_round(
    hessian: Hessian, scales: Tensor, tap_scales: Tensor | None = None, qmax: int = 127
) -> tuple[Tensor, Tensor] | None:
    """Each weight makes up for the rounding of those before it (Frantar et al. 2022, GPTQ).

    Args:
        scales: The least scale of each filter, as ``[outputs]``.
        tap_scales: What the input is multiplied by before it is rounded, as ``[groups, 1, taps]``.
            The integers are for the filters divided by that.

    Returns:
        int8 ``[outputs, taps]`` and float32 ``[outputs]``, or None if the Hessian has no factor.
    """
    filters = hessian.filters
    groups, _, taps = filters.shape
    factors = filters.new_ones(1, 1, 1) if tap_scales is None else tap_scales.to(filters)
    square = hessian.square()
    square = square if tap_scales is None else square.mul_(factors).mul_(factors.mT)
    diagonal = square.diagonal(dim1=1, dim2=2)
    size = diagonal.mean(1, keepdim=True)
    size = size.where(size > 0, 1)[..., None]
    square /= size
    diagonal += _DAMPING * (1 + 1 / hessian.rows_per_tap)
    # The strongest inputs go first, while there are still many weights to make up for them.
    order = diagonal.argsort(dim=1, stable=True)
    batch = torch.arange(groups, device=order.device)[:, None, None]
    factor, failed = torch.linalg.cholesky_ex(square[batch, order[:, :, None], order[:, None]])
    del square, diagonal
    if failed.any():
        return None
    columns = order[:, None].expand_as(filters)
    wanted = (filters / factors).gather(2, columns)
    # With few taps there is little to make up with, and another scale may fit them much better.
    tries = torch.linspace(1, _NARROWEST, max(min(_TRIED_TAPS // taps, _MOST_TRIES), 1))
    tried = scales.to(filters).view(groups, -1, 1) / tries.to(filters)
    scaled = (wanted[:, :, None] / tried[..., None]).flatten(1, 2)
    integers = _nearest_plane(scaled, factor, qmax).reshape(*tried.shape, taps)
    best = tried.new_zeros(*tried.shape[:2], 1, dtype=torch.int64)
    if len(tries) > 1:
        errors = ((scaled - integers.flatten(1, 2)) @ factor).norm(dim=2).view_as(tried) * tried
        best = errors.argmin(2, keepdim=True)
    integers = integers.take_along_dim(best[..., None], 2)[:, :, 0]
    integers = torch.empty_like(integers).scatter_(2, columns, integers)
    return integers.flatten(0, 1).to(torch.int8), tried.take_along_dim(best, 2).flatten()


def _nearest_plane(wanted: Tensor, factor: Tensor, qmax: int) -> Tensor:
    """Integers that make ``(wanted - integers) @ factor`` small, from the last column back."""
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted = wanted.mT.contiguous()
    target, errors = wanted.clone(), torch.empty_like(wanted)
    for end in range(wanted.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        for k in reversed(range(start, end)):
            errors[:, k] = wanted[:, k] - target[:, k].round_().clamp_(-qmax, qmax)
            target[:, start:k].addcmul_(factor[:, k, start:k, None], errors[:, k, None])
        target[:, :start] += factor[:, start:end, :start].mT @ errors[:, start:end]
    return target.mT


def bias_correction(filters: Tensor, rounded: Tensor, exact: Tensor, seen: Tensor) -> Tensor:
    """What to add to the bias so that each output channel keeps its mean (Nagel et al. 2019).

    The float `filters` meet the mean patch `exact`, and the `rounded` ones `seen`. Both means are
    ``[groups, taps, 1]``.
    """
    shape = len(exact), -1, exact.shape[1]
    return (filters.reshape(shape) @ exact - rounded.reshape(shape) @ seen).flatten()
