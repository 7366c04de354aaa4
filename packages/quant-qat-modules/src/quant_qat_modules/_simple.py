"""Layers that are one function of their input."""

from torch import Tensor, nn

from ._layer import QuantLayer


class Linear(QuantLayer, nn.Linear):
    """`nn.Linear` with `input_quantizer` and `weight_quantizer`."""

    _in_fast_path = corrects_bias = True

    def forward(self, input: Tensor) -> Tensor:
        x, weight = self._quantized("input", input), self._quantized("weight", self.weight)
        return nn.functional.linear(x, weight, self._corrected(self.bias, weight))


class AdaptiveAvgPool2d(QuantLayer, nn.AdaptiveAvgPool2d):
    """`nn.AdaptiveAvgPool2d` with `input_quantizer`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self._quantized("input", input))

    def _weights(self) -> dict[str, Tensor]:
        return {}
