"""Work on many samples at once, with a result that does not depend on how many."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

import torch

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._runtime.engine import Net, WorkerPool
from .float_model import FloatModel

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """torch splits a sum among its threads, so their number would change the integers."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


def each(
    engine: WorkerPool, work: Callable[[T], R], items: Iterable[T], extra_bytes: int = 0
) -> Iterator[R]:
    """`WorkerPool.map`, for work that uses torch."""

    def run(item: T) -> R:
        torch.get_num_threads()  # Only this call makes a new thread take over the setting.
        return work(item)

    return engine.map(run, items, extra_bytes)


class _Turns:
    """Lets each sample do a step only after the sample before it has."""

    def __init__(self) -> None:
        self._done: dict[int, float] = {-1: math.inf}
        self._changed = threading.Condition()

    def wait(self, sample: int, step: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._done.get(sample - 1, -1) >= step)

    def did(self, sample: int, step: float) -> None:
        with self._changed:
            self._done[sample] = step
            self._changed.notify_all()


def observe(
    model: FloatModel,
    net: Net,
    samples: Iterable[Sample],
    blobs: Iterable[str],
    see: Callable[[Sample, str, Array], None],
) -> None:
    """Show `see` each of these blobs as ncnn makes it, and keep none.

    A blob's calls come one at a time and in the order of the samples. The array lasts only for the
    call.
    """
    wanted, turns = model.graph.in_order(blobs), _Turns()

    def run(item: tuple[int, Sample]) -> None:
        index, sample = item
        try:
            with closing(net.walk(model.feed(sample), wanted, sample.name, lend=True)) as walk:
                for step, (blob, values) in enumerate(walk):
                    turns.wait(index, step)
                    see(sample, blob, values)
                    turns.did(index, step)
        finally:
            turns.did(index, math.inf)

    deque(each(net.engine, run, enumerate(samples)), maxlen=0)
