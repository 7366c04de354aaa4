"""A tensor that layers read in int8, what it held, and the grids that suit that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..algorithms import ChannelStats, InputQParams, PixelLevels, grid_errors
from ._backend import Product


@dataclass(frozen=True)
class Shaping:
    """What a grid may have beside its range, as for `ChannelStats.qparams`."""

    asymmetric: bool = False
    cross_layer: bool = False
    smoothquant: bool = False


@dataclass(eq=False, kw_only=True)
class Site:
    """An input that is rounded once, for all the `products` that read it.

    Attributes:
        grid: The calibrated one, or None if there is none to choose, as with a scale per token.
        sizes: How many axes follow its channels, or None if it is not known which those are.
        is_affine: Whether its grid always has a zero point.
        may_shift: Whether a symmetric grid can be given one.
        may_scale: Whether each channel can be given a scale.
        levels: Its values so far, if it may be an image.
    """

    grid: InputQParams | None
    products: Sequence[Product]
    sizes: int | None
    is_affine: bool = False
    may_shift: bool = True
    may_scale: bool = True
    levels: PixelLevels | None = None
    stats: ChannelStats = field(default_factory=ChannelStats)

    def pixel_grid(self, steps: Tensor, blacks: Tensor) -> InputQParams | None:
        """The backend's grid for the result of `PixelLevels.grid`, if it has one."""
        return None

    def by_channel(self, x: Tensor, samples: int) -> Tensor:
        """`x` as ``[samples, channels, values]``. With another first axis it counts as one."""
        sizes = self.sizes or 0
        rows = samples if x.ndim > 1 + sizes and len(x) == samples else 1
        if self.sizes is None:
            return x.reshape(samples if x.shape[:1] == (samples,) else 1, 1, -1)
        channels, values = x.shape[-1 - sizes], math.prod(x.shape[x.ndim - sizes :])
        return x.reshape(rows, -1, channels, values).transpose(1, 2).flatten(2)

    def observe(self, x: Tensor, samples: int) -> None:
        self.stats.update(values := self.by_channel(x, samples))
        if self.levels:
            self.levels.update(values)

    def spanning(self, clip: float, shaping: Shaping) -> InputQParams:
        """A grid that clips nothing of a magnitude up to `clip`."""
        assert self.grid
        qmin, qmax = self.grid.qmin, self.grid.qmax
        half, may_scale = (qmax - qmin) // 2, self.may_scale and self.sizes is not None
        found = self.stats.qparams(
            clip,
            [product.filters for product in self.products if may_scale],
            asymmetric=self.is_affine or (shaping.asymmetric and self.may_shift),
            cross_layer=shaping.cross_layer,
            smoothquant=shaping.smoothquant,
            qmax=half,
        )
        middle = qmin + half if found.zero_point < 0 else qmax - half
        return replace(found, zero_point=found.zero_point + middle, qmin=qmin, qmax=qmax)

    def rate(
        self, grids: Sequence[InputQParams]
    ) -> Callable[[Tensor, int], Callable[[Tensor], Tensor]]:
        """A function from its values and their number of samples to these grids' `grid_errors`."""
        by_grid = ((grid.steps, *grid.ends) for grid in grids)
        tables = [torch.stack(torch.broadcast_tensors(*x)) for x in zip(*by_grid, strict=True)]  # type: ignore[no-untyped-call]

        def for_values(x: Tensor, samples: int) -> Callable[[Tensor], Tensor]:
            values = self.by_channel(x.detach().float(), samples)
            errors = grid_errors(values, *(table.to(x.device) for table in tables))
            return lambda gradient: errors(self.by_channel(gradient.float(), samples))

        return for_values
