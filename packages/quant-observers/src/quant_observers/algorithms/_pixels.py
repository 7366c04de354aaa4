"""An input of 8-bit pixels is on a grid already.

Other levels than a photo's own would add an error that is the same over flat areas.
"""

import torch
from torch import Tensor

_LEVELS, _MOST_CHANNELS = 256, 4


class PixelLevels:
    """The values that each channel of an input took, for as long as they are few."""

    def __init__(self) -> None:
        self._levels: list[Tensor] | None = []

    def update(self, x: Tensor) -> None:
        """Take in ``[samples, channels, values]``."""
        if self._levels is None or x.shape[1] > _MOST_CHANNELS:
            self._levels = None
            return
        found = [row.unique().float().cpu() for row in x.detach().unbind(1)]  # type: ignore[no-untyped-call]
        pairs = zip(self._levels or found, found, strict=False)
        merged = [torch.cat(pair).unique() for pair in pairs]  # type: ignore[no-untyped-call]
        self._levels = merged if max(map(len, merged)) <= _LEVELS + 1 else None

    def grid(self) -> tuple[Tensor, Tensor] | None:
        """Each channel's step and its black, in float64; or None if they are not pixels."""
        # Padding adds a zero, which need not be a level.
        found = [_grid(x) or _grid(x[x != 0]) for x in self._levels or ()]
        if not found or None in found:
            return None
        steps, blacks = torch.tensor(found, dtype=torch.float64, device="cpu").T
        return steps, blacks


def _grid(levels: Tensor) -> tuple[float, float] | None:
    if len(levels) < 2:
        return None
    levels = levels.double()
    step = float(levels[-1] - levels[0]) / (_LEVELS - 1)
    steps = (levels - levels[0]) / step
    # With fewer levels, there may be others that the samples did not show.
    is_whole = round(float(steps.diff().min())) == 1 and (steps - steps.round()).abs().max() <= 0.01
    return (step, float(levels[0])) if is_whole else None
