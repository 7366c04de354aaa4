"""A stored int8 weight, and the choice of its kernel."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant_observers.algorithms import tap_scales

from .._errors import warn
from . import onednn
from .epilogue import Epilogue
from .kernels import Form, InFloat, IntMm, Kernel

EMULATED = "emulated in float"


class Constants(nn.Module):
    """Holds buffers that keep their dtype: `half()` would turn a scale of 1e-9 into 0.

    Attributes:
        cache: What was worked out from the buffers. Loading and moving empty it.
    """

    cache: dict[Any, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "cache": {}}  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before, self.cache = dict(self._buffers), {}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            if old is not None:
                self._buffers[name] = old.to(self.get_buffer(name).device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.cache = {}
        super()._load_from_state_dict(*args, **kwargs)


class Int8Weight(Constants):
    """Kernels pack it on first use, since packed weights suit one CPU and cannot be pickled.

    Attributes:
        values: int8, with the output channels first.
        scale: float32, one per output channel.
        channel_scale: What each channel of the input is multiplied by before it is rounded, if any.
        channel_shift: What is then added to it, padding included. The bias makes up for that.
    """

    values: Tensor
    scale: Tensor
    channel_scale: Tensor | None
    channel_shift: Tensor | None

    def __init__(self, values: Tensor, scale: Tensor, channel_scale: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("values", values)
        self.register_buffer("scale", scale)
        self.register_buffer("channel_scale", channel_scale)
        self.register_buffer("channel_shift", None)
        self.cache = {}

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        weight = self.values * self.scale.view(-1, *[1] * (self.values.ndim - 1))
        if (factors := self._buffers.get("channel_scale")) is not None:
            groups, taps = len(factors) // weight.shape[1], weight[0].numel()
            weight.view(groups, -1, taps).mul_(tap_scales(factors, groups, taps))
        return weight.to(dtype)

    def in_place_of(self, weight: Tensor) -> Tensor:
        """`dequantized`, kept for the next call."""
        if weight.dtype not in self.cache:
            self.cache[weight.dtype] = self.dequantized(weight.dtype)
        return self.cache[weight.dtype]  # type: ignore[no-any-return]

    def kernel(self, form: Form, rows: tuple[int, int] | None = None) -> Kernel:
        key = (form, rows)
        if (kernel := self.cache.get(key)) is None:
            kind, how = self.route(form)
            if kind is InFloat and form.kind != "transposed":
                warn(f"int8 is {how}. The numbers are the same, but it is no faster than float.")
            filters = self.values if rows is None else self.values[rows[0] : rows[1]]
            self.cache[key] = kernel = kind(filters, form)
        return kernel

    def epilogue(self, bias: Tensor | None, rows: tuple[int, int] | None = None) -> Epilogue:
        # A tensor from inference mode does not tell whether it has been written to.
        version = 0 if bias is None else None if bias.is_inference() else bias._version
        known = self.cache.get(rows)
        if known is None or known[0] is not bias or known[1] != version or version is None:
            scale = self.scale if rows is None else self.scale[rows[0] : rows[1]]
            epilogue = Epilogue(scale, None if bias is None else bias.detach().float())
            self.cache[rows] = known = bias, version, epilogue
        return known[2]

    def route(self, form: Form) -> tuple[type[Kernel], str]:
        """The kernel for where the weight is now, and that in words."""
        values = self.values
        if form.kind == "transposed":
            return InFloat, f"{EMULATED}: torch has no int8 transposed convolution"
        if values[0].numel() * 128 * 255 >= 2**31 and _greatest_sum(values) >= 2**31:
            return InFloat, f"{EMULATED}: the sums could overflow 32 bits"
        if values.is_cuda:
            if form.kind == "linear":
                return IntMm, "cuBLAS"
            return InFloat, f"{EMULATED}: torch has no int8 convolution for CUDA"
        if values.is_cpu and not torch.backends.mkldnn.enabled:
            return InFloat, f"{EMULATED}: torch.backends.mkldnn is switched off"
        if not values.is_cpu or onednn.support() == "none":
            return InFloat, f"{EMULATED}: torch has no int8 kernels for this {values.device.type}"
        if onednn.support() == "exact":
            return onednn.OneDnnLinear if form.kind == "linear" else onednn.OneDnn, "oneDNN"
        if onednn.has_headroom(values, form.groups):
            return onednn.OneDnn, "oneDNN"
        return onednn.InHalves, "oneDNN in two passes, since this CPU lacks VNNI"

    def extra_repr(self) -> str:
        return str(tuple(self.values.shape))


def _greatest_sum(values: Tensor) -> int:
    return 255 * int(values.flatten(1).int().abs().sum(1).max())
