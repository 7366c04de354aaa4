"""The integer grid, and the scale and zero point that fit a range onto it."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

Rounding = Literal["half_even", "half_away"]

# A subnormal scale has no finite reciprocal, and runtimes multiply by the reciprocal.
LEAST_SCALE = 2.0**-126
_GREATEST_SCALE = 2.0**126
_MANTISSA = (1 << 23) - 1


@dataclass(frozen=True, kw_only=True)
class QuantSpec:
    """An integer grid. At 8 bits it is:

    =========  ==========================  =========================
    ..         symmetric                   affine
    signed     -127..127, zero point 0     -128..127, any zero point
    unsigned   1..255, zero point 128      0..255, any zero point
    =========  ==========================  =========================

    Attributes:
        bits: 2 to 8.
        symmetric: Whether zero is the middle of the grid. If not, the grid is affine.
        signed: Whether the integers are int8 or uint8.
        axis: The axis that has one scale per index, or None for one scale per tensor.
        rounding: Where a value halfway between two steps goes. ONNX and oneDNN take the even
            step, ncnn the one away from zero.
        power_of_two: Whether scales must be powers of two, for hardware that rescales by shifts.
    """

    bits: int = 8
    symmetric: bool = True
    signed: bool = True
    axis: int | None = None
    rounding: Rounding = "half_even"
    power_of_two: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 8:
            raise ValueError(f"bits={self.bits!r} must be a whole number from 2 to 8")
        if self.axis is not None and type(self.axis) is not int:
            raise ValueError(f"axis={self.axis!r} must be a whole number or None")
        if self.rounding not in get_args(Rounding):
            raise ValueError(f"rounding={self.rounding!r} must be one of {get_args(Rounding)}")
        for name in ("symmetric", "signed", "power_of_two"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name}={value!r} must be True or False")

    @property
    def qmax(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def qmin(self) -> int:
        # A symmetric grid leaves out its lowest integer: x and -x must clip alike.
        return self.qmax - (1 << self.bits) + 1 + self.symmetric

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.signed else torch.uint8


def middle(spec: QuantSpec) -> int:
    """The zero point of a symmetric grid."""
    return 0 if spec.signed else 1 << (spec.bits - 1)


def qparams_from_range(low: Tensor, high: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """Return the float32 scale and int32 zero point whose grid spans `low`, `high` and zero."""
    below, above = (-low.float()).clamp(min=0), high.float().clamp(min=0)
    amax, steps = torch.maximum(below, above), spec.qmax - spec.qmin
    # Halving first keeps the width of the widest ranges finite.
    half_width = amax if spec.symmetric else below / 2 + above / 2
    scale = (half_width / (steps / 2)).clamp(LEAST_SCALE, _GREATEST_SCALE)
    if spec.power_of_two:
        scale = ((scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32)
    # Zeros are exact at any scale; 1 keeps products with other scales in range.
    scale = torch.where(amax == 0, 1.0, scale)
    if spec.symmetric:
        return scale, torch.full_like(scale, middle(spec), dtype=torch.int32)
    return scale, (below / scale).round().clamp(max=steps).int() + spec.qmin
