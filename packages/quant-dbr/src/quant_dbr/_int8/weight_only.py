"""The ops on an int8 weight whose input stays float."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._watch.keys import View
from .kernels import Form, in_float
from .weight import Int8Weight

_CACHED = 2**17  # So many weights are still in a core's cache when they have been widened.
_FEW_ROWS = 8


def multiply_floats(
    x: Tensor, weight: Int8Weight, bias: Any, rows: tuple[int, int] | None
) -> Tensor:
    values: Any = weight._buffers["values"]
    scale: Any = weight._buffers["scale"]
    if rows is not None:
        values, scale = values[rows[0] : rows[1]], scale[rows[0] : rows[1]]
    flat = x.reshape(-1, x.shape[-1])
    is_few = x.is_cpu and len(flat) <= _FEW_ROWS
    if is_few and x.dtype == torch.bfloat16 and not flat.shape[1] % 32:
        # torch's kernel for this is fast in bfloat16 alone, in which our scales would be inexact.
        y = torch._weight_int8pack_mm(flat.clone(), values, flat.new_ones(len(values))).float()
    elif x.dtype != torch.float32 or torch.is_autocast_enabled(x.device.type):
        return functional.linear(x, (values * scale[:, None]).to(x.dtype), bias)
    elif is_few and values.numel() > _CACHED:
        parts = values.split(max(_CACHED // values.shape[1], 1))
        y = torch.cat([functional.linear(flat, part.float()) for part in parts], 1)
    else:
        y = functional.linear(flat, values.float())
    y = y.mul_(scale) if bias is None else torch.addcmul(bias, y, scale)
    return y.view(*x.shape[:-1], -1).to(x.dtype)


def convolve_floats(
    x: Tensor, weight: Int8Weight, bias: Any, form: Form, extra_padding: Sequence[int]
) -> Tensor:
    filters = View(form.kind == "transposed", form.groups).swap(weight.dequantized(x.dtype))
    x = functional.pad(x, list(extra_padding)) if extra_padding else x
    return in_float(x, filters, bias, form)
