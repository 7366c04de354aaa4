"""The grid of an input, from its range and from what the search allows so far."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .layers import Input


@dataclass(frozen=True)
class Shaping:
    """As for `ChannelStats.qparams`."""

    asymmetric: bool = False
    cross_layer: bool = False
    smoothquant: bool = False
    tight: bool = False


@dataclass(frozen=True, eq=False)
class Grid:
    """The arguments of `FakeQuantize.fit_input`, and the ends of the grid in steps from zero."""

    scale: float
    zero_point: int
    channel_scale: Tensor | None
    low: int
    high: int
    channel_zero_point: Tensor | None = None
    rounding_offset: Tensor | None = None

    @classmethod
    def in_use(cls, site: Input) -> Self:
        quantizer = site.quantizers[0]
        (scale, zero_point), spec = quantizer.calculate_qparams(), quantizer.spec
        zero = int(zero_point)
        return cls(float(scale), zero, None, spec.qmin - zero, spec.qmax - zero)

    @classmethod
    def spanning(cls, site: Input, clip: float, shaping: Shaping) -> Self:
        quantizer = site.quantizers[0]
        spec, half = quantizer.spec, (quantizer.spec.qmax - quantizer.spec.qmin) // 2
        # ncnn's is the one symmetric grid that can be given a zero point. With fewer bits it is
        # clipped there, at limits that all channels share.
        found = site.stats.qparams(
            clip,
            [product.filters for product in site.products if spec.bits == 8],
            asymmetric=not spec.symmetric or (shaping.asymmetric and spec.rounding == "half_away"),
            cross_layer=shaping.cross_layer,
            smoothquant=shaping.smoothquant,
            tight=shaping.tight,
            qmax=half,
        )
        zero = found.zero_point + (spec.qmin + half if found.zero_point < 0 else spec.qmax - half)
        factors = found.channel_scale
        if factors is not None:
            factors = site.along_channels(factors.to(quantizer.observed_scale.device))
        return cls(found.scale, zero, factors, spec.qmin - zero, spec.qmax - zero)

    @classmethod
    def on_pixels(cls, site: Input) -> Self | None:
        """With the pixels' own steps. Their error is then a constant, which a bias can take off."""
        like, spec = site.quantizers[0].observed_scale, site.quantizers[0].spec
        may_shift = spec.bits == 8 and (not spec.symmetric or spec.rounding == "half_away")
        is_corrected = all(x.corrects_bias for x in site.products)
        if not (may_shift and site.products and is_corrected and (found := site.levels.grid())):
            return None
        steps, blacks = found
        whole, scale = (blacks / steps).round(), float(steps.max())
        zero_points = spec.qmax - 255 - whole  # With 255 levels, black is one too light.
        if zero_points.min() < spec.qmin - 1 or zero_points.max() > spec.qmax:
            return None
        zero_points = zero_points.clamp(min=spec.qmin)  # If black is zero, white gives way instead.
        # A mean such as 127.5 puts every pixel halfway between two steps.
        off = whole - blacks / steps
        offset = site.along_channels((off / 2).to(like)) if off.abs().max() > 0.49 else None
        zero = int(zero_points.max())
        factors, shifts = (
            site.along_channels(x.to(like)) for x in (scale / steps, zero_points - zero)
        )
        return cls(scale, zero, factors, spec.qmin - zero, spec.qmax - zero, shifts, offset)

    def apply(self, site: Input) -> None:
        per_channel = self.channel_scale, self.channel_zero_point, self.rounding_offset
        for quantizer in site.quantizers:
            quantizer.fit_input(self.scale, self.zero_point, *per_channel)

    @property
    def clip(self) -> float:
        return self.scale * max(-self.low, self.high)

    def steps(self, like: Tensor) -> Tensor:
        """The size of a step in each channel, to broadcast over the input."""
        scale = like.new_tensor(self.scale)
        return scale if self.channel_scale is None else scale / self.channel_scale

    def clipped(self, x: Tensor) -> Tensor:
        if self.channel_zero_point is not None:  # Pixels have no outliers.
            return x
        return x.clamp(self.low * self.steps(x), self.high * self.steps(x))

    def rounded(self, x: Tensor) -> Tensor:
        steps = x / self.steps(x)
        if (shift := self.channel_zero_point) is None:
            return steps.round_().clamp_(self.low, self.high).mul_(self.steps(x))
        steps = steps if self.rounding_offset is None else steps + self.rounding_offset
        return steps.round_().clamp_(self.low - shift, self.high - shift).mul_(self.steps(x))

    def has_channels_of(self, other: "Grid") -> bool:
        ours, theirs = self.channel_scale, other.channel_scale
        return ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)

    def equals(self, other: "Grid") -> bool:
        is_near = abs(self.scale / other.scale - 1) < 1e-6
        return is_near and self.zero_point == other.zero_point and self.has_channels_of(other)
