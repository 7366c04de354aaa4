import math
from dataclasses import dataclass

from torch import Tensor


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
        exact = reference.detach().double().flatten()
        error = exact - actual.detach().flatten()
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
