"""A scale for each token, found as the model runs.

A few channels of a transformer's activations are a hundred times the rest, and only in some tokens.
One scale for the whole tensor would leave the other tokens a handful of steps.
"""

import torch
from torch import Tensor

_LEAST_SCALE = torch.tensor(2.0**-126, dtype=torch.float32, device="cpu")


def token_scales(x: Tensor, qmax: int) -> Tensor:
    """The scale of each token of float32 values. Its last dimension is 1, and none is zero."""
    return torch.add(_LEAST_SCALE, x.abs().amax(-1, True), alpha=1 / qmax)


def token_steps(x: Tensor, qmax: int) -> tuple[Tensor, Tensor]:
    """Whole float32 steps from zero, and their scales."""
    x = x.detach().float()
    scales = token_scales(x, qmax)
    return torch.div(x, scales).round_(), scales
