"""Proof that an accumulator cannot overflow, whatever the input."""

import torch
from torch import Tensor

from quant_observers import quantize

from .qspec import INT8_PER_CHANNEL

INT32_LIMIT = 2**31 - 1
# Winograd F(4,3) holds 576 times the sum in an int32. The margin is for a few weights that
# ncnn2int8, given the table, may round the other way.
WINOGRAD_LIMIT = INT32_LIMIT // 576 - 4096


def worst_sums(weights: Tensor, unsigned: bool) -> Tensor:
    """The greatest magnitude that each row of int8 `weights` can sum to.

    The input that reaches it is saturated wherever that adds to the sum. If `unsigned`, the input
    is never negative.
    """
    # In int32 where that must hold them, since torch first copies the weights to the sum's type.
    dtype = torch.int32 if weights.shape[1] < 2**24 else torch.int64
    positive = weights.clamp(min=0).sum(1, dtype=dtype).long()
    negative = -weights.clamp(max=0).sum(1, dtype=dtype).long()
    most = torch.maximum(positive, negative) if unsigned else positive + negative
    return INT8_PER_CHANNEL.qmax * most


def winograd_safe_scales(filters: Tensor, scales: Tensor, unsigned: bool) -> Tensor:
    """Widen the scale of each row of float `filters` that could overflow, until it cannot."""
    scales = scales.clone()
    rows = torch.arange(len(scales))
    while len(rows):
        sums = worst_sums(quantize(filters[rows], scales[rows], INT8_PER_CHANNEL), unsigned)
        unsafe = sums > WINOGRAD_LIMIT
        rows = rows[unsafe]
        scales[rows] *= (sums[unsafe] / WINOGRAD_LIMIT).clamp(min=1.002)
    return scales
