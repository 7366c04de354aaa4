"""Round each weight to the nearest integer."""

import numpy as np
import torch
from torch import Tensor

from quant_observers import Observer, Quantizer, get_qconfig, quantize

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._targets.target import USUAL_WIDENING
from .headroom import winograd_safe_scales
from .plan import Int8Layer
from .qparams import ActivationQParams, symmetric
from .qspec import INT8_PER_CHANNEL

_LEAST_SCALE = 1e-36  # Of the accumulator. ncnn needs it and its reciprocal in float32.


def only_observing(made: Observer) -> Observer:
    """A config may make quantizers, whose rounded output is of no use here."""
    if isinstance(made, Quantizer):
        made.enable_fake_quant(False)
    return made


def round_to_nearest(
    layer: Layer,
    qparams: ActivationQParams,
    unsigned: bool = False,
    scales: Tensor | None = None,
    most_widening: float = USUAL_WIDENING,
) -> Int8Layer:
    """With these `scales`, or with those that span each filter.

    If the integers of the input are `unsigned`, fewer filters need narrowing.
    """
    rows = w.filters(layer)
    is_plain = qparams.channel_scale is None
    filters = torch.from_numpy(
        np.require(rows, requirements="W") if is_plain else rows / qparams.tap_scales(layer)
    )
    may_widen = scales is None and w.may_use_winograd(layer)
    if scales is None:
        observer = only_observing(get_qconfig("ncnn").weight())
        observer(filters)
        scales = observer.calculate_qparams()[0]
    scales = full = scales.clamp(min=_LEAST_SCALE * qparams.inv_scale)
    if may_widen:
        safe = winograd_safe_scales(filters, full, unsigned)
        scales = full if (safe > full * most_widening).any() else safe
    return Int8Layer(
        weights=quantize(filters, scales, INT8_PER_CHANNEL).numpy(),
        inv_scales=(1 / scales).numpy(),
        qparams=qparams,
        narrowed=int((scales > full).sum()),
    )


def with_inv_scales(layer: Layer, of_input: float, of_filters: Array) -> Int8Layer:
    """As another tool chose them."""
    scales = torch.from_numpy(1 / of_filters.astype(np.float32))
    return round_to_nearest(layer, symmetric(of_input), scales=scales)


def rescaled(inv_scales: Array, amax: Array, filters: Array) -> Array:
    """For `filters`, what gives the integers that `inv_scales` give multiples of them.

    `amax` has the greatest magnitudes in those multiples. A folded BatchNorm makes such pairs.
    """
    own = np.abs(filters).max(1)
    with np.errstate(all="ignore"):
        moved = (inv_scales * (amax / own)).astype(np.float32)
    return np.where((moved > 0) & (moved < 1 / _LEAST_SCALE), moved, np.float32(1))
