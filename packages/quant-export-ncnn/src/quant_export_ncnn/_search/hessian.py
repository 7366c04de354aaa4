"""The first and second moments of what an ncnn layer multiplies its weights by."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quant_observers import algorithms

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer

_MOST_SUMMED = 2**21


def matrix_bytes(layer: Layer) -> int:
    return 4 * w.groups(layer) * int(w.filters(layer).shape[1]) ** 2


def patches(layer: Layer, x: Tensor) -> Tensor:
    """Those of `algorithms.patches`, with ncnn's padding."""
    if layer.type == "InnerProduct":
        return algorithms.patches(x.reshape(-1, w.input_channels(layer)))
    x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
    axes = list(zip((3, 2), w.kernel(layer), w.strides(layer), w.dilations(layer), strict=True))
    pads = list(w.pads(layer))
    if (rule := pads[0]) < 0:
        totals = [max((k - 1) * d - (x.shape[axis] - 1) % s, 0) for axis, k, s, d in axes]
        pads = [
            (total + (side == (rule == w.SAME_UPPER))) // 2 for total in totals for side in (0, 1)
        ]
    _, kernel, stride, dilation = zip(*reversed(axes), strict=True)
    return algorithms.patches(functional.pad(x, pads), w.groups(layer), kernel, stride, dilation)


class Mean:
    """Of each tap's input, as ``[groups, taps, 1]``."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._total, self._count = torch.zeros(()), 0
        self._sum, self._summed = np.zeros(0, np.float32), 0

    def update(self, x: Array) -> None:
        """Small samples of one size are added up first, which is much faster."""
        if self._summed and x.shape != self._sum.shape:
            self._flush()
        self._sum = self._sum + x if self._summed else x.copy()
        self._summed += 1
        if x.size >= _MOST_SUMMED:
            self._flush()

    def value(self) -> Tensor:
        self._flush()
        return self._total / self._count

    def _flush(self) -> None:
        if self._summed:
            sums, count = algorithms.patch_sums(patches(self._layer, torch.from_numpy(self._sum)))
            self._total = self._total + sums
            self._count += count * self._summed
            self._sum, self._summed = np.zeros(0, np.float32), 0


class Hessian:
    def __init__(self, layer: Layer, samples: int, device: torch.device) -> None:
        filters = torch.tensor(w.filters(layer), device=device)
        self._layer, self._device = layer, device
        self.moments = algorithms.Hessian(
            filters.view(w.groups(layer), -1, filters.shape[1]), samples
        )

    def update(self, seen: Array, exact: Array | None = None) -> None:
        """One sample of the input, and what it is in the float model if that differs."""
        given = (torch.from_numpy(x).to(self._device) for x in (seen, exact) if x is not None)
        self.moments.update(*(patches(self._layer, x) for x in given))
