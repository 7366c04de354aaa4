"""A scale for each token, found as the model runs.

A few channels of a transformer's activations are a hundred times the rest, and only in some tokens.
One scale for the whole tensor would leave the other tokens a handful of steps.
"""

import torch
from torch import Tensor

_LEAST_SCALE = 2.0**-126


def token_steps(x: Tensor, qmax: int) -> tuple[Tensor, Tensor]:
    """Whole float32 steps from zero, and their scales, which have 1 for their last dimension."""
    x = x.detach().float()
    scales = x.abs().amax(-1, keepdim=True).div_(qmax).clamp_(min=_LEAST_SCALE)
    return torch.div(x, scales).round_(), scales
