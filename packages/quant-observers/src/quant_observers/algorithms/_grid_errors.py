"""What rounding and clipping an input would do to the model's outputs.

An error ``e`` in an input changes the outputs by about ``J e``. The gradient ``g`` of a random
projection of the outputs has ``E[(g . e)^2] = |J e|^2``, so one backward pass rates every range of
every input (Hutchinson 1989).
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def grid_errors(x: Tensor, steps: Tensor, low: Tensor, high: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns what turns such a gradient of `x` into the squared error that each grid would add.

    `x` and its gradient are ``[samples, channels, values]``. The size of a step and the ends of the
    range are ``[grids, channels]``, or ``[grids, 1]``.
    """
    x, channels = x.mT.contiguous(), x.shape[1]  # As it lies in memory, in the fast layouts.
    ends, places = torch.stack([low, high], 1).unique(dim=0, return_inverse=True)  # type: ignore[no-untyped-call]
    where = (x - x.clamp(low.amax(0), high.amin(0))).bool().flatten().nonzero()[:, 0]
    outside, inexact = x.take(where), x.bool().view(torch.uint8)  # Zero is always on the grid.

    def clipping(pull: Tensor) -> Iterator[Tensor]:
        channel, sample = where % channels, where // max(inexact[0].numel(), 1)
        for pair in ends:
            limits = (
                pair[:, 0].tolist()
                if (pair == pair[:, :1]).all()
                else [end.index_select(0, channel) for end in pair]
            )
            moved = outside.clamp(*limits).sub_(outside).mul_(pull)
            sums = (
                moved.sum()
                if len(inexact) == 1
                else pull.new_zeros(len(inexact)).index_add_(0, sample, moved)
            )
            yield sums.square().sum()

    def rate(grad: Tensor) -> Tensor:
        grad = grad.mT.contiguous()
        power = inexact.to(grad).mul_(grad).square_().sum((0, 1))
        return (steps.square() / 12 * power).sum(1) + torch.stack([*clipping(grad.take(where))])[
            places
        ]

    return rate
