"""Where ncnn runs: in child processes, as many as the cores and the memory allow."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from .._ncnn.caches import plain_param
from .._ncnn.graph import Array
from .allowance import MemoryAllowance
from .child import Child
from .memory import give_back_memory

T = TypeVar("T")
R = TypeVar("R")
Feed = Mapping[str, Array]
_WARM_CHILDREN = 2


class WorkerPool:
    """A model loads in each child when first used there, so its files must stay until `unload`.

    Within `map`, each thread has a child of its own. Any other thread uses the first.
    """

    def __init__(self, jobs: int | None = None) -> None:
        self.allowance = MemoryAllowance(jobs)

    def __enter__(self) -> Self:
        self.keys = itertools.count()
        self._children = {0: Child()}
        self._here = threading.local()
        self._threads = ThreadPoolExecutor(self.allowance.most_jobs)
        return self

    def __exit__(self, *_: object) -> None:
        for child in list(self._children.values()):
            child.process.kill()  # So that no thread has to be waited for.
        self._threads.shutdown()  # Nothing is cancelled, since a later sample may wait for it.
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
        for index in range(1, min(self.allowance.most_jobs, _WARM_CHILDREN)):
            self._children[index] = self._children.get(index) or Child()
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

    def trim(self) -> None:
        """Give back what this process and its children have freed. Taking it again is slow."""
        give_back_memory()
        for child in self._children.values():
            child.ask("ncnn", "freeing memory", "trim")

    def map(self, work: Callable[[T], R], items: Iterable[T], extra_bytes: int = 0) -> Iterator[R]:
        """Work in parallel, but start and return in order, so that no sum depends on the jobs.

        `extra_bytes` is what `work` needs beside a run of the model.
        """
        ahead: deque[Future[R]] = deque()
        busy: dict[Future[R], int] = {}

        def run(index: int, item: T) -> R:
            self._here.index = index
            return work(item)

        try:
            for item in items:
                jobs = self.allowance.jobs(extra_bytes)  # A larger sample may have lowered it.
                while len(busy := {x: i for x, i in busy.items() if not x.done()}) >= jobs:
                    wait(busy, return_when="FIRST_COMPLETED")
                index = min(set(range(jobs)).difference(busy.values()))
                self._dismiss(max([self.allowance.jobs() - 1, *busy.values()]))
                ahead.append(self._threads.submit(run, index, item))
                busy[ahead[-1]] = index
                while ahead and (ahead[0].done() or len(ahead) > jobs):
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        except Exception:
            wait(ahead)
            raise

    def _dismiss(self, last: int) -> None:
        for index in [index for index in list(self._children) if index > last]:
            self._children.pop(index).close()

    def missing_types(self, types: Iterable[str]) -> list[str]:
        """The layer types among these that this ncnn does not have."""
        reply = self.child.ask("ncnn", "starting", "missing_types", types=sorted(set(types)))
        return list(reply.fields["types"])

    def load_ncnn(
        self,
        param: Path,
        title: str,
        *,
        weights: Path | None = None,
        exact: bool = False,
        light: bool = True,
        dirty: bool = True,
        boxes: Sequence[str] = (),
        own_caches: bool = False,
    ) -> Net:
        """Load a model with ncnn's default options, or if `exact`, with plain float32.

        Args:
            weights: By default, the .bin beside `param`.
            light: Whether ncnn frees each blob once it has been read.
            dirty: Whether what ncnn leaves uninitialised in the weights holds huge values.
            boxes: The blobs that list boxes, and so may be empty.
            own_caches: Whether a decoder keeps ncnn's own caches, so that only `step` can run it.
        """
        weights = weights or param.with_suffix(".bin")
        self.allowance.count_weights(weights.stat().st_size)
        fields = {"param": str(param), "bin": str(weights), "exact": exact, "boxes": boxes}
        fields |= {
            "light": light,
            "dirty": dirty,
            "text": None if own_caches else plain_param(param),
        }
        return Net(self, next(self.keys), title, fields)

    def load_onnx(self, path: Path, title: str) -> Session:
        return Session(self, next(self.keys), title, {"path": str(path)})

    def unload(self, model: _Model) -> None:
        for child in list(self._children.values()):
            with child.lock:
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

    engine: WorkerPool
    key: int
    title: str
    load_fields: Mapping[str, Any]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:  # After an error, the engine ends anyway.
            self.unload()

    def load(self) -> None:
        child = self.engine.child
        with child.lock:
            if self.key not in child.loaded:
                doing = f"loading {self.title}"
                child.ask(self.PROGRAM, doing, self.LOAD, key=self.key, **self.load_fields)
                child.loaded.add(self.key)

    def unload(self) -> None:
        self.engine.unload(self)

    @contextmanager
    def _asking(
        self, request: str, arrays: Sequence[Array], sample: str, **fields: Any
    ) -> Iterator[Sequence[Array]]:
        child, doing = self.engine.child, f"running {self.title} on {sample}"
        with child.lock:
            self.load()
            yield child.ask(self.PROGRAM, doing, request, arrays, **fields).arrays


class Net(_Model):
    """An ncnn model. Arrays in and out have the batch as their first axis.

    Blobs must be asked for in the order in which the graph computes them.
    """

    PROGRAM, LOAD = "ncnn", "load_ncnn"

    def run(
        self, feed: Feed, outputs: Sequence[str], sample: str, dirty: bool = False
    ) -> dict[str, Array]:
        """Run the model.

        With `dirty` memory, which is slower, a read of uninitialised values shows.
        """
        fields = {"key": self.key, "inputs": list(feed), "outputs": outputs, "dirty": dirty}
        with self._asking("run_ncnn", list(feed.values()), sample, **fields) as arrays:
            return {blob: x.copy() for blob, x in zip(outputs, arrays, strict=True)}

    def step(
        self,
        feed: Feed,
        output: str,
        sample: str,
        growing: Mapping[str, str],
        fixed: Mapping[str, str],
        goes_on: bool,
    ) -> tuple[Array, float]:
        """One step of a decoder, and its seconds. If it `goes_on`, it has the last one's caches.

        `growing` and `fixed` are the caches to keep: for each input, the blob that it will take.
        """
        fields = {"key": self.key, "inputs": list(feed), "output": output, "goes_on": goes_on}
        fields |= {"growing": growing, "fixed": fixed}
        with self._asking("step_ncnn", list(feed.values()), sample, **fields) as (found, seconds):
            return found.copy(), float(seconds)

    def walk(
        self, feed: Feed, outputs: Sequence[str], sample: str, lend: bool = False
    ) -> Generator[tuple[str, Array], None, None]:
        """The blobs a few at a time, so that neither process holds them all.

        With `lend` they are not copied: each lasts until the next, and the caller must not use the
        engine in between.
        """
        left, walk = deque(outputs), next(self.engine.keys)
        request, arrays = "start_walk", list(feed.values())
        fields: dict[str, Any] = {"key": self.key, "inputs": list(feed), "outputs": outputs}
        while left:
            with self._asking(request, arrays, sample, walk=walk, **fields) as lent:
                copies = deque(() if lend else (x.copy() for x in lent))
                yield from ((left.popleft(), x) for x in lent if lend)
            while copies:
                yield left.popleft(), copies.popleft()
            request, arrays, fields = "resume_walk", [], {"left": len(left)}


class Session(_Model):
    """An ONNX model in ONNX Runtime."""

    PROGRAM, LOAD = "ONNX Runtime", "load_onnx"

    def run(self, arrays: Sequence[Array], sample: str) -> Sequence[Array]:
        with self._asking("run_onnx", arrays, sample, key=self.key) as outputs:
            return [values.copy() for values in outputs]
