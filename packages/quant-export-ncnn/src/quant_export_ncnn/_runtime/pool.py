"""Several child processes, to run one model on many samples at once."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Self, TypeVar

from .client import Net, Runtime

T = TypeVar("T")
R = TypeVar("R")
_MOST_CHILDREN = 4  # Each holds the float and an int8 model.


class Pool:
    def __enter__(self) -> Self:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min(cores or 1, _MOST_CHILDREN)
        with ExitStack() as stack:
            self._runtimes = [stack.enter_context(Runtime()) for _ in range(count)]
            self._threads = stack.enter_context(ThreadPoolExecutor(count))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextmanager
    def loaded(self, param: Path, title: str, *, exact: bool = False) -> Iterator["Copies"]:
        def load(runtime: Runtime) -> Net:
            return runtime.load_ncnn(param, title, exact=exact)

        nets = list(self._threads.map(load, self._runtimes))
        yield Copies(nets, self._threads)
        for net in nets:  # After an error, the pool ends anyway.
            net.unload()


class Copies:
    """One model in each child. Only one `map` of a pool may be under way."""

    def __init__(self, nets: list[Net], threads: ThreadPoolExecutor) -> None:
        self._threads, self._count = threads, len(nets)
        self._idle: SimpleQueue[Net] = SimpleQueue()
        for net in nets:
            self._idle.put(net)

    def map(self, work: Callable[[Net, T], R], items: Iterable[T]) -> Iterator[R]:
        """In order, so that no sum depends on the number of children."""

        def run(item: T) -> R:
            net = self._idle.get()
            try:
                return work(net, item)
            finally:
                self._idle.put(net)

        ahead: deque[Future[R]] = deque()
        for item in items:
            ahead.append(self._threads.submit(run, item))
            if len(ahead) > self._count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
