"""Integers and biases that keep a layer's output near the float one, and not just its weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._int8.plan import Int8Layer
from .._int8.qparams import InputGrid
from .._ncnn.graph import Layer
from .._ncnn.qspec import INT8
from .hessian import Mean, Moments

_BLOCK = 128
_TRIED_TAPS, _MOST_TRIES, _NARROWEST = 512, 32, 0.85
_DAMPING = 0.01  # Of the mean second moment, and more where there are few patches to go by.


def compensated(layer: Layer, chosen: Int8Layer, moments: Moments) -> Int8Layer:
    """Each weight makes up for the rounding of those before it (Frantar et al. 2022, GPTQ).

    If the moments know of an error that the input already has, the filters first make up for that.
    """
    filters = moments.filters
    groups, _, taps = filters.shape
    gains = torch.tensor(chosen.grid.tap_gains(layer)).to(filters).expand(len(chosen.weights), taps)
    gains = gains.reshape(filters.shape)[:, :1]
    square, cross = moments.products()
    square = square.mul_(gains).mul_(gains.mT)
    diagonal = square.diagonal(dim1=1, dim2=2)
    size = diagonal.mean(1, keepdim=True)
    square /= size.where(size > 0, 1)[..., None]
    diagonal += _DAMPING * (1 + 1 / moments.rows_per_tap)
    # The strongest inputs go first, while there are still many weights to make up for them.
    order = diagonal.argsort(dim=1, stable=True)
    batch = torch.arange(groups, device=order.device)[:, None, None]
    factor, failed = torch.linalg.cholesky_ex(square[batch, order[:, :, None], order[:, None]])
    del square, diagonal
    if failed.any():
        return chosen
    columns = order[:, None].expand_as(filters)
    wanted = (filters / gains).gather(2, columns)
    if cross is not None:
        pull = (cross * gains / size.where(size > 0, 1)[..., None]).gather(2, columns)
        trust = moments.rows_per_tap / (moments.rows_per_tap + 2)
        wanted += trust * torch.cholesky_solve(pull.mT, factor).mT
    scales = torch.tensor(chosen.weight_scales).to(filters).view(groups, -1, 1)
    # With few taps there is little to make up with, and another step may fit them much better.
    tries = torch.linspace(1, _NARROWEST, max(min(_TRIED_TAPS // taps, _MOST_TRIES), 1))
    scales = scales[:, :, None] * tries.to(scales)[:, None]
    scaled = (wanted[:, :, None] * scales).flatten(1, 2)
    integers = _nearest_plane(scaled, factor)
    errors = ((scaled - integers) @ factor).norm(dim=2).view(scales.shape[:3]) / scales[..., 0]
    best = errors.argmin(2)[..., None, None]
    integers = integers.reshape(*scales.shape[:3], taps).take_along_dim(best, 2)[:, :, 0]
    integers = torch.empty_like(integers).scatter_(2, columns, integers)
    return replace(
        chosen,
        weights=integers.flatten(0, 1).to(torch.int8).cpu().numpy(),
        weight_scales=scales.take_along_dim(best, 2).flatten().cpu().numpy(),
    )


def _nearest_plane(wanted: Tensor, factor: Tensor) -> Tensor:
    """Integers that make ``(wanted - integers) @ factor`` small, from the last column back."""
    factor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    wanted = wanted.mT.contiguous()
    target, errors = wanted.clone(), torch.empty_like(wanted)
    for end in range(wanted.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        for k in reversed(range(start, end)):
            errors[:, k] = wanted[:, k] - target[:, k].round_().clamp_(INT8.qmin, INT8.qmax)
            target[:, start:k].addcmul_(factor[:, k, start:k, None], errors[:, k, None])
        target[:, :start] += factor[:, start:end, :start].mT @ errors[:, start:end]
    return target.mT


def regridded(layer: Layer, chosen: Int8Layer, grid: InputGrid) -> Int8Layer | None:
    """The same integers for another input grid, if that changes each filter by one factor."""
    ratios = grid.tap_gains(layer) / chosen.grid.tap_gains(layer)
    if not np.allclose(ratios, ratios[:, :1], rtol=1e-6, atol=0):
        return None
    weights = chosen.weights * np.sign(ratios[:, :1]).astype(np.int8)
    scales = chosen.weight_scales * np.abs(ratios[:, 0])
    return replace(chosen, weights=weights, weight_scales=scales, grid=grid)


def debiased(layer: Layer, chosen: Int8Layer, means: tuple[Mean, Mean]) -> Int8Layer:
    """With the bias that keeps each channel's mean. `means` are the exact and the seen input's."""
    exact, seen = (mean.value() for mean in means)
    filters, rounded = (
        torch.tensor(x).view(len(exact), -1, exact.shape[1])
        for x in (layer.arrays["weight"], chosen.filters(layer))
    )
    correction = (filters @ exact - rounded @ seen).flatten().numpy()
    return replace(chosen, bias=layer.arrays.get("bias", 0) + correction)
