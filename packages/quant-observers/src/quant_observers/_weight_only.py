"""What stands in front of a layer whose input stays float."""

import torch
from torch import Tensor

from ._fake_quantize import FakeQuantize
from ._minmax import MinMaxObserver


class FloatInput(FakeQuantize):
    """Needs no calibration, and keeps the extremes only to tell that it was reached."""

    weight_only = True

    def __init__(self) -> None:
        super().__init__(MinMaxObserver())

    def forward(self, x: Tensor) -> Tensor:
        if self.observer_enabled and not self.fake_quant_enabled:
            self.observer(x.detach())
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return torch.ones_like(self.observed_scale), torch.zeros_like(self.zero_point)
