"""Checkpointing and the compiler both compute forward values again in the backward pass.

By then an observer has moved on, and they must get the scale that the forward pass used.
"""

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_CALLS = 64  # How many calls of one quantizer can await their backward pass.
_AUTOGRAD = ModuleTracker()  # Never entered, so it hooks nothing: only `is_bw` is read.
_OPS = torch.library.Library("quant_observers", "FRAGMENT")  # type: ignore[no-untyped-call]
_OPS.define("snapshot(Tensor x) -> Tensor")  # type: ignore[no-untyped-call]
_OPS.impl("snapshot", torch.clone, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


def snapshot(x: Tensor) -> Tensor:
    """A copy that the compiler keeps. It would derive a plain one anew, from updated buffers."""
    compiling = torch.compiler.is_dynamo_compiling()
    return torch.ops.quant_observers.snapshot(x) if compiling else x.clone()


def recomputing() -> bool:
    return not torch.compiler.is_compiling() and _AUTOGRAD.is_bw


class Replay:
    """The scales of recent calls, found again by the sum of the input.

    The latest scale would not do: a shared quantizer, or a second forward pass, has moved it.
    """

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    def note(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> None:
        self._calls = [(_signature(x), scale, zero_point), *self._calls[: _CALLS - 1]]

    def find(self, x: Tensor) -> tuple[Tensor, Tensor]:
        calls = [call for call in self._calls if call[0].device == x.device]
        signatures, scales, zero_points = (torch.stack(part) for part in zip(*calls, strict=True))
        # The nearest, since not every kernel repeats bit for bit; of equals, the latest.
        index = (signatures - _signature(x)).abs().nan_to_num(torch.inf).argmin().reshape(1)
        return scales.index_select(0, index)[0], zero_points.index_select(0, index)[0]


def _signature(x: Tensor) -> Tensor:
    return x.detach().sum(dtype=torch.float32)
