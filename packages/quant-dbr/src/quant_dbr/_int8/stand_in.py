"""What code finds where a float weight was: a tensor with its shape and type, and no memory."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import DbrError
from .._structure import map_tensors
from .._watch.keys import View
from .weight import Int8Weight


@dataclass(eq=False)
class Source:
    """A parameter that is gone.

    Attributes:
        names: All that it had.
        replaced: Those under which there is now a `StandIn`. A float layer keeps the parameter.
        parts: Int8 weights that cover it.
    """

    names: Sequence[str]
    replaced: Sequence[str]
    parts: Sequence[tuple[Int8Weight, View]]
    shape: Sequence[int]
    dtype: torch.dtype

    def stand_in(self) -> "StandIn":
        return StandIn(self, torch.empty(tuple(self.shape), dtype=self.dtype, device="meta"))

    def dequantized(self) -> Tensor:
        whole = self.parts[0][0].scale.new_empty(tuple(self.shape), dtype=self.dtype)
        for weight, view in self.parts:
            view.part(whole).copy_(view.swap(weight.dequantized(self.dtype)))
        return whole


class StandIn(Tensor):
    """A tensor that stands for an int8 weight.

    Its views are stand-ins too. Any other op is given the dequantized values.
    """

    source: Source
    outline: Tensor  # On the meta device.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source, outline: Tensor) -> "StandIn":
        with torch._C.DisableTorchFunction():
            self: StandIn = Tensor._make_wrapper_subclass(
                cls,
                outline.shape,
                outline.stride(),
                outline.storage_offset(),
                dtype=outline.dtype,
                device=source.parts[0][0].values.device,
            )
        self.source, self.outline = source, outline
        return self

    def dequantized(self) -> Tensor:
        return self.source.dequantized().as_strided(*_layout(self.outline))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if type(first) is StandIn:
            # In inference mode `reshape` and `to` arrive whole, and may turn out to be copies.
            if func.is_view and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
            if func.is_view:
                outlines = func(first.outline, *args[1:], **kwargs)
                return map_tensors(outlines, lambda outline: StandIn(first.source, outline))
            if (alias := func._schema.arguments[0].alias_info) is not None and alias.is_write:
                raise DbrError(
                    f"{first.source.names[0]!r} is stored as int8, and cannot be written to. "
                    "Change it in the float model, or keep it float with a rule in qconfig_dict."
                )
        args, kwargs = map_tensors((args, kwargs), _values)
        return func(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantized().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.dequantized().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({self.dequantized()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _revive, (self.source, *_layout(self.outline))

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return _revive(copy.deepcopy(self.source, memo), *_layout(self.outline))


def _revive(source: Source, *layout: Any) -> StandIn:
    return StandIn(source, source.stand_in().outline.as_strided(*layout))


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.storage_offset()


def _values(x: Tensor) -> Tensor:
    return x.dequantized() if type(x) is StandIn else x
