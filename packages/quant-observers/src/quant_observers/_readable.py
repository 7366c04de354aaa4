import torch
from torch import Tensor


def readable(x: Tensor) -> bool:
    """Whether Python can look at values like `x` without stalling a device or breaking a graph."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()
