"""The converted layers. Each is still an instance of its torch.nn class, with its attributes.

An input ``name`` has its `Rounding` in ``name_quantizer``, and a weight its `Int8Weight` in
``name_int8``.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

import quant_qat_modules as qat

from .compute import conv_form, convolve, linear, look_up, look_up_bags
from .pending import Work, as_tensor


class Int8Linear(nn.Linear):
    def forward(self: Any, input: Tensor) -> Tensor:
        parts = self._modules  # Much faster than by attribute.
        grid, bias = parts["input_quantizer"].grid, self._parameters["bias"]
        return linear(input, grid, parts["weight_int8"], bias)


class _Conv:
    _form: Any = None

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return as_tensor(self.start(input, output_size))

    def start(self: Any, input: Any, output_size: list[int] | None = None) -> Tensor | Work:
        options = self.__dict__
        if self.transposed:
            sizes = (self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation)
            options = {
                **options,
                "output_padding": self._output_padding(input, output_size, *sizes),
            }
            self._form = None
        elif self.padding_mode != "zeros":
            input = functional.pad(
                as_tensor(input), self._reversed_padding_repeated_twice, self.padding_mode
            )
        # Some models change a layer's stride or dilation as they run.
        settings = (self.stride, self.padding, self.dilation, self.padding_mode)
        if self._form is None or self._form[0] != settings:
            if not self.transposed:
                padding = self.padding if self.padding_mode == "zeros" else 0
                options = {**options, "padding": padding, "output_padding": None}
            self._form = settings, *conv_form(self.weight_int8, options)
        _, form, extra = self._form
        grid, weight = self._modules["input_quantizer"].grid, self._modules["weight_int8"]
        return convolve(input, grid, weight, self._parameters["bias"], form, self.fusion, extra)


class Int8Conv1d(_Conv, nn.Conv1d): ...


class Int8Conv2d(_Conv, nn.Conv2d): ...


class Int8Conv3d(_Conv, nn.Conv3d): ...


class Int8ConvTranspose1d(_Conv, nn.ConvTranspose1d): ...


class Int8ConvTranspose2d(_Conv, nn.ConvTranspose2d): ...


class Int8ConvTranspose3d(_Conv, nn.ConvTranspose3d): ...


class Int8Embedding(nn.Embedding):
    def forward(self: Any, input: Tensor) -> Tensor:
        return look_up(input, self.weight_int8, self.weight.dtype)


class Int8EmbeddingBag(nn.EmbeddingBag):
    def forward(
        self: Any,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        own = {name: getattr(self, name) for name in ("mode", "include_last_offset", "padding_idx")}
        given = {"offsets": offsets, "per_sample_weights": per_sample_weights}
        return look_up_bags(input, self.weight_int8, self.weight.dtype, **own, **given)


class _Trained:
    """A mixin for a layer of quant-qat-modules whose weight scales no longer move."""

    def train(self: Any, mode: bool = True) -> Any:
        return nn.Module.train(self, mode)

    def flatten_parameters(self) -> None:
        """There are none."""


class Int8MultiheadAttention(_Trained, qat.MultiheadAttention):
    def project(self: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        projected = []
        for index, (name, x) in enumerate({"query": query, "key": key, "value": value}.items()):
            if self._qkv_same_embed_dim:
                weight = self.in_proj_weight_int8
                rows = (index * self.embed_dim, (index + 1) * self.embed_dim)
            else:
                weight, rows = getattr(self, f"{name[0]}_proj_weight_int8"), None
            grid = getattr(self, f"{name}_quantizer").grid
            projected.append(linear(x, grid, weight, biases[index], rows))
        return projected


class _Recurrent(_Trained):
    """Runs on torch's fused float kernel, with the rounded inputs and weights."""

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("weight_") and name.endswith("_quantizer"):
            return self._modules[name.removesuffix("_quantizer") + "_int8"].in_place_of
        return nn.Module.__getattr__(self, name)


class Int8LSTM(_Recurrent, qat.LSTM): ...


class Int8GRU(_Recurrent, qat.GRU): ...


CONVERTED: dict[type, Any] = {
    next(base for base in kind.__mro__ if base.__module__.startswith("torch.nn.")): kind
    for kind in (
        *(Int8Conv1d, Int8Conv2d, Int8Conv3d),
        *(Int8ConvTranspose1d, Int8ConvTranspose2d, Int8ConvTranspose3d),
        *(Int8Linear, Int8Embedding, Int8EmbeddingBag, Int8MultiheadAttention, Int8LSTM, Int8GRU),
    )
}
CONVERTED[nn.modules.linear.NonDynamicallyQuantizableLinear] = Int8Linear
