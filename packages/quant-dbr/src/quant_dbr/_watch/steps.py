"""The steps after a convolution that its kernel can do as it writes its result."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Activation(NamedTuple):
    name: str  # oneDNN's.
    limits: tuple[float, ...] = ()

    def apply_(self, x: Tensor) -> Tensor:
        if self.limits:
            return x.clamp_(*self.limits)
        functions: Any = {"relu": functional.relu, "swish": functional.silu}
        return functions.get(self.name, functional.hardswish)(x, inplace=True)  # type: ignore[no-any-return]


class Step(NamedTuple):
    """Either ``x * factor + shift`` with a value per channel, or an activation."""

    name: str
    factor: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation | None = None
    inplace: bool = False


_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), "relu"),
    functional.hardswish: "hardswish",
    functional.silu: "silu",
}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__}
_SUMS = {torch.add, Tensor.add, Tensor.__add__}
_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}


def changes_nothing(func: Any, kwargs: dict[str, Any]) -> bool:
    return func in _DROPOUTS and kwargs.get("training") is False


def step_of(func: Any, args: Any, kwargs: dict[str, Any], shape: torch.Size) -> Step | None:
    """The call as a step on its first argument, which has this `shape`, if it is one.

    torch.nn.functional hands on all but its leading arguments by keyword.
    """
    if (name := _ACTIVATIONS.get(func)) is not None:
        return activation_step(name, (), kwargs.get("inplace", func.__name__.endswith("_")))
    if func is functional.hardtanh or func is functional.relu6:
        limits = kwargs.get("min_val", 0), kwargs.get("max_val", 6)
        return activation_step("hardtanh", limits, kwargs["inplace"])
    if func is functional.batch_norm and not kwargs["training"] and args[1] is not None:
        if len(args[1]) != shape[1]:
            return None
        return norm_step(args[1], args[2], kwargs["weight"], kwargs["bias"], kwargs["eps"])
    if (func in _PRODUCTS or func in _SUMS) and len(args) == 2 and not kwargs:
        # As torchvision's FrozenBatchNorm2d is written.
        other, channels = args[1], (shape[1], *[1] * (len(shape) - 2))
        is_plain = type(other) in (Tensor, torch.nn.Parameter) and other.dtype == torch.float32
        if is_plain and other.shape in (channels, (1, *channels)):
            values = other.flatten().clone()
            return Step("mul", values) if func in _PRODUCTS else Step("add", None, values)
    return None


@functools.lru_cache(maxsize=256)  # An epilogue knows a step again by its identity.
def activation_step(name: str, limits: tuple[float, ...], inplace: bool) -> Step:
    activation = Activation("swish" if name == "silu" else name, tuple(map(float, limits)))
    return Step("relu6" if limits == (0, 6) else name, activation=activation, inplace=inplace)


def norm_step(mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Step:
    factor = (variance.float() + eps).rsqrt()
    if weight is not None:
        factor = factor * weight.float()
    shift = -mean.float() * factor
    return Step("batch_norm", factor, shift if bias is None else shift + bias.float())
