"""The grid of an input, which no longer changes."""

import functools
import math
from dataclasses import astuple, dataclass
from typing import Self

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize, QuantSpec, quantize

from .._errors import DbrError
from .._per_token import token_scales, token_steps

MIDDLE = 128
_WHOLE = 1.5 * 2**23


@functools.lru_cache(maxsize=4096)
def _constant(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """Given a number, torch would make this tensor in every call."""
    return torch.tensor(value, dtype=dtype, device="cpu")


@dataclass(frozen=True)
class Grid:
    """An input's grid on uint8, which the kernels take. A signed one is moved up by 128.

    One without any steps stands for an input that stays float.
    """

    scale: float
    zero_point: int
    qmin: int
    qmax: int
    half_away: bool
    per_token: bool

    @classmethod
    def of(cls, quantizer: FakeQuantize, per_token: bool) -> Self:
        if quantizer.weight_only:
            return cls(1.0, 0, 0, 0, False, False)
        spec, (scale, zero_point) = quantizer.spec, quantizer.calculate_qparams()
        zero, low, high = (
            int(x) + MIDDLE * spec.signed for x in (zero_point, spec.qmin, spec.qmax)
        )
        half_away = spec.rounding == "half_away"
        return cls(1.0 if per_token else float(scale), zero, low, high, half_away, per_token)

    @property
    def is_float(self) -> bool:
        return self.qmin == self.qmax

    def integers(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """uint8, and the scales of the tokens if they have their own."""
        # A token's own scale carries NaN on. On an accelerator, looking would mean waiting.
        if not self.per_token and x.is_cpu and x.numel() and math.isnan(x.detach().amax()):
            raise DbrError(
                "An int8 layer was given NaN, which no integer stands for. Check the model's input "
                "and the float layers before it."
            )
        if self.half_away or not x.is_cpu:
            steps, scales = self._steps(x)
            # torch has no vectorised cast from float to a byte.
            return steps.add_(self.zero_point).to(torch.int32).to(torch.uint8), scales
        x = x.detach() if x.requires_grad else x
        x = x if x.dtype == torch.float32 else x.float()
        scales = token_scales(x, self.qmax - MIDDLE) if self.per_token else None
        steps = torch.div(x, _constant(self.scale) if scales is None else scales)
        # Added to a float whose last bit is worth 1, a value is rounded and lands in the low byte.
        odd = self.zero_point % 2  # It would send halves to the odd step, so it is added later.
        steps.add_(_constant(_WHOLE + self.zero_point - odd))
        if scales is None:
            steps.clamp_(_WHOLE + self.qmin - odd, _WHOLE + self.qmax - odd)
        q = steps.view(torch.int32).to(torch.uint8)
        return q.add_(_constant(1, torch.uint8)) if odd else q, scales

    def rounded(self, x: Tensor) -> Tensor:
        if self.is_float:
            return x
        steps, scales = self._steps(x)
        return steps.mul_(self.scale if scales is None else scales).to(x.dtype)

    def _steps(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.per_token and x.numel():
            return token_steps(x, self.qmax - MIDDLE)
        x = x.detach().float()
        if self.half_away:  # On a grid of -128..127, which holds any symmetric one.
            spec = QuantSpec(symmetric=False, rounding="half_away")
            shift = self.zero_point - MIDDLE
            steps = quantize(x, self.scale, spec, shift).float().sub_(shift)
        else:
            # By a number, CUDA would multiply with its reciprocal, which rounds differently.
            steps = torch.div(x, self.scale if x.is_cpu else x.new_full((), self.scale)).round_()
        return steps.clamp_(self.qmin - self.zero_point, self.qmax - self.zero_point), None


class Rounding(nn.Module):
    """Stands where the quantizer of an input stood, and keeps its grid in the state dict."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        return self.grid.rounded(x)

    def extra_repr(self) -> str:
        if (grid := self.grid).is_float:
            return "float"
        return "per token" if grid.per_token else f"{grid.scale:.3g} * (q - {grid.zero_point})"

    def get_extra_state(self) -> Tensor:
        return torch.tensor(astuple(self.grid), dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        scale, zero_point, qmin, qmax, half_away, per_token = state.tolist()
        ends = int(zero_point), int(qmin), int(qmax)
        self.grid = Grid(scale, *ends, bool(half_away), bool(per_token))
