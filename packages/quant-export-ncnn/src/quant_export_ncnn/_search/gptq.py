"""Integers and biases that keep a layer's output near the float one, and not just its weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._int8.plan import Int8Layer
from .._int8.qparams import ActivationQParams
from .._ncnn.graph import Layer
from .._ncnn.qspec import INT8
from .hessian import Hessian, Mean

_BLOCK = 128
_TRIED_TAPS, _MOST_TRIES, _NARROWEST = 512, 32, 0.85
_DAMPING = 0.01  # Of the mean second moment, and more where there are few patches to go by.


def gptq_round(layer: Layer, chosen: Int8Layer, hessian: Hessian) -> Int8Layer:
    """Each weight makes up for the rounding of those before it (Frantar et al. 2022, GPTQ).

    If the Hessian knows of an error that the input already has, the filters first make up for that.
    """
    filters = hessian.filters
    groups, _, taps = filters.shape
    channel_scales = (
        torch.tensor(chosen.qparams.tap_scales(layer)).to(filters).expand(len(chosen.weights), taps)
    )
    channel_scales = channel_scales.reshape(filters.shape)[:, :1]
    square, cross = hessian.products()
    square = square.mul_(channel_scales).mul_(channel_scales.mT)
    diagonal = square.diagonal(dim1=1, dim2=2)
    size = diagonal.mean(1, keepdim=True)
    square /= size.where(size > 0, 1)[..., None]
    diagonal += _DAMPING * (1 + 1 / hessian.rows_per_tap)
    # The strongest inputs go first, while there are still many weights to make up for them.
    order = diagonal.argsort(dim=1, stable=True)
    batch = torch.arange(groups, device=order.device)[:, None, None]
    factor, failed = torch.linalg.cholesky_ex(square[batch, order[:, :, None], order[:, None]])
    del square, diagonal
    if failed.any():
        return chosen
    columns = order[:, None].expand_as(filters)
    wanted = (filters / channel_scales).gather(2, columns)
    if cross is not None:
        pull = (cross * channel_scales / size.where(size > 0, 1)[..., None]).gather(2, columns)
        trust = hessian.rows_per_tap / (hessian.rows_per_tap + 2)
        wanted += trust * torch.cholesky_solve(pull.mT, factor).mT
    inv_scales = torch.tensor(chosen.inv_scales).to(filters).view(groups, -1, 1)
    # With few taps there is little to make up with, and another scale may fit them much better.
    tries = torch.linspace(1, _NARROWEST, max(min(_TRIED_TAPS // taps, _MOST_TRIES), 1))
    inv_scales = inv_scales[:, :, None] * tries.to(inv_scales)[:, None]
    scaled = (wanted[:, :, None] * inv_scales).flatten(1, 2)
    integers = _nearest_plane(scaled, factor)
    errors = ((scaled - integers) @ factor).norm(dim=2).view(inv_scales.shape[:3]) / inv_scales[
        ..., 0
    ]
    best = errors.argmin(2)[..., None, None]
    integers = integers.reshape(*inv_scales.shape[:3], taps).take_along_dim(best, 2)[:, :, 0]
    integers = torch.empty_like(integers).scatter_(2, columns, integers)
    return replace(
        chosen,
        weights=integers.flatten(0, 1).to(torch.int8).cpu().numpy(),
        inv_scales=inv_scales.take_along_dim(best, 2).flatten().cpu().numpy(),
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


def with_qparams(layer: Layer, chosen: Int8Layer, qparams: ActivationQParams) -> Int8Layer | None:
    """The same integers for other input qparams, if those change each filter by one factor."""
    ratios = qparams.tap_scales(layer) / chosen.qparams.tap_scales(layer)
    if not np.allclose(ratios, ratios[:, :1], rtol=1e-6, atol=0):
        return None
    weights = chosen.weights * np.sign(ratios[:, :1]).astype(np.int8)
    inv_scales = chosen.inv_scales * np.abs(ratios[:, 0])
    return replace(chosen, weights=weights, inv_scales=inv_scales, qparams=qparams)


def correct_bias(layer: Layer, chosen: Int8Layer, means: tuple[Mean, Mean]) -> Int8Layer:
    """With the bias that keeps each channel's mean. `means` are the exact and the seen input's."""
    exact, seen = (mean.value() for mean in means)
    filters, rounded = (
        torch.tensor(x).view(len(exact), -1, exact.shape[1])
        for x in (layer.arrays["weight"], chosen.filters(layer))
    )
    correction = (filters @ exact - rounded @ seen).flatten().numpy()
    return replace(chosen, bias=layer.arrays.get("bias", 0) + correction)
