import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ._readable import has_float64

_CHUNK = 1 << 16  # Keeps the float64 copies in a CPU's cache.


@dataclass
class SqnrMeter:
    """The signal-to-quantization-noise ratio over any number of tensor pairs.

    Attributes:
        signal: The sum of the squared reference values.
        noise: The sum of the squared differences.
    """

    signal: float = 0.0
    noise: float = 0.0

    def update(self, reference: Tensor, actual: Tensor) -> None:
        """Add a pair of tensors of one shape."""
        if reference.shape != actual.shape:
            raise ValueError(
                f"Cannot compare shape {tuple(actual.shape)} with {tuple(reference.shape)}"
            )
        if not has_float64(reference):
            reference, actual = reference.cpu(), actual.cpu()
        size = _CHUNK if reference.is_cpu else max(reference.numel(), 1)
        chunks = (torch.split(x.detach().flatten(), size) for x in (reference, actual))
        for wanted, got in zip(*chunks, strict=True):
            exact = wanted.double()
            error = exact - got.double()
            self.signal += float(exact @ exact)
            self.noise += float(error @ error)

    @property
    def db(self) -> float:
        """The ratio in decibels: inf without noise, and -inf after NaN or infinity."""
        if self.noise == 0:
            return math.inf
        if self.signal == 0 or not math.isfinite(self.noise):
            return -math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))
