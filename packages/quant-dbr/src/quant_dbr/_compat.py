"""The arguments and dynamic configs of PyTorch's own define-by-run prototype."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quant_observers import FakeQuantize, QConfig, get_qconfig

from ._errors import DbrError

_MATRICES = (nn.Linear, nn.LSTM, nn.GRU, nn.MultiheadAttention)


@dataclass(frozen=True)
class Dynamic:
    """The config for torch's dynamic quantization of matrix products, without calibration."""

    per_token = dynamic = True

    def activation(self) -> FakeQuantize:
        return get_qconfig("x86").activation()

    def weight(self) -> FakeQuantize:
        return get_qconfig("x86").weight()

    def float_reason(self, op: nn.Module | str) -> str | None:
        fits = op == "linear" or isinstance(op, _MATRICES)
        return None if fits else "a dynamic config is for linear and recurrent layers"


def translated(qconfig: QConfig, where: str) -> QConfig:
    """Ours in place of one whose activations have only a placeholder for an observer."""
    made: Any = qconfig.activation()
    if not type(made).__module__.startswith("torch.") or not hasattr(made, "dtype"):
        return qconfig
    is_dynamic = getattr(made, "is_dynamic", False)
    if not is_dynamic and type(made).__name__ != "PlaceholderObserver":
        return qconfig
    if getattr(qconfig.weight(), "dtype", None) not in (torch.qint8, torch.quint8):
        raise DbrError(
            f"The config for {where} does not have 8-bit weights. Use get_qconfig('x86'), or "
            "model.half() for float16."
        )
    return Dynamic() if is_dynamic else get_qconfig("x86", activation_bits=None)


def in_our_order(custom: Any, fuse: Any, qat: Any, non_leaf: Any) -> tuple[Any, Any, Any]:
    """torch has `observer_non_leaf_module_list` sixth. Outputs are not rounded, so it is unused."""
    if isinstance(custom, list | tuple) or fuse is None or isinstance(fuse, Mapping):
        # Its `fuse_modules` has landed in `qat`, where False cannot be told from our default.
        non_leaf, custom, fuse, qat = (
            custom,
            fuse if isinstance(fuse, Mapping) else None,
            True,
            False,
        )
    if not isinstance(non_leaf or (), list | tuple | set) or not all(
        isinstance(kind, type) for kind in non_leaf or ()
    ):
        raise DbrError(f"observer_non_leaf_module_list takes a list of classes; got {non_leaf!r}.")
    return custom, fuse, qat
