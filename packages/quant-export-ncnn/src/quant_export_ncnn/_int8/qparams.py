"""How a layer's input is mapped to integers.

ncnn has one scale per layer and no zero point. Multiplying each channel and adding a constant
beforehand, with the reverse in the weights and bias, gives both.
"""

from dataclasses import dataclass

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .qspec import INT8


@dataclass(frozen=True, eq=False)
class ActivationQParams:
    """``q = round(x * channel_scale * inv_scale + zero_point)``.

    Attributes:
        channel_scale: float32, per input channel, or None for 1. It is negative where that keeps
            the zero point from being so: ncnn's x86 kernels pad wrongly with a negative value.
        over_rows: Whether the blob is a matrix with a column for each channel.
        zero_points: In place of `zero_point`, any number for each channel. The input is then
            padded in float.
        per_row: Whether each row has its own range, and `inv_scale` only tells of the widest.
    """

    inv_scale: float
    channel_scale: Array | None = None
    zero_point: int = 0
    over_rows: bool = False
    zero_points: Array | None = None
    per_row: bool = False

    @property
    def is_asymmetric(self) -> bool:
        return bool(self.zero_point) or self.zero_points is not None

    def inv_scales(self, x: Array) -> Array:
        """The inverse scale of each channel, to broadcast over `x`, which has a batch axis."""
        if self.channel_scale is None:
            return np.array(self.inv_scale, np.float32)
        after = 0 if self.over_rows else x.ndim - 2
        return (self.channel_scale * np.float32(self.inv_scale)).reshape(-1, *[1] * after)

    def clipped(self, x: Array) -> Array:
        if self.per_row:
            return x
        ends = [(end - self._zero()) / self.inv_scales(x) for end in (INT8.qmin, INT8.qmax)]
        return np.clip(x, np.minimum(*ends), np.maximum(*ends))

    def rounded(self, x: Array) -> Array:
        """Halves go to the even step, which is as good for statistics."""
        inv_scales, zero = self.inv_scales(x), self._zero()
        if self.per_row:
            peaks = np.abs(x * inv_scales).max(-1, keepdims=True)
            inv_scales = inv_scales * (INT8.qmax / np.where(peaks > 0, peaks, INT8.qmax))
        values: Array = x * inv_scales  # The only copy, since `x` may be large.
        values += zero
        np.rint(values, out=values).clip(INT8.qmin, INT8.qmax, out=values)
        values -= zero
        values /= inv_scales
        return values

    def _zero(self) -> Array | int:
        return self.zero_point if self.zero_points is None else self.zero_points[:, None, None]

    @property
    def least_step(self) -> float:
        """The step of the channel that has the finest grid."""
        factor = 1 if self.channel_scale is None else float(np.abs(self.channel_scale).max())
        return 1 / (self.inv_scale * max(factor, 1))

    @property
    def range(self) -> tuple[float, float]:
        """The least and the greatest value on the grid of any channel."""
        channels = np.ones(1) if self.channel_scale is None else self.channel_scale
        zero, inv_scales = np.ravel(self._zero()), self.inv_scale * channels
        ends = np.array([(end - zero) / inv_scales for end in (INT8.qmin, INT8.qmax)])
        return float(ends.min()), float(ends.max())

    def tap_scales(self, layer: Layer) -> Array:
        """The channel scale that each of the layer's weights meets, as ``[outputs, taps]``."""
        if self.channel_scale is None:
            return np.ones((1, 1), np.float32)
        return _by_tap(self.channel_scale, layer)

    def tap_zero_points(self, layer: Layer) -> Array | int:
        return self.zero_point if self.zero_points is None else _by_tap(self.zero_points, layer)


def symmetric(inv_scale: float) -> ActivationQParams:
    """The qparams of one scale, in float32 as ncnn stores it."""
    return ActivationQParams(float(np.float32(inv_scale)))


def shifted(
    inv_scale: float, factors: Array, zero_point: int, over_rows: bool
) -> ActivationQParams:
    """The qparams for positive channel `factors`, and a zero point of either sign."""
    factors = factors.astype(np.float32) * np.float32(-1 if zero_point < 0 else 1)
    return ActivationQParams(float(np.float32(inv_scale)), factors, abs(zero_point), over_rows)


def _by_tap(values: Array, layer: Layer) -> Array:
    outputs, taps = w.filters(layer).shape
    by_group = values.reshape(w.groups(layer), -1)
    by_tap = by_group.repeat(taps // by_group.shape[1], 1)
    return by_tap if len(by_tap) == 1 else by_tap.repeat(outputs // len(by_tap), 0)
