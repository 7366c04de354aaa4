"""Observers whose scales come from extremes alone."""

from typing import Any, Self

import torch
from torch import Tensor

from ._errors import ObserverError
from ._range import Batch, RangeObserver
from ._readable import has_float64
from ._spec import QuantSpec


class MinMaxObserver(RangeObserver):
    """One scale that clips nothing."""


class PerChannelMinMaxObserver(RangeObserver):
    """One scale that clips nothing for each index of `spec.axis` (0 by default)."""

    _has_axis = True


class MovingAverageMinMaxObserver(RangeObserver):
    """One scale that follows the extremes of recent batches, for ranges that drift in training.

    The first batch sets the range. Each later one moves it `averaging_constant` of the way to its
    own, so the result depends on the order and size of the batches.
    """

    first_min: Tensor
    first_max: Tensor
    batches: Tensor

    def __init__(
        self,
        spec: QuantSpec | None = None,
        *,
        averaging_constant: float = 0.01,
        ignore_masks: bool = True,
        **older: Any,
    ) -> None:
        super().__init__(spec, ignore_masks=ignore_masks, **older)
        if not 0 < averaging_constant <= 1:
            raise ValueError(
                f"averaging_constant={averaging_constant!r} must be above 0 and at most 1"
            )
        self.averaging_constant = averaging_constant
        # With these, `merge` can put another start under the other observer's average.
        self._add_range("first_min", "first_max")
        self._add_buffer("batches", len(self.min_val), dtype=torch.int64)
        if self._has_axis:
            self._per_channel += ("batches",)

    def merge(self, other: Self) -> None:
        """Continue the average with the batches that `other` saw, up to float rounding."""
        if type(other) is type(self) and other.averaging_constant != self.averaging_constant:
            raise ObserverError(
                f"Cannot merge averaging_constant={other.averaging_constant} into "
                f"{self.averaging_constant}. Give both observers the same."
            )
        super().merge(other)

    def _record(self, batch: Batch) -> None:
        extremes = (batch.low, batch.high)
        self._continue(extremes, extremes, (batch.low <= batch.high).long())

    def _merge(self, other: dict[str, Tensor]) -> None:
        firsts = (other["first_min"], other["first_max"])
        self._continue((other["min_val"], other["max_val"]), firsts, other["batches"])

    def _continue(
        self, averages: tuple[Tensor, Tensor], firsts: tuple[Tensor, Tensor], batches: Tensor
    ) -> None:
        """Append `batches` batches, given their own moving average and the first of them."""
        wide = torch.float64 if has_float64(batches) else torch.float32
        # That average still holds this share of its first batch, in place of ours.
        share = (1 - self.averaging_constant) ** batches.to(wide)
        started, grows = self.batches > 0, batches > 0
        own = ((self.min_val, self.first_min), (self.max_val, self.first_max))
        for (ours, our_first), theirs, their_first in zip(own, averages, firsts, strict=True):
            joined = (theirs + share * (ours.to(wide) - their_first)).float()
            ours.copy_(joined.where(started, theirs).where(grows, ours))
            our_first.copy_(their_first.where(grows & ~started, our_first))
        self.batches.add_(batches)


class MovingAveragePerChannelMinMaxObserver(MovingAverageMinMaxObserver):
    """A moving-average scale for each index of `spec.axis` (0 by default)."""

    _has_axis = True
