"""Keeping a value from the running statistics as it was before the BatchNorm updated them."""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_AUTOGRAD = ModuleTracker()  # Never entered: only `is_bw` is read.
_OPS = torch.library.Library("quant_qat_modules", "FRAGMENT")  # type: ignore[no-untyped-call]
_OPS.define("opaque(Tensor x) -> Tensor")  # type: ignore[no-untyped-call]
_OPS.impl("opaque", torch.clone, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class Steady:
    """Checkpointing and the compiler would both compute the value again in the backward pass."""

    _last: Tensor | None = None

    def hold(self, value: Tensor) -> Tensor:
        """`value`, as the forward pass had it."""
        if torch.compiler.is_dynamo_compiling():  # It stores what an unknown op returns.
            return torch.ops.quant_qat_modules.opaque(value)  # type: ignore[no-any-return]
        if torch.compiler.is_compiling():  # An export, whose tensors must not be kept.
            return value
        if self._last is None or not _AUTOGRAD.is_bw:
            self._last = value
        return self._last
