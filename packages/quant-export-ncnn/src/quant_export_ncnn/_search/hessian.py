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
    pads = w.pads_for(layer, x.shape[3], x.shape[2])
    kernel, stride, dilation = (each(layer)[::-1] for each in (w.kernel, w.strides, w.dilations))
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
    def __init__(
        self, layer: Layer, samples: int, device: torch.device, thorough: bool = False
    ) -> None:
        filters = torch.tensor(w.filters(layer), device=device)
        self._layer, self._device = layer, device
        self.moments = algorithms.Hessian(
            filters.view(w.groups(layer), -1, filters.shape[1]), samples, thorough
        )

    def update(self, x: Array) -> None:
        """With one sample of the input."""
        self.moments.update(patches(self._layer, torch.from_numpy(x).to(self._device)))
