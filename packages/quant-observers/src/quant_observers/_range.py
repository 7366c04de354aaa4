"""What every observer does: take the extremes of a tensor, leaving out masks and refusing NaN."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ._arithmetic import channel_count
from ._compat import TorchAoNames, spec_from
from ._errors import NonFiniteError, NotObservedError, ObserverError
from ._readable import readable
from ._spec import QuantSpec, qparams_from_range
from ._stateful import Stateful

# An empty range is this far inside out. A weight average would turn infinities into NaN.
_EMPTY = 1e-30


class Batch(NamedTuple):
    """One observed tensor.

    Attributes:
        low: float32 ``[1]`` or ``[channels]``; +inf where there is nothing to record.
        high: Likewise; -inf where there is nothing to record.
        finite: bool ``[]``; if false, the tensor must leave no trace. None if known to be true.
        mask_level: Values up to this are masks. None if it is known that there are none.
    """

    values: Tensor
    low: Tensor
    high: Tensor
    finite: Tensor | None
    mask_level: float | None


def _mask_level(dtype: torch.dtype) -> float:
    # With room for a mask that has been scaled, or added to a score. Both are histogram edges.
    return -64512.0 if dtype == torch.float16 else -(2.0**100)


class RangeObserver(TorchAoNames, Stateful):
    """Tracks the least and greatest value.

    Args:
        spec: The grid that the scales are for.
        ignore_masks: Whether -inf and values near the dtype's minimum are attention masks, which
            set no range. If not, -inf is an error like +inf.
        older: In place of `spec`, torch.ao's `dtype`, `qscheme`, `ch_axis` and their kin.

    Attributes:
        min_val: float32 ``[1]`` or ``[channels]``. It is above `max_val` until values arrive.
        max_val: Likewise.
        masked: int64 ``[]``. How many values were taken for masks.
        non_finite: int64 ``[]``. How many tensors held NaN or infinity where that could not be
            raised at once: on an accelerator, or in compiled code.
    """

    min_val: Tensor
    max_val: Tensor
    masked: Tensor
    non_finite: Tensor
    _has_axis = False

    def __init__(
        self, spec: QuantSpec | None = None, *, ignore_masks: bool = True, **older: Any
    ) -> None:
        super().__init__()
        spec = spec_from(type(self).__name__, spec, older, self._has_axis)
        if spec is None:
            spec = QuantSpec(axis=0 if self._has_axis else None)
        if not isinstance(spec, QuantSpec):
            raise TypeError(f"spec={spec!r} must be a QuantSpec, such as QuantSpec(bits=8)")
        if self._has_axis != (spec.axis is not None):
            needed = "an axis, such as QuantSpec(axis=0)" if self._has_axis else "axis=None"
            raise ValueError(f"{type(self).__name__} needs a spec with {needed}; got {spec}")
        self.spec = spec
        self.ignore_masks = ignore_masks
        self._add_range("min_val", "max_val")
        self._add_buffer("masked", dtype=torch.int64)
        self._add_buffer("non_finite", dtype=torch.int64)

    def forward(self, x: Tensor) -> Tensor:
        """Record `x`, which may have any shape and real dtype, and return it unchanged."""
        check_dense(x, self)
        if x.numel():
            self._move_to(x.device)
            batch = self._measure(x.detach())
            self._expect_channels(len(batch.low))
            self._record(batch)
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Return float32 ``scale`` and int32 ``zero_point``, of shape ``[1]`` or ``[channels]``."""
        name = type(self).__name__
        if self.non_finite:
            raise NonFiniteError(
                f"{name} was given NaN or infinity in {int(self.non_finite)} of its calls. Check "
                "the data and the layer that made it, then reset() and observe again."
            )
        if not (self.min_val <= self.max_val).any():
            seen = "only attention masks" if self.masked else "no values"
            raise NotObservedError(
                f"{name} has seen {seen}. Call it on data that reaches it before asking for a "
                "scale."
            )
        return self._qparams()

    def merge(self, other: Self) -> None:
        """Become what this observer would be had it gone on to see all that `other` saw."""
        if type(other) is not type(self) or other.spec.axis != self.spec.axis:
            raise ObserverError(f"Cannot merge {other!r} into {self!r}. Use observers of one kind.")
        if other.min_val.numel():
            self._expect_channels(len(other.min_val))
            device = self.min_val.device
            self._merge({name: t.to(device, copy=True) for name, t in other.named_buffers()})
        self.masked.add_(other.masked.to(self.masked.device))
        self.non_finite.add_(other.non_finite.to(self.masked.device))

    def reset(self) -> None:
        """Forget everything observed."""
        for buffer in self.buffers():
            buffer.zero_()
        self._empty_range()

    def extra_repr(self) -> str:
        return str(self.spec)

    def _qparams(self) -> tuple[Tensor, Tensor]:
        return qparams_from_range(self.min_val, self.max_val, self.spec)

    def _record(self, batch: Batch) -> None:
        self._widen(batch.low, batch.high)

    def _merge(self, other: dict[str, Tensor]) -> None:
        self._widen(other["min_val"], other["max_val"])

    def _widen(self, low: Tensor, high: Tensor) -> None:
        ours, theirs = self.min_val <= self.max_val, low <= high
        low, high = low.where(theirs, self.min_val), high.where(theirs, self.max_val)
        self.min_val.copy_(torch.minimum(self.min_val, low).where(ours, low))
        self.max_val.copy_(torch.maximum(self.max_val, high).where(ours, high))

    def _add_range(self, *names: str) -> None:
        for name in names:
            self._add_buffer(name, 0 if self._has_axis else 1)
        if self._has_axis:
            self._per_channel += names
        self._empty_range()

    def _empty_range(self) -> None:
        self.min_val.fill_(_EMPTY)
        self.max_val.fill_(-_EMPTY)

    def _expect_channels(self, channels: int) -> None:
        if not len(self.min_val):
            self._resize(channels)
            self._empty_range()
        elif channels != len(self.min_val):
            raise ObserverError(
                f"{type(self).__name__} was given {channels} channels on axis {self.spec.axis} "
                f"after {len(self.min_val)}. Use one observer per tensor. If a layer was resized, "
                "as by resize_token_embeddings(), do that before the model is quantized."
            )

    def _measure(self, x: Tensor) -> Batch:
        if x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            x = x.float()
        low, high = _extremes(x, self.spec.axis)
        now, level, masks = readable(x), _mask_level(x.dtype), None
        if self.ignore_masks and (not now or float(low.min()) <= level):
            masks = x <= level
            low = _extremes(x.masked_fill(masks, math.inf), self.spec.axis)[0]
            high = high.masked_fill(high <= level, -math.inf)
        finite = ((low > -math.inf) & (high < math.inf)).all()
        if now and not finite:
            raise NonFiniteError(
                f"{type(self).__name__} was given NaN or infinity, which no scale can represent. "
                "Check the data and the layer that made it."
            )
        if masks is not None:
            self.masked.add_(masks.sum() * finite)
        if not now:
            self.non_finite.add_(~finite)
            low, high = low.where(finite, math.inf), high.where(finite, -math.inf)
        return Batch(x, low, high, None if now else finite, None if masks is None else level)


def check_dense(x: Tensor, module: torch.nn.Module) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{type(module).__name__} takes a tensor; got {type(x).__name__}")
    if x.is_complex() or x.is_nested or x.layout != torch.strided:
        raise ObserverError(
            f"{type(module).__name__} takes dense, real tensors; got a complex, sparse or nested "
            "one. Give it the values as a dense tensor."
        )


def in_memory_order(x: Tensor) -> Tensor:
    """Flatten `x`, without a copy if it is merely transposed or channels-last."""
    if not x.is_contiguous() and not torch.compiler.is_compiling():
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return x.reshape(-1)


def _extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    if axis is None:
        low, high = in_memory_order(x).aminmax()
    else:
        channel_count(x, axis)
        others = [dim for dim in range(x.ndim) if dim != axis % x.ndim]
        low, high = (x.amin(others), x.amax(others)) if others else (x, x)
    # Adding 0 turns -0.0 into 0.0, so that not even the sign of a zero depends on the order.
    return low.float().reshape(-1) + 0.0, high.float().reshape(-1) + 0.0
