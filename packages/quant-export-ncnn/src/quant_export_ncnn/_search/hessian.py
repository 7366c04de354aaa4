"""The first and second moments of what a layer multiplies its weights by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer

_ROWS_PER_TAP = 24  # Over all samples. More patches than this add little but time.
_LEAST_ROWS = 8192
_MOST_SHUFFLED, _MOST_SUMMED = 2**16, 2**21


def matrix_bytes(layer: Layer) -> int:
    return 4 * w.groups(layer) * int(w.filters(layer).shape[1]) ** 2


def patches(layer: Layer, x: Tensor) -> Tensor:
    """A view of ``[groups, channels, height, width, batch, rows, columns]``."""
    if layer.type == "InnerProduct":
        return x.reshape(-1, w.input_channels(layer)).T[None, :, None, None, None, :, None]
    x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
    axes = list(zip((3, 2), w.kernel(layer), w.strides(layer), w.dilations(layer), strict=True))
    pads = list(w.pads(layer))
    if (rule := pads[0]) < 0:
        totals = [max((k - 1) * d - (x.shape[axis] - 1) % s, 0) for axis, k, s, d in axes]
        pads = [
            (total + (side == (rule == w.SAME_UPPER))) // 2 for total in totals for side in (0, 1)
        ]
    x = functional.pad(x, pads)
    for axis, size, stride, dilation in reversed(axes):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return torch.unflatten(x.permute(1, 4, 5, 0, 2, 3), 0, (w.groups(layer), -1))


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
            view = patches(self._layer, torch.from_numpy(self._sum))
            self._total = self._total + view.sum((4, 5, 6)).flatten(1)[..., None]
            self._count += view.shape[4:].numel() * self._summed
            self._sum, self._summed = np.zeros(0, np.float32), 0


class Hessian:
    """The second moment of a layer's input, per group, from a draw of the patches.

    Attributes:
        filters: The layer's, as ``[groups, outputs, taps]``.
    """

    def __init__(self, layer: Layer, samples: int, device: torch.device) -> None:
        self._layer = layer
        groups, taps = w.groups(layer), w.filters(layer).shape[1]
        self.filters = torch.tensor(w.filters(layer), device=device).view(groups, -1, taps)
        self._per_sample = max(_ROWS_PER_TAP * taps, _LEAST_ROWS) // samples + 1
        self._random = np.random.default_rng(0)
        self._pending: list[list[Tensor]] = []
        self._drawn = 0
        self._square = self.filters.new_zeros(groups, taps, taps)
        self._cross: Tensor | None = None

    def update(self, seen: Array, exact: Array | None = None) -> None:
        """One sample of the input, and what it is in the float model if that differs."""
        given = (torch.from_numpy(x) for x in (seen, exact) if x is not None)
        views = [patches(self._layer, x.to(self.filters.device)) for x in given]
        sizes = views[0].shape[4:]
        drawn = np.sort(self._draw(sizes.numel()))
        where: Any = (..., *map(torch.from_numpy, np.unravel_index(drawn, sizes)))
        self._pending.append([view[where].flatten(1, 3) for view in views])
        if sum(rows[0].shape[-1] for rows in self._pending) >= 512:  # Thin products are slow.
            self._flush()

    def _draw(self, count: int) -> Array:
        if count > _MOST_SHUFFLED:
            return self._random.choice(count, min(self._per_sample, count), replace=False)
        return self._random.permutation(count)[: self._per_sample]

    def products(self) -> tuple[Tensor, Tensor | None]:
        """Of the seen input with itself, and of the error that it gives the output with it."""
        self._flush()
        return (
            self._square / self._drawn,
            None if self._cross is None else self._cross / self._drawn,
        )

    @property
    def rows_per_tap(self) -> float:
        return self._drawn / self.filters.shape[-1]

    def _flush(self) -> None:
        if self._pending:
            seen, *exact = (torch.cat(parts, -1) for parts in zip(*self._pending, strict=True))
            self._square.baddbmm_(seen, seen.mT)
            if exact:
                cross = self.filters @ (exact[0] - seen) @ seen.mT
                self._cross = cross if self._cross is None else self._cross + cross
            self._drawn += seen.shape[-1]
            self._pending = []
