"""Round each weight to the nearest integer."""

import numpy as np
import torch
from torch import Tensor

from quant_observers import quantize

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.schema import BLOCK
from .headroom import winograd_safe_scales
from .observers import filter_scales
from .plan import Int8Layer, Plan
from .qparams import ActivationQParams, symmetric
from .qspec import INT8_PER_CHANNEL

_LEAST_SCALE = 1e-36  # Of the accumulator. ncnn needs it and its reciprocal in float32.


def round_to_nearest(
    layer: Layer,
    qparams: ActivationQParams,
    unsigned: bool = False,
    scales: Tensor | None = None,
    plan: Plan | None = None,
) -> Int8Layer:
    """Round with these `scales`, or with those that the `plan` calls for.

    If the integers of the input are `unsigned`, fewer filters need narrowing.
    """
    rows, plan = w.filters(layer), plan or Plan()
    is_plain = qparams.channel_scale is None
    filters = torch.from_numpy(
        np.require(rows, requirements="W") if is_plain else rows / qparams.tap_scales(layer)
    )
    may_widen = scales is None and w.may_use_winograd(layer)
    if scales is None:
        scales = filter_scales(plan.qconfig, filters)
    scales = full = scales.clamp(min=_LEAST_SCALE * qparams.inv_scale)
    if may_widen:
        safe = winograd_safe_scales(filters, full, unsigned)
        scales = full if (safe > full * plan.max_scale_ratio).any() else safe
    return Int8Layer(
        weights=quantize(filters, scales, INT8_PER_CHANNEL).numpy(),
        inv_scales=(1 / scales).numpy(),
        qparams=qparams,
        narrowed=int((scales > full).sum()),
    )


def in_blocks(layer: Layer, qparams: ActivationQParams) -> Int8Layer:
    """Round with a scale for each block of a filter. ncnn then rounds the input by block too."""
    filters = w.filters(layer) / qparams.tap_scales(layer)
    blocks = np.pad(filters, ((0, 0), (0, -filters.shape[1] % BLOCK))).reshape(-1, BLOCK)
    scales = torch.from_numpy(np.abs(blocks).max(1) / INT8_PER_CHANNEL.qmax).clamp(min=1e-30)
    weights = quantize(torch.from_numpy(blocks), scales, INT8_PER_CHANNEL).numpy()
    return Int8Layer(
        weights=np.ascontiguousarray(weights.reshape(len(filters), -1)[:, : filters.shape[1]]),
        inv_scales=(1 / scales).numpy().reshape(len(filters), -1),
        qparams=qparams,
    )


def with_inv_scales(layer: Layer, of_input: float, of_filters: Array) -> Int8Layer:
    """Round with the scales that another tool chose."""
    scales = torch.from_numpy(1 / of_filters.astype(np.float32))
    return round_to_nearest(layer, symmetric(of_input), scales=scales)


def rescaled(inv_scales: Array, amax: Array, filters: Array) -> Array:
    """The scales that give `filters` the integers that `inv_scales` give multiples of them.

    `amax` has the greatest magnitudes in those multiples. A folded BatchNorm makes such pairs.
    """
    own = np.abs(filters).max(1)
    with np.errstate(all="ignore"):
        moved = (inv_scales * (amax / own)).astype(np.float32)
    return np.where((moved > 0) & (moved < 1 / _LEAST_SCALE), moved, np.float32(1))
