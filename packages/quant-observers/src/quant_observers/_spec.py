"""The integer grid, and the arithmetic that puts values on it."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

Rounding = Literal["half_even", "half_away"]


@dataclass(frozen=True, kw_only=True)
class QuantSpec:
    """A symmetric, signed integer grid.

    Attributes:
        bits: 2 to 8.
        axis: The axis that has one scale per index, or None for one scale per tensor.
        rounding: Where a value halfway between two steps goes. ONNX and oneDNN take the even
            step, ncnn the one away from zero.
    """

    bits: int = 8
    axis: int | None = None
    rounding: Rounding = "half_even"

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 8:
            raise ValueError(f"bits={self.bits!r} must be a whole number from 2 to 8")
        if self.rounding not in get_args(Rounding):
            raise ValueError(f"rounding={self.rounding!r} must be one of {get_args(Rounding)}")

    @property
    def qmax(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def qmin(self) -> int:
        return -self.qmax  # Not -128: x and -x must clip alike.


def qparams_from_amax(amax: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """Return the float32 scale and int32 zero point that put `amax` on `spec.qmax`."""
    # A subnormal scale has no finite reciprocal, and runtimes multiply by the reciprocal.
    scale = (amax.float() / spec.qmax).clamp(min=torch.finfo(torch.float32).tiny)
    # Zeros are exact at any scale; 1 keeps products with other scales in range.
    scale = torch.where(amax == 0, 1.0, scale)
    return scale, torch.zeros_like(scale, dtype=torch.int32)


def quantize(x: Tensor, scale: Tensor | float, spec: QuantSpec) -> Tensor:
    """Return ``clamp(round(x / scale))`` as int8, in the shape of `x`.

    `scale` has one element, or ``x.shape[spec.axis]`` of them.
    """
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    if spec.axis is not None:
        shape = [1] * x.ndim
        shape[spec.axis] = -1
        scale = scale.reshape(shape)
    steps = (x.float() / scale).clamp_(spec.qmin, spec.qmax)
    if spec.rounding == "half_even":
        return steps.round_().to(torch.int8)
    # Doubling the fraction is exact; adding 0.5 instead would round 0.49999997 up.
    return steps.frac().mul_(2).trunc_().add_(steps.trunc_()).to(torch.int8)
