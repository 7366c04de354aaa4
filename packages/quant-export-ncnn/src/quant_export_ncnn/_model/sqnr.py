"""quant-observers' arithmetic on arrays, in the runtime's threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quant_observers import SqnrMeter

from .._ncnn.graph import Array


class Meter(SqnrMeter):
    def add(self, expected: Array, actual: Array) -> None:
        self.update(torch.from_numpy(expected), torch.from_numpy(actual))

    def absorb(self, other: SqnrMeter) -> None:
        self.signal += other.signal
        self.noise += other.noise


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """While the children keep every core busy, torch's own threads would only wait for them."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
