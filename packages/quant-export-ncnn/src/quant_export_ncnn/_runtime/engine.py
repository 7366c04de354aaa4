"""Models that live in child processes, one for each core."""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import LifoQueue
from typing import Any, ClassVar, Self, TypeVar

from .._ncnn.graph import Array
from .child import Child
from .memory import give_back_memory

T = TypeVar("T")
R = TypeVar("R")
Feed = Mapping[str, Array]
_MOST_CHILDREN, _WARM_CHILDREN = 16, 2
# A child holds up to four forms of the model. All together may take a quarter of the memory.
_FORMS, _CHILD_BYTES, _MEMORY_SHARE = 4, 2**28, 4


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_CHILDREN)


def _memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 2**33


class Runtime:
    """A model loads in each child when first used there, so its files must stay until `unload`.

    Within `map`, each thread has a child of its own. Any other thread uses the first.
    """

    def __enter__(self) -> Self:
        self._keys = itertools.count()
        self._children = {0: Child()}
        self._here = threading.local()
        self._threads = ThreadPoolExecutor(usable_cores())
        self._model_bytes = 0
        return self

    def __exit__(self, *_: object) -> None:
        for child in list(self._children.values()):
            child.process.kill()  # So that no thread has to be waited for.
        self._threads.shutdown(cancel_futures=True)
        for child in self._children.values():
            child.close()

    @property
    def child(self) -> Child:
        index = getattr(self._here, "index", 0)
        if index not in self._children:
            self._children[index] = Child()
        return self._children[index]

    def warm_up(self, for_onnx: bool) -> None:
        """Have the children do their imports while the caller does its own."""
        for index in range(1, min(usable_cores(), _WARM_CHILDREN)):
            self._children[index] = Child()
        if for_onnx:  # If this fails, so will the next request, with a better message.
            self._threads.submit(self.child.ask, "ONNX Runtime", "starting", "import_onnx")

    def clear(self) -> None:
        """Give all memory back, and recover from a crash. Models load again when next used."""
        for index, child in self._children.items():
            if child.process.poll() is not None:
                child.close()
                self._children[index] = Child()
            elif child.loaded:
                child.ask("ncnn", "freeing the models", "clear")
                child.loaded.clear()

    def trim(self, spare_first: bool = False) -> None:
        """Give back what this process and its children have freed. Taking it again is slow."""
        give_back_memory()
        for child in list(self._children.values())[spare_first:]:
            child.ask("ncnn", "freeing memory", "trim")

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """On all cores, but in order, so that no sum depends on their number."""
        room = _memory_bytes() // _MEMORY_SHARE // (_FORMS * self._model_bytes + _CHILD_BYTES)
        count = max(min(usable_cores(), room), 1)
        idle: LifoQueue[int] = LifoQueue()
        for index in reversed(range(count)):
            idle.put(index)

        def run(item: T) -> R:
            self._here.index = idle.get()
            try:
                return work(item)
            finally:
                idle.put(self._here.index)

        ahead: deque[Future[R]] = deque()
        try:
            for item in items:
                ahead.append(self._threads.submit(run, item))
                if len(ahead) > count + 1:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        except Exception:
            wait([future for future in ahead if not future.cancel()])
            raise

    def missing_types(self, types: Iterable[str]) -> list[str]:
        """Those of the layer types that this ncnn does not have."""
        reply = self.child.ask("ncnn", "starting", "missing_types", types=sorted(set(types)))
        return list(reply.fields["types"])

    def load_ncnn(self, param: Path, title: str, *, exact: bool = False) -> Net:
        """With ncnn's default options, or if `exact`, with plain float32 arithmetic."""
        weights = param.with_suffix(".bin")
        self._model_bytes = max(self._model_bytes, weights.stat().st_size)
        fields = {"param": str(param), "bin": str(weights), "exact": exact}
        return Net(self, next(self._keys), title, fields)

    def load_onnx(self, path: Path, title: str) -> Session:
        return Session(self, next(self._keys), title, {"path": str(path)})

    def unload(self, model: _Model) -> None:
        for child in self._children.values():
            if model.key in child.loaded:
                child.ask("ncnn", f"freeing {model.title}", "unload", key=model.key)
                child.loaded.remove(model.key)

    def time(
        self, nets: Sequence[Net], feed: Feed, outputs: Sequence[str], rounds: int
    ) -> list[float]:
        """Each net's median seconds per run on one thread."""
        for net in nets:
            net.load()
        fields = {"keys": [net.key for net in nets], "inputs": list(feed), "outputs": outputs}
        reply = self.child.ask(
            "ncnn", "timing the models", "time_ncnn", list(feed.values()), rounds=rounds, **fields
        )
        return list(reply.fields["seconds"])


@dataclass(frozen=True)
class _Model:
    PROGRAM: ClassVar[str]
    LOAD: ClassVar[str]

    runtime: Runtime
    key: int
    title: str
    load_fields: Mapping[str, Any]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:  # After an error, the runtime ends anyway.
            self.unload()

    def load(self) -> None:
        child = self.runtime.child
        with child.lock:
            if self.key not in child.loaded:
                doing = f"loading {self.title}"
                child.ask(self.PROGRAM, doing, self.LOAD, key=self.key, **self.load_fields)
                child.loaded.add(self.key)

    def unload(self) -> None:
        self.runtime.unload(self)

    @contextmanager
    def _running(
        self, request: str, arrays: Sequence[Array], sample: str, **fields: Any
    ) -> Iterator[Sequence[Array]]:
        child, doing = self.runtime.child, f"running {self.title} on {sample}"
        with child.lock:
            self.load()
            yield child.ask(self.PROGRAM, doing, request, arrays, key=self.key, **fields).arrays


class Net(_Model):
    """An ncnn model. Arrays in and out have the batch as their first axis."""

    PROGRAM, LOAD = "ncnn", "load_ncnn"

    def run(self, feed: Feed, outputs: Sequence[str], sample: str) -> dict[str, Array]:
        """`outputs` must be in the order in which the graph computes them."""
        with self.lending(feed, outputs, sample) as blobs:
            return {blob: values.copy() for blob, values in blobs.items()}

    @contextmanager
    def lending(self, feed: Feed, outputs: Sequence[str], sample: str) -> Iterator[Feed]:
        """Like `run`, without the copies. The block must not use the runtime."""
        fields = {"inputs": list(feed), "outputs": outputs}
        with self._running("run_ncnn", list(feed.values()), sample, **fields) as arrays:
            yield dict(zip(outputs, arrays, strict=True))


class Session(_Model):
    """An ONNX model in ONNX Runtime."""

    PROGRAM, LOAD = "ONNX Runtime", "load_onnx"

    def run(self, arrays: Sequence[Array], sample: str) -> Sequence[Array]:
        with self._running("run_onnx", arrays, sample) as outputs:
            return [values.copy() for values in outputs]
