"""quant-observers' measure of error, on arrays."""

import numpy as np
import torch

from quant_observers import SqnrMeter

from .._ncnn.graph import Array


class Meter(SqnrMeter):
    def add(self, expected: Array, actual: Array) -> "Meter":
        """Add a pair of arrays. Where the shapes differ, everything counts as lost."""
        actual = actual if actual.shape == expected.shape else np.zeros_like(expected)
        self.update(torch.from_numpy(expected), torch.from_numpy(actual))
        return self

    def absorb(self, other: SqnrMeter) -> None:
        self.signal += other.signal
        self.noise += other.noise
