"""Integers and biases that keep a layer's output near the float one, and not just its weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._hessian import Hessian

_BLOCK = 128
_TRIED_TAPS, _MOST_TRIES, _NARROWEST = 512, 32, 0.85
_DAMPING = 0.04  # Of the mean second moment, and more where there are few patches to go by.
_DAMPINGS, _PROBES = (0.004, 0.012, 0.04, 0.12, 0.36, 1.0), 64
_THOROUGH_TRIED_TAPS, _THOROUGH_MOST_TRIES = 8192, 256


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
    if not (found := _factorize(hessian, None if tap_scales is None else factors)):
        return None
    order, factor = found
    count = min(_TRIED_TAPS // taps, _MOST_TRIES)
    if hessian.aside:
        count = min(_THOROUGH_TRIED_TAPS // taps, _THOROUGH_MOST_TRIES)
    columns = order[:, None].expand_as(filters)
    wanted = (filters / factors).gather(2, columns)
    # With few taps there is little to make up with, and another scale may fit them much better.
    tries = torch.linspace(1, _NARROWEST, max(count, 1))
    tried = scales.to(filters).view(groups, -1, 1) / tries.to(filters)
    scaled = (wanted[:, :, None] / tried[..., None]).flatten(1, 2)
    integers = _nearest_plane(scaled, factor, lambda x: x.round_().clamp_(-qmax, qmax))
    integers = integers.reshape(*tried.shape, taps)
    best = tried.new_zeros(*tried.shape[:2], 1, dtype=torch.int64)
    if len(tries) > 1:
        errors = ((scaled - integers.flatten(1, 2)) @ factor).norm(dim=2).view_as(tried) * tried
        best = errors.argmin(2, keepdim=True)
    integers = integers.take_along_dim(best[..., None], 2)[:, :, 0]
    integers = torch.empty_like(integers).scatter_(2, columns, integers)
    return integers.flatten(0, 1).to(torch.int8), tried.take_along_dim(best, 2).flatten()


def gptq_onto_table(hessian: Hessian, table: Tensor) -> Tensor | None:
    """`gptq_round` onto a table of sorted values. It returns them as ``[outputs, taps]``."""
    if not (found := _factorize(hessian, None)):
        return None
    filters, (order, factor) = hessian.filters, found
    columns, middles = order[:, None].expand_as(filters), (table[1:] + table[:-1]) / 2

    def round_(x: Tensor) -> Tensor:
        return x.copy_(table[torch.bucketize(x.contiguous(), middles)])

    values = _nearest_plane(filters.gather(2, columns), factor, round_)
    return torch.empty_like(filters).scatter_(2, columns, values).flatten(0, 1)


def _factorize(hessian: Hessian, tap_scales: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The order of the taps, and in that order the Cholesky factor of the damped Hessian."""

    def scaled(square: Tensor) -> Tensor:
        return square if tap_scales is None else square.mul_(tap_scales).mul_(tap_scales.mT)

    square = scaled(hessian.square())
    size = square.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    size = size.where(size > 0, 1)[..., None]
    square /= size
    damping = _DAMPING * (1 + 1 / hessian.rows_per_tap)
    if aside := hessian.aside:
        unseen, share = scaled(aside.square()).div_(size), aside.rows_per_tap / hessian.rows_per_tap
        damping = _best_damping(square, unseen, share) if unseen.any() else damping
        del unseen
    square.diagonal(dim1=1, dim2=2).add_(damping)
    order = _order(square)
    factor, failed = torch.linalg.cholesky_ex(_in_order(square, order))
    return None if failed.any() else (order, factor)


def _order(square: Tensor) -> Tensor:
    """The strongest inputs go first, while there are still many weights to make up for them."""
    return square.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)


def _in_order(square: Tensor, order: Tensor) -> Tensor:
    batch = torch.arange(len(square), device=order.device)[:, None, None]
    return square[batch, order[:, :, None], order[:, None]]


def _best_damping(square: Tensor, unseen: Tensor, share: float) -> float:
    """The one with which rounding by the other patches errs least on this `share` of them.

    GPTQ moves the error to where it saw no input. With few samples, others do have some there.
    """
    order = _order(square)
    rest = _in_order(square, order)
    unseen = _in_order(unseen, order)
    rest.sub_(unseen, alpha=share).div_(1 - share)
    # Rounding errors are independent of each other, so random ones stand for those of any filter.
    random = torch.Generator().manual_seed(0)
    probes = torch.randn(square.shape[1], _PROBES, generator=random, device="cpu").to(square)
    errors, added = {}, 0.0
    for damping in _DAMPINGS:
        rest.diagonal(dim1=1, dim2=2).add_(damping - added)
        added = damping
        factor, failed = torch.linalg.cholesky_ex(rest)
        rounding = probes * factor.diagonal(dim1=1, dim2=2)[..., None]
        moved = torch.linalg.solve_triangular(factor.mT, rounding, upper=True)
        errors[damping] = math.inf if failed.any() else float((unseen @ moved * moved).sum())
        del factor
    return min(errors, key=errors.__getitem__)


def _nearest_plane(wanted: Tensor, factor: Tensor, round_: Callable[[Tensor], Tensor]) -> Tensor:
    """Values that make ``(wanted - values) @ factor`` small, from the last column back.

    `round_` moves a column onto the grid, in place.
    """
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted = wanted.mT.contiguous()
    target, errors = wanted.clone(), torch.empty_like(wanted)
    for end in range(wanted.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        for k in reversed(range(start, end)):
            errors[:, k] = wanted[:, k] - round_(target[:, k])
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
