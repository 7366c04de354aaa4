"""The grid that a layer's input is rounded to."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class InputQParams:
    """``q = round(x * channel_scale / scale + zero_point)``, from `qmin` to `qmax`.

    Its tensors are float32 ``[channels]``, on the CPU. Its methods take ``[..., channels, *sizes]``
    and the number of those `sizes`.

    Attributes:
        channel_scale: At least 1. None stands for 1.
        channel_zero_point: The steps that each channel adds to `zero_point`. Only pixels have any.
        rounding_offset: The steps that are added before rounding, and not taken off after it.
    """

    scale: float
    zero_point: int = 0
    channel_scale: Tensor | None = None
    qmin: int = -127
    qmax: int = 127
    channel_zero_point: Tensor | None = None
    rounding_offset: Tensor | None = None

    @property
    def clip(self) -> float:
        """The greatest magnitude on the grid."""
        return self.scale * max(self.zero_point - self.qmin, self.qmax - self.zero_point)

    @property
    def is_on_pixels(self) -> bool:
        return self.channel_zero_point is not None

    @property
    def steps(self) -> Tensor:
        """The size of a step, as ``[channels]`` or ``[1]``."""
        scale = torch.tensor([self.scale], dtype=torch.float32, device="cpu")
        return scale if self.channel_scale is None else scale / self.channel_scale

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest value on the grid, each as ``[channels]`` or ``[1]``."""
        return (self.qmin - self._zeros) * self.steps, (self.qmax - self._zeros) * self.steps

    @property
    def _zeros(self) -> Tensor:
        zero = torch.tensor([self.zero_point], dtype=torch.float32, device="cpu")
        return zero if self.channel_zero_point is None else zero + self.channel_zero_point

    def clipped(self, x: Tensor, sizes: int) -> Tensor:
        """`x` within the range, and not rounded."""
        low, high = (_along(end, x, sizes) for end in self.ends)
        return x.clamp(low, high)

    def rounded(self, x: Tensor, sizes: int) -> Tensor:
        """`x` on the grid. Halves go to the even step, which is as good for statistics."""
        steps, zeros = _along(self.steps, x, sizes), _along(self._zeros, x, sizes)
        values = (x / steps).add_(zeros)
        if self.rounding_offset is not None:
            values += _along(self.rounding_offset, x, sizes)
        return values.round_().clamp_(self.qmin, self.qmax).sub_(zeros).mul_(steps)

    def has_channel_scale_of(self, other: "InputQParams") -> bool:
        ours, theirs = self.channel_scale, other.channel_scale
        return ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)

    def equals(self, other: "InputQParams") -> bool:
        is_near = abs(self.scale / other.scale - 1) < 1e-6
        return is_near and self.zero_point == other.zero_point and self.has_channel_scale_of(other)


def _along(values: Tensor, x: Tensor, sizes: int) -> Tensor:
    return values.to(x).reshape(-1, *[1] * sizes)
