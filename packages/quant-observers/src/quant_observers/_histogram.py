"""A streaming histogram whose counts do not depend on how the data was batched.

A value's bin is the leading bits of its float32 form, so the bins never move. Only the `_BINS`
bins up to the greatest magnitude are stored, and the first of them also takes everything smaller.
"""

import torch
from torch import Tensor

from ._minmax import RangeObserver
from ._mse import Bins, least_error_amax
from ._spec import QuantSpec

_MANTISSA_BITS = 9  # An 8-bit step then spans at least four bins.
_DROPPED_BITS = 23 - _MANTISSA_BITS
_KEYS_PER_SIGN = 1 << (8 + _MANTISSA_BITS)
_BINS = 24 << _MANTISSA_BITS  # 24 octaves: magnitudes down to 6e-8 of the greatest.
_CHUNK = 1 << 20  # Keeps the keys in cache, and the scratch memory bounded.


class HistogramObserver(RangeObserver):
    """One scale: the one with the least mean squared error on everything observed.

    Attributes:
        counts: int64 ``[2, bins]``, for the positive and the negative values.
        zeros: int64 ``[]``. Zeros are exact at every scale, so they are counted apart.
    """

    counts: Tensor
    zeros: Tensor

    def __init__(self, spec: QuantSpec | None = None) -> None:
        super().__init__(spec or QuantSpec(), per_channel=False)
        with torch.inference_mode(False):
            self.register_buffer("counts", torch.zeros(2, _BINS, dtype=torch.int64))
            self.register_buffer("zeros", torch.zeros((), dtype=torch.int64))

    def _first_key(self) -> int:
        """The key of the first stored bin. Key 0 is the zeros."""
        if not self.max_val.numel():
            return 1
        last = int(self._greatest_magnitude().view(torch.int32)) >> _DROPPED_BITS
        return max(last - _BINS + 1, 1)

    def _observe(self, x: Tensor) -> None:
        previous_first = self._first_key()
        super()._observe(x)
        first = self._first_key()
        counts = _window(self.counts.to(x.device), first - previous_first)
        zeros = self.zeros.to(x.device)
        for chunk in torch.split(x.reshape(-1).view(torch.int32), _CHUNK):
            keys = (chunk >> _DROPPED_BITS).bitwise_and_(2 * _KEYS_PER_SIGN - 1)
            by_key = torch.bincount(keys, minlength=2 * _KEYS_PER_SIGN).view(2, -1)
            zeros = zeros + by_key[:, 0].sum()
            counts += _window(by_key[:, 1:], first - 1)
        self.counts, self.zeros = counts, zeros

    def _choose_amax(self) -> Tensor:
        greatest = self._greatest_magnitude()
        counts = self.counts.sum(0).cpu()
        filled = counts.nonzero().flatten()
        if not len(filled):
            return greatest
        keys = filled + self._first_key()
        # Ending the last bin at the true maximum makes a spike there (ReLU6) exact.
        upper = _lower_edge(keys + 1).clamp(max=float(greatest))
        bins = Bins(_lower_edge(keys), upper, counts[filled].double())
        return torch.full_like(greatest, least_error_amax(bins, self.spec.qmax))


def _window(counts: Tensor, start: int) -> Tensor:
    """Copy `_BINS` columns from `start` on, adding the columns before them to the first."""
    window = counts.new_zeros(2, _BINS)
    kept = counts[:, start : start + _BINS]
    window[:, : kept.shape[1]] = kept
    window[:, 0] += counts[:, :start].sum(1)
    return window


def _lower_edge(keys: Tensor) -> Tensor:
    return (keys << _DROPPED_BITS).to(torch.int32).view(torch.float32).double()
