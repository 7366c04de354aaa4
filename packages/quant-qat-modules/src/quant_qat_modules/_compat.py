"""The arguments, names and checkpoint keys of torch.ao-style layers."""

import pickle
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize, QConfig

_FUSED_WITH_RELU = ("ConvReLU", "ConvBnReLU", "LinearReLU")


@dataclass(frozen=True)
class Kept:
    """A layer's config. One that cannot be pickled, as with lambdas, must not stop the layer."""

    qconfig: QConfig | None

    def __deepcopy__(self, memo: object) -> "Kept":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.qconfig)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Kept, (None,)
        return Kept, (self.qconfig,)


def positional_qconfig(args: tuple[Any, ...], qconfig: Any) -> tuple[tuple[Any, ...], Any]:
    """torch.ao has the config where torch.nn has the device."""
    if qconfig is None and args and isinstance(args[-1], QConfig):
        return args[:-1], args[-1]
    return args, qconfig


def positional_norm(args: tuple[Any, ...], transposed: bool) -> tuple[tuple[Any, ...], Any]:
    """The convolution's arguments, and by name any that follow `padding_mode` in torch.ao's way."""
    count = 10 if transposed else 9
    if len(args) <= count or not isinstance(args[count], float):
        return args, {}
    names = ("eps", "momentum", "freeze_bn", "qconfig")
    if len(args) > count + len(names):
        raise TypeError(f"After padding_mode, a folding layer takes only {', '.join(names)}.")
    return args[:count], dict(zip(names, args[count:], strict=False))


def without_relu(module: nn.Module) -> nn.Module | None:
    """What is left of one of torch.ao's fused modules that end in a ReLU, or None for any other."""
    kind = type(module)
    if not (kind.__module__.startswith("torch.") and kind.__name__.startswith(_FUSED_WITH_RELU)):
        return None
    if not isinstance(module, nn.Sequential):
        return None
    *rest, _ = module
    return rest[0] if len(rest) == 1 else nn.Sequential(*rest)


def apply_relu(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return output.relu()


def adopt_fake_quant(state_dict: dict[str, Any], prefix: str, quantizer: object) -> None:
    """Replace torch.ao's keys with those of the layer's weight `quantizer`, in place."""
    theirs, outputs = (
        {
            key.removeprefix(start): state_dict.pop(key)
            for key in [*state_dict]
            if key.startswith(start)
        }
        for start in (prefix + "weight_fake_quant.", prefix + "activation_post_process.")
    )
    if outputs:
        warnings.warn(
            "The checkpoint has scales for the outputs of layers, which are left out: these layers "
            "round their inputs. Calibrate the model after loading.",
            stacklevel=2,
        )
    if "scale" not in theirs or not isinstance(quantizer, FakeQuantize):
        return
    scale, count = theirs["scale"].float().flatten(), len(quantizer.observed_scale)
    is_fixed = not theirs.get("observer_enabled", torch.ones(1)).any()
    if is_fixed and len(scale) in (1, count):  # Any other scale follows the weight, as theirs did.
        zero_point = theirs["zero_point"].flatten()
        quantizer.observed_scale.copy_(scale)
        quantizer.zero_point.copy_(zero_point)
        quantizer.disable_observer()
    quantizer.enable_fake_quant(bool(theirs.get("fake_quant_enabled", torch.ones(1)).any()))
