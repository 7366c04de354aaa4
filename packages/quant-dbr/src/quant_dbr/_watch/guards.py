"""What other libraries do to a model that would break a quantized one, or lose its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._errors import DbrError

_RESIZING = ("resize_token_embeddings", "resize_position_embeddings")
_SAVING = ("save_pretrained", "push_to_hub")


def guarded(method: Callable[..., Any], name: str) -> Callable[..., Any] | None:
    """What runs first when the method is called: ``guard(module, is_converted)``.

    If that returns a module, the method itself does not run.
    """

    def refuse_resizing(module: nn.Module, is_converted: bool) -> None:
        raise DbrError(
            f"{name}() replaces weights that have quantizers. Call it on the float model, before "
            "prepare()."
        )

    def refuse_saving(module: nn.Module, is_converted: bool) -> None:
        if is_converted:
            raise DbrError(
                f"from_pretrained() could not restore what {name}() writes of a converted model. "
                "Use quant_dbr.save(model, path) and quant_dbr.load(float_model, path)."
            )

    if name == "fuse" and method.__module__.startswith("ultralytics."):
        # It runs before each prediction. `convert` and `export` fold the BatchNorms themselves.
        return lambda module, is_converted: module
    return refuse_resizing if name in _RESIZING else refuse_saving if name in _SAVING else None


def refuse_tracing(by_proxies: bool) -> None:
    """Refuse to trace a converted model, whose kernels have no form in a graph."""
    by_jit = getattr(torch.jit, "is_tracing", bool)()
    if by_proxies or by_jit or torch.compiler.is_exporting():
        raise DbrError(
            "A converted model cannot be traced or exported: it runs packed int8 kernels. Export "
            "the prepared model, which has the same scales."
        )


# Dynamo must run this, not trace it: it would take torch.compile for an export (torch 2.11), and
# hide the message. This is `assume_constant_result` without the import of the compiler.
refuse_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
