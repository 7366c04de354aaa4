"""From a call to its key, and to whether it can be int8."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._modules import is_within
from .._structure import tensors
from .keys import Key, View
from .ops import Call

_COMPUTED = (
    "its weight is computed, or is no parameter of the model; use a torch.nn layer, whose weight "
    "norm, pruning or parametrization is folded"
)


class Stored(NamedTuple):
    """The parameter or buffer that a tensor is, or is a view of."""

    names: Sequence[str]
    whole: Tensor
    is_parameter: bool


class Identity(NamedTuple):
    """What a call computes, and with which weight.

    Attributes:
        why_float: Why the call cannot be int8, whatever the config.
        weight_first: Whether the weight is the left operand of a product.
    """

    key: Key
    why_float: str = ""
    weight_first: bool = False


def identify(
    call: Call, path: str, position: str, find: Callable[[Tensor], Stored | None]
) -> Identity | None:
    """Tell what a call computes.

    None for a call that computes nothing worth naming, such as a sum of indices.
    """
    op, here = call.op, Key(path, call.op.name, position)
    if op.kind == "float":
        return Identity(here, op.why_float)
    operands = list(call.get("tensors") or ()) if op.kind == "cat" else call.operands()
    values = operands[1:] if op.kind == "table" else operands
    if not values or not all(isinstance(x, Tensor) and x.is_floating_point() for x in values):
        return None
    if op.on_request and not all(x.ndim for x in values):
        return None
    if any(x.is_nested or x.layout != torch.strided for x in tensors(operands)):
        return Identity(here, "it has a sparse or nested operand")
    if call.kwargs.get("out") is not None:
        return Identity(here, "it writes to out=")
    if op.on_request:
        return Identity(here)
    left, right = operands
    weight, stored, weight_first = right, find(right), False
    if op.kind == "matmul" and stored is None:
        weight, stored, weight_first = left, find(left), True
        if stored is None:
            return Identity(
                here, "it has a vector operand" if min(left.ndim, right.ndim) < 2 else ""
            )
    if stored is None:
        return Identity(here, _COMPUTED)

    name = next((name for name in stored.names if is_within(name, path)), stored.names[0])
    view = _view(call, weight, stored.whole, weight_first)
    key = Key(path, op.name, weight=name, view=view or View())
    if not stored.is_parameter:
        why = "its weight is a buffer, which may be a fixed filter that needs its precision"
    elif op.kind in ("linear", "matmul") and weight.ndim != 2:
        why = "its weight is not a matrix"
    elif call.kwargs.get("max_norm") is not None:
        why = "max_norm changes its weight; use the torch.nn layer"
    else:
        why = "" if view and weight.numel() else _COMPUTED
    # The same weight may be in another call here that can be int8.
    return Identity(here, f"{why} ({name})") if why else Identity(key, "", weight_first)


def _view(call: Call, weight: Tensor, whole: Tensor, weight_first: bool) -> View | None:
    kind = call.op.kind
    swapped = kind == "transposed" or (kind == "matmul" and not weight_first)
    groups = call.get("groups", 1) if kind in ("conv", "transposed") else 1
    offset = weight.storage_offset() - whole.storage_offset()
    layout, own = (weight.shape, weight.stride()), (whole.shape, whole.stride())
    if not offset and layout == own:
        return View(swapped, groups)
    if not offset and whole.ndim == 2 and layout == (own[0][::-1], own[1][::-1]):
        return View(not swapped)
    if not whole.is_contiguous() or 0 in weight.stride() or weight.dtype != whole.dtype:
        return None
    return View(swapped, groups, tuple(map(int, (offset, *weight.shape, *weight.stride()))))
