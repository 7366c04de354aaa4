"""Sums of products of uint8 inputs and int8 filters. All kernels give the same sums."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._watch.keys import View
from .epilogue import Epilogue
from .grid import MIDDLE, Grid


class Form(NamedTuple):
    """How filters meet their input. Each tuple has an entry per spatial dimension."""

    kind: Literal["linear", "conv", "transposed"] = "linear"
    groups: int = 1
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()


class Kernel:
    """An int8 kernel for one set of filters. A linear one takes ``[tokens, features]``."""

    def __init__(self, filters: Tensor, form: Form) -> None:
        self.form = form

    def __call__(self, q: Tensor, grid: Grid, epilogue: Epilogue, output: Grid | None) -> Tensor:
        """float32, or uint8 on the `output` grid."""
        y = self.sums(q, grid.zero_point)
        per_channel = (-1, *[1] * (y.ndim - 2))
        y.mul_((epilogue.scale * grid.scale).view(per_channel))
        if epilogue.bias is not None:
            y.add_(epilogue.bias.view(per_channel))
        return epilogue.finish_(y, output)

    def sums(self, q: Tensor, zero_point: int) -> Tensor:
        """The sums of the integer products, as float32."""
        raise NotImplementedError


class InFloat(Kernel):
    """Multiplies the integers as floats, which is exact while a sum stays below 2**24."""

    def __init__(self, filters: Tensor, form: Form) -> None:
        super().__init__(filters, form)
        if form.kind == "transposed":
            filters = View(True, form.groups).swap(filters).contiguous()
        self._weight = filters.float()

    def sums(self, q: Tensor, zero_point: int) -> Tensor:
        x = q.float().sub_(zero_point)
        with torch.autocast(x.device.type, enabled=False):
            return in_float(x, self._weight, None, self.form)


def in_float(x: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> Tensor:
    """torch's own op. A transposed convolution takes its weight with the input channels first."""
    if form.kind == "linear":
        return functional.linear(x, weight, bias)
    options: dict[str, Any] = form._asdict()
    kind = "conv_transpose" if options.pop("kind") == "transposed" else "conv"
    name = f"{kind}{len(form.stride)}d"
    if form.kind == "conv":
        del options["output_padding"]
    return getattr(functional, name)(x, weight, bias, **options)  # type: ignore[no-any-return]


class IntMm(Kernel):
    """cuBLAS needs more than 16 rows, and sizes that are multiples of 8."""

    def __init__(self, filters: Tensor, form: Form) -> None:
        super().__init__(filters, form)
        self._outputs, inputs = filters.shape
        self._weight = functional.pad(filters, (0, -inputs % 8, 0, -self._outputs % 8)).t()
        self._totals = filters.sum(1, dtype=torch.int32)

    def sums(self, q: Tensor, zero_point: int) -> Tensor:
        tokens, inputs = q.shape
        signed = (q ^ MIDDLE).view(torch.int8).contiguous()
        if tokens % 32 or inputs % 8:
            signed = functional.pad(signed, (0, -inputs % 8, 0, -tokens % 32))
        sums = torch._int_mm(signed, self._weight)[:tokens, : self._outputs]
        if zero_point != MIDDLE:
            sums = sums.add_(self._totals, alpha=MIDDLE - zero_point)
        return sums.to(torch.float32, memory_format=torch.contiguous_format)
