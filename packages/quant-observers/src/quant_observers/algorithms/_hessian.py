"""The first and second moments of what a layer multiplies its weights by."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ROWS_PER_TAP = 24  # Over all samples. More patches than this add little but time.
_LEAST_ROWS, _LEAST_PER_GROUP = 8192, 1024
_STRIP = 384  # Of the square, whose strips are computed only up to the diagonal.
_MOST_SHUFFLED = 2**16
_THOROUGH_ROWS, _ASIDE_ONE_IN = 4, 4


def patches(
    x: Tensor,
    groups: int = 1,
    kernel: Sequence[int] = (),
    stride: Sequence[int] = (),
    dilation: Sequence[int] = (),
) -> Tensor:
    """A view of the padded ``[batch, channels, *sizes]``, as a convolution meets it.

    The result is ``[groups, channels per group, *kernel, batch, *positions]``. A linear layer has
    no kernel, and its input is ``[rows, features]``.
    """
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    first = 2 + len(kernel)
    return torch.unflatten(
        x.permute(1, *range(first, x.ndim), 0, *range(2, first)), 0, (groups, -1)
    )


def _first_position(view: Tensor) -> int:
    return (view.ndim + 1) // 2


def patch_sums(view: Tensor) -> tuple[Tensor, int]:
    """The sum of `patches` for each tap, as ``[groups, taps, 1]``, and how many there are."""
    first = _first_position(view)
    return view.sum(tuple(range(first, view.ndim))).flatten(1)[..., None], view.shape[
        first:
    ].numel()


class Hessian:
    """The second moment of a layer's input, per group, from a draw of the patches.

    Args:
        filters: The layer's, in float32, on the device that is to do the work.
        updates: How often `update` will be called, so that each call gives its share.
        thorough: Whether to draw more patches, and to keep those of some updates `aside` as well.
            `gptq_round` then finds its damping from those, and tries more scales.
    """

    def __init__(self, filters: Tensor, updates: int, thorough: bool = False) -> None:
        self.filters = filters
        self.aside = Hessian(filters, updates) if thorough else None
        self._updates = 0
        groups, _, taps = filters.shape
        rows = max(_ROWS_PER_TAP * taps, _LEAST_ROWS // groups, _LEAST_PER_GROUP)
        self._per_update = rows * (_THOROUGH_ROWS if thorough else 1) // updates + 1
        self._random = torch.Generator().manual_seed(0)
        self._pending: list[Tensor] = []
        self._drawn = 0
        self._square = filters.new_zeros(groups, taps, taps)

    def update(self, seen: Tensor) -> None:
        """Take in the `patches` of the input."""
        first = _first_position(seen)
        drawn, where = self._draw(seen.shape[first:].numel()), list[Any]()
        for size in reversed(seen.shape[first:]):
            where.insert(0, drawn % size)
            drawn = drawn // size
        self._add(rows := seen[(..., *where)].flatten(1, -2).to(self.filters))
        self._updates += 1
        if self.aside and self._updates % _ASIDE_ONE_IN == 0:
            self.aside._add(rows)

    def _add(self, rows: Tensor) -> None:
        self._pending.append(rows)
        if sum(rows.shape[-1] for rows in self._pending) >= 512:  # Thin products are slow.
            self._flush()

    def square(self) -> Tensor:
        """The mean product of each tap with each other, as a new ``[groups, taps, taps]``."""
        self._flush()
        square = self._square / max(self._drawn, 1)
        for start in range(_STRIP, square.shape[1], _STRIP):
            strip = slice(start, start + _STRIP)
            square[:, :start, strip] = square[:, strip, :start].mT
        return square

    @property
    def rows_per_tap(self) -> float:
        self._flush()
        return max(self._drawn, 1) / self.filters.shape[-1]

    def _draw(self, count: int) -> Tensor:
        options: dict[str, Any] = {"generator": self._random, "device": "cpu"}
        if count > max(_MOST_SHUFFLED, 8 * self._per_update):  # Few will be drawn twice.
            return torch.randint(count, (self._per_update,), **options).sort().values
        return torch.randperm(count, **options)[: self._per_update].sort().values

    def _flush(self) -> None:
        if self._pending:
            seen = torch.cat(self._pending, -1)
            for end in range(_STRIP, seen.shape[1] + _STRIP, _STRIP):
                strip = slice(end - _STRIP, end)
                self._square[:, strip, :end] += seen[:, strip] @ seen[:, :end].mT
            self._drawn += seen.shape[-1]
            self._pending = []
