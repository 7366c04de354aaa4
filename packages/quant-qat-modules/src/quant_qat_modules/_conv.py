"""Convolutions, plain and transposed, in any number of dimensions."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from quant_observers import QConfig
from quant_observers.algorithms import without_tf32

from ._layer import QuantLayer

_TRANSPOSED = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)


class ConvLayer(QuantLayer, _ConvNd):
    """Weights are quantized as filters, ``[out_channels, in_channels / groups, *kernel_size]``."""

    corrects_bias = True

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """Convolve. `output_size` is for transposed convolutions."""
        filters = self._quantized("weight", self._filters())
        return self._convolve(input, filters, self._corrected(self.bias, filters), output_size)

    def _attach(self, qconfig: QConfig) -> None:
        padding = self.padding
        if self.transposed and not all(isinstance(size, int) for size in padding):
            # torch builds such a layer, and fails only when it runs.
            raise ValueError(
                f"{type(self).__name__} does not take padding={''.join(map(str, padding))!r}. "
                "Give the padding as numbers."
            )
        super()._attach(qconfig)

    def _weights(self) -> dict[str, Tensor]:
        return {"weight": self._filters()}

    def _filters(self) -> Tensor:
        return self._swap_channels(self.weight)

    def _swap_channels(self, weight: Tensor) -> Tensor:
        """Turn a weight from the layer's layout to filters, or back again."""
        if not self.transposed:
            return weight
        if self.groups == 1:
            return weight.transpose(0, 1)
        return weight.reshape(self.groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)

    def _convolve(
        self, input: Tensor, filters: Tensor, bias: Tensor | None, output_size: list[int] | None
    ) -> Tensor:
        if not self.transposed and output_size is not None:
            raise TypeError(f"{type(self).__name__} takes no output_size: it is not transposed.")
        x, weight = self._quantized("input", input), self._swap_channels(filters)
        with without_tf32(x, not self.training):
            if not self.transposed:
                return self._conv_forward(x, weight, bias)
            return self._transposed(x, weight, bias, output_size)

    def _transposed(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None
    ) -> Tensor:
        layer: Any = self  # torch's annotations do not fit its own use of these.
        dims = len(self.kernel_size)
        extra = layer._output_padding(
            x, output_size, self.stride, self.padding, self.kernel_size, dims, self.dilation
        )
        return _TRANSPOSED[dims - 1](
            x, weight, bias, self.stride, layer.padding, extra, self.groups, self.dilation
        )


class Conv1d(ConvLayer, nn.Conv1d):
    """`nn.Conv1d` with `input_quantizer` and `weight_quantizer`."""


class Conv2d(ConvLayer, nn.Conv2d):
    """`nn.Conv2d` with `input_quantizer` and `weight_quantizer`."""


class Conv3d(ConvLayer, nn.Conv3d):
    """`nn.Conv3d` with `input_quantizer` and `weight_quantizer`."""


class ConvTranspose1d(ConvLayer, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` with `input_quantizer`, and `weight_quantizer` per output channel."""


class ConvTranspose2d(ConvLayer, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with `input_quantizer`, and `weight_quantizer` per output channel."""


class ConvTranspose3d(ConvLayer, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with `input_quantizer`, and `weight_quantizer` per output channel."""
