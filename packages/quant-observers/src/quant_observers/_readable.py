import torch
from torch import Tensor


def has_float64(x: Tensor) -> bool:
    """Apple's MPS and several other accelerators lack it."""
    return x.is_cpu or x.is_cuda


def readable(x: Tensor) -> bool:
    """Whether Python can look at values like `x` without stalling a device or breaking a graph."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()
