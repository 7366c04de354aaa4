"""Scales for linear layers that round each token by its own range.

No range is fixed for them. But a few channels of a language model are far larger than the rest, and
would take all of that range, so a factor for each channel moves part of their size to the weights.
"""

from collections.abc import Sequence

import numpy as np

from .._int8.qparams import ActivationQParams
from .._int8.qspec import INT8
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer

_STRENGTHS = (0, 0.35, 0.5, 0.65)  # The exponents of SmoothQuant.
_ROWS_EACH, _MOST_ROWS, _MOST_FILTERS = 8, 256, 2048  # That choose among them.
_MOST_FACTOR = 64.0  # Either way, which keeps the scaled values within fp16.


class TokenStatistics:
    """What the rows of one blob are like, each scaled to a mean square of 1."""

    def __init__(self) -> None:
        self._fourth_powers, self._peaks, self._count = np.zeros(()), np.zeros(()), 0
        self._rows: list[Array] = []

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, values.shape[-1])
        self._peaks = np.maximum(self._peaks, np.abs(rows).max(0))
        sizes = np.sqrt(np.square(rows).mean(1, keepdims=True))
        rows = np.divide(rows, sizes, out=np.zeros_like(rows), where=sizes > 0)
        self._fourth_powers = self._fourth_powers + np.square(np.square(rows)).sum(0, float)
        self._count += len(rows)
        if len(self._rows) < _MOST_ROWS:
            self._rows += [*rows[:: -max(len(rows) // _ROWS_EACH, 1)].copy()]

    def qparams(self, readers: Sequence[Layer]) -> ActivationQParams | None:
        """Those with which these layers add the least noise. None if the blob was always zero."""
        if not self._peaks.any():
            return None
        filters = np.concatenate(
            [w.filters(x)[:: -(-w.outputs(x) // _MOST_FILTERS)] for x in readers]
        )
        sizes = (self._fourth_powers / self._count) ** 0.25
        ratios = _floored(np.linalg.norm(filters, axis=0)) / _floored(sizes)
        ratios /= np.median(ratios)
        tried = ((ratios**x).clip(1 / _MOST_FACTOR, _MOST_FACTOR) for x in _STRENGTHS)
        rows = np.array(self._rows)
        factors = min((x.astype("f") for x in tried), key=lambda x: _noise(rows * x, filters / x))
        inv_scale = float(np.float32(INT8.qmax / (self._peaks * factors).max()))
        scales = factors if np.ptp(factors) else None
        return ActivationQParams(inv_scale, scales, over_rows=True, per_row=True)


def _floored(sizes: Array) -> Array:
    return np.maximum(sizes, sizes.max() * 1e-4 + 1e-30)  # type: ignore[no-any-return]


def _noise(rows: Array, filters: Array) -> float:
    """What rounding each row and each filter by its own range adds to their products."""
    a, b = np.square(rows), np.square(filters)
    return float(a.max(1).sum() * b.sum() + a.sum() * b.max(1).sum())
