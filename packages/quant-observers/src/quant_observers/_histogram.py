"""A streaming histogram whose counts do not depend on how the data was batched.

A value's key is the leading bits of its float32 form, so bins never move. Only the `_BINS` keys up
to the greatest magnitude are stored, and the first of them also takes everything smaller.
"""

import functools
import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ._bins import Bins, Distribution, percentile_range
from ._kl import least_divergence_range
from ._mse import least_error_qparams
from ._range import Batch, RangeObserver, in_memory_order
from ._readable import readable
from ._spec import QuantSpec, qparams_from_range

Method = Literal["mse", "percentile", "kl", "max"]

_MANTISSA_BITS = 9  # A step of a symmetric 8-bit grid then spans at least four bins.
_DROPPED_BITS = 23 - _MANTISSA_BITS
_KEYS_PER_SIGN = 1 << (8 + _MANTISSA_BITS)
_BINS = 24 << _MANTISSA_BITS  # 24 octaves: magnitudes down to 6e-8 of the greatest.
_CHUNK = 1 << 21  # Keeps the keys in a CPU's cache, yet is far longer than their counts.
_DEVICE_CHUNK = 1 << 26  # Only bounds the scratch memory.


class HistogramObserver(RangeObserver):
    """One scale, chosen from a histogram of everything observed.

    Attributes:
        method: How the range is chosen; it can be changed after collecting. ``"mse"`` gives the
            least squared error, ``"percentile"`` clips a share of the values, ``"kl"`` gives the
            least divergence, and ``"max"`` clips nothing.
        percentile: The percentage of values that ``"percentile"`` leaves unclipped.
        counts: int64 ``[2, bins]``, for the positive and the negative values.
        zeros: int64 ``[]``. Zeros are exact at every scale, so they are counted apart.
    """

    counts: Tensor
    zeros: Tensor

    def __init__(
        self,
        spec: QuantSpec | None = None,
        *,
        method: Method = "mse",
        percentile: float = 99.99,
        ignore_masks: bool = True,
        **older: Any,
    ) -> None:
        super().__init__(spec, ignore_masks=ignore_masks, **older)
        self.method, self.percentile = method, percentile
        self._add_buffer("counts", 2, _BINS, dtype=torch.int64)
        self._add_buffer("zeros", dtype=torch.int64)

    @property
    def method(self) -> Method:
        return self._method

    @method.setter
    def method(self, method: Method) -> None:
        if method not in get_args(Method):
            raise ValueError(f"method={method!r} must be one of {get_args(Method)}")
        self._method = method

    @property
    def percentile(self) -> float:
        return self._percentile

    @percentile.setter
    def percentile(self, percentile: float) -> None:
        # A fraction such as 0.9999 would be a valid percentage, and clip nearly everything.
        if not isinstance(percentile, int | float) or not 50 <= percentile <= 100:
            raise ValueError(f"percentile={percentile!r} must be from 50 to 100, such as 99.99")
        self._percentile = percentile

    def extra_repr(self) -> str:
        return f"{self.spec}, method={self.method!r}"

    def _record(self, batch: Batch) -> None:
        by_key = _count_keys(batch.values)
        if batch.mask_level is not None:
            by_key[1, _key(-batch.mask_level) :] = 0
        if batch.finite is not None:
            by_key *= batch.finite
        self._add(batch.low, batch.high, by_key[:, 1:], 1)
        self.zeros.add_(by_key[:, 0].sum())

    def _merge(self, other: dict[str, Tensor]) -> None:
        low, high = other["min_val"], other["max_val"]
        self._add(low, high, other["counts"], _first_key(low, high))
        self.zeros.add_(other["zeros"])

    def _add(self, low: Tensor, high: Tensor, counts: Tensor, first_key: Tensor | int) -> None:
        if readable(counts):
            self._add_by_slices(low, high, counts, int(first_key))
            return
        previous = _first_key(self.min_val, self.max_val)
        self._widen(low, high)
        first = _first_key(self.min_val, self.max_val)
        ours, theirs = _window(self.counts, first - previous), _window(counts, first - first_key)
        self.counts.copy_(ours + theirs)

    def _add_by_slices(self, low: Tensor, high: Tensor, counts: Tensor, first_key: int) -> None:
        """The same in fewer steps, which tells on small tensors."""
        moves = max(-float(low), float(high)) > max(-float(self.min_val), float(self.max_val))
        first = int(_first_key(self.min_val, self.max_val))
        self._widen(low, high)
        if moves and (shift := int(_first_key(self.min_val, self.max_val)) - first):
            old, first = self.counts.clone(), first + shift
            _add_window(self.counts.zero_(), old, shift)
        _add_window(self.counts, counts, first - first_key)

    def _qparams(self) -> tuple[Tensor, Tensor]:
        search = self._search
        if torch.compiler.is_compiling():  # As a decorator, this would slow down our import.
            search = torch.compiler.disable(search)  # type: ignore[no-untyped-call]
        return search()

    def _search(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = super()._qparams()
        values = self._distribution()
        if self.method == "max" or not values.negative.total + values.positive.total:
            return scale, zero_point
        if self.method == "mse":
            best, at = least_error_qparams(values, self.spec, widest=float(scale))
            return scale.fill_(best), zero_point.fill_(at)
        if self.method == "kl":
            low, high = least_divergence_range(values, levels=1 << (self.spec.bits - 1))
        else:
            low, high = percentile_range(values, self.percentile, 1 if self.spec.symmetric else 2)
        return qparams_from_range(scale.new_tensor([low]), scale.new_tensor([high]), self.spec)

    def _distribution(self) -> Distribution:
        first = int(_first_key(self.min_val, self.max_val))
        above, below = float(self.max_val), -float(self.min_val)
        positive, negative = self.counts.cpu()
        if self.spec.symmetric:
            positive, negative, above = positive + negative, negative[:0], max(above, below)
        return Distribution(
            _bins(negative, first, below), int(self.zeros), _bins(positive, first, above)
        )


class HistogramObserverKL(HistogramObserver):
    """A `HistogramObserver` with ``method="kl"``: 2048 bins and, at 8 bits, 128 target levels."""

    def __init__(
        self, spec: QuantSpec | None = None, *, ignore_masks: bool = True, **older: Any
    ) -> None:
        super().__init__(spec, method="kl", ignore_masks=ignore_masks, **older)


def _count_keys(x: Tensor) -> Tensor:
    """int64 ``[2, keys]``."""
    chunks = torch.split(in_memory_order(x), _CHUNK if readable(x) else _DEVICE_CHUNK)
    return functools.reduce(Tensor.add_, map(_count_chunk, chunks)).view(2, -1)


def _count_chunk(values: Tensor) -> Tensor:
    size = 2 * _KEYS_PER_SIGN
    keys = (values.float().view(torch.int32) >> _DROPPED_BITS).bitwise_and_(size - 1)
    if readable(values):  # It is faster, but would wait for a device.
        return torch.bincount(keys, minlength=size)
    counts = keys.new_zeros(size, dtype=torch.int64)
    return counts.index_add_(0, keys, counts.new_ones(1).expand(len(keys)))


def _key(magnitude: float) -> int:
    fraction, exponent = math.frexp(magnitude)
    return int((exponent + 125 + 2 * fraction) * (1 << _MANTISSA_BITS))


def _first_key(low: Tensor, high: Tensor) -> Tensor:
    """The key of the first stored bin, as ``[1]``. Key 0 is the zeros."""
    last = torch.maximum(-low, high).clamp(min=0).abs().view(torch.int32) >> _DROPPED_BITS
    return (last.long() - _BINS + 1).clamp(min=1)


def _window(counts: Tensor, start: Tensor) -> Tensor:
    """Copy `_BINS` columns from `start` on, adding the columns before them to the first.

    No column after them holds a count.
    """
    columns = start + torch.arange(_BINS, device=counts.device)
    width = counts.shape[1]
    window = counts.gather(1, columns.clamp(max=width - 1).expand(2, -1)) * (columns < width)
    window[:, 0] += counts.sum(1) - window.sum(1)
    return window


def _add_window(target: Tensor, counts: Tensor, start: int) -> None:
    """``target += _window(counts, start)``."""
    kept = counts[:, start : start + _BINS]
    target[:, : kept.shape[1]].add_(kept)
    target[:, 0].add_(counts[:, :start].sum(1))


def _bins(counts: Tensor, first_key: int, greatest: float) -> Bins:
    filled = counts.nonzero().flatten()
    keys = filled + first_key
    # Ending the last bin at the true maximum makes a spike there (ReLU6) exact.
    upper = _lower_edge(keys + 1).clamp(max=greatest)
    lower = _lower_edge(keys).where(filled > 0, 0.0)
    return Bins(lower, upper, counts[filled].double())


def _lower_edge(keys: Tensor) -> Tensor:
    return (keys << _DROPPED_BITS).to(torch.int32).view(torch.float32).double()
