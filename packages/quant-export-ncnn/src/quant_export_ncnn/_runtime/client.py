"""The parent's side: models that live in the child process, and its crashes as errors."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from .._errors import QuantizeError, describe_exit, one_line
from .._ncnn.graph import Array
from .environment import child_environment
from .wire import Message, receive, send

T = TypeVar("T")
Feed = Mapping[str, Array]
# ONNX Runtime's status codes, and the places in its own source that it cites.
_BOILERPLATE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:h|cc):\d+ [^(]*\([^)]*\)")


class RefusedError(QuantizeError):
    """The runtime answered a request with an error, and is still alive."""


class Runtime:
    """A child process. Leaving the `with` block ends it, and frees all its models."""

    def __init__(self) -> None:
        self._keys = itertools.count()

    def __enter__(self) -> Self:
        self._loaded: set[int] = set()
        self._log = tempfile.TemporaryFile()
        self._log_start = 0
        self._pending = False
        self._task = ("ncnn", "starting")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=child_environment() | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the child.
        )
        self._requests = cast(io.BufferedIOBase, self._process.stdin)
        self._replies = cast(io.BufferedIOBase, self._process.stdout)
        if sys.platform == "linux":  # Activations cross in a sixteenth as many turns.
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, 2**20)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):  # A request may be stuck in the buffer.
            self._requests.close()
        self._replies.close()
        self._log.close()

    def restart(self) -> None:
        """Recover from a crash, or give all memory back. Models load again when next used."""
        self.__exit__()
        self.__enter__()

    def missing_types(self, types: Iterable[str]) -> list[str]:
        """Those of the layer types that this ncnn does not have."""
        self.start("ncnn", "starting", "missing_types", types=sorted(set(types)))
        return list(self.finish().fields["types"])

    def load_ncnn(self, param: Path, title: str, *, exact: bool = False) -> Net:
        """Load with ncnn's default options, or if `exact`, with plain float32 arithmetic."""
        files = {"param": str(param), "bin": str(param.with_suffix(".bin"))}
        net = Net(self, next(self._keys), title, {**files, "exact": exact})
        self.ensure_loaded(net)
        return net

    def load_onnx(self, path: Path, title: str) -> Session:
        session = Session(self, next(self._keys), title, {"path": str(path)})
        self.ensure_loaded(session)
        return session

    def ensure_loaded(self, model: Net | Session) -> None:
        if model.key not in self._loaded:
            doing = f"loading {model.title}"
            self.start(model.PROGRAM, doing, model.LOAD, key=model.key, **model.load_fields)
            self.finish()
            self._loaded.add(model.key)

    def unload(self, model: _Model) -> None:
        if model.key in self._loaded:
            self.start("ncnn", f"freeing {model.title}", "unload", key=model.key)
            self.finish()
            self._loaded.remove(model.key)

    def time(
        self, nets: Sequence[Net], feed: Feed, outputs: Sequence[str], rounds: int = 20
    ) -> list[float]:
        """Each net's median seconds per run on one thread."""
        for net in nets:
            self.ensure_loaded(net)
        fields = {"keys": [net.key for net in nets], "inputs": list(feed), "outputs": outputs}
        self.start(
            "ncnn", "timing the models", "time_ncnn", list(feed.values()), rounds=rounds, **fields
        )
        return list(self.finish().fields["seconds"])

    def start(
        self, program: str, doing: str, request: str, arrays: Sequence[Array] = (), **fields: Any
    ) -> None:
        """Send a request. The reply to the last one is dropped if `finish` did not collect it."""
        if self._pending:
            with contextlib.suppress(RefusedError):
                self.finish()
        self._pending = True
        self._task = program, doing
        self._log_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(BrokenPipeError):  # `finish` says why the child is gone.
            send(self._requests, Message({"request": request, **fields}, arrays))

    def finish(self) -> Message:
        program, doing = self._task
        self._pending = False
        try:
            reply = receive(self._replies)
        except EOFError:
            ending = describe_exit(self._process.wait())
            raise QuantizeError(f"{program} {ending} while {doing}{self._last_words()}.") from None
        if error := reply.fields.get("error"):
            details = f"{one_line(_BOILERPLATE.sub('', error))}{self._last_words()}"
            raise RefusedError(f"{program} failed while {doing}: {details}.")
        return reply

    def _last_words(self) -> str:
        self._log.seek(self._log_start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f" (it said: {one_line(lines[-1])})" if lines else ""


@dataclass(frozen=True)
class _Model:
    runtime: Runtime
    key: int
    title: str
    load_fields: Mapping[str, Any]

    def unload(self) -> None:
        self.runtime.unload(self)


class Net(_Model):
    """An ncnn model. Arrays in and out have the batch as their first axis."""

    PROGRAM, LOAD = "ncnn", "load_ncnn"

    def run(self, feed: Feed, outputs: Sequence[str], sample: str) -> dict[str, Array]:
        """`outputs` must be in the order in which the graph computes them."""
        self._start(feed, outputs, sample)
        return self._finish(outputs)

    def stream(
        self, jobs: Iterable[tuple[T, Feed, str]], outputs: Sequence[str]
    ) -> Iterator[tuple[T, dict[str, Array]]]:
        """Like `run` for each (tag, feed, sample), computing the next while the caller works.

        `jobs` may use the runtime. If the caller does, it must give up this iterator.
        """
        jobs = iter(jobs)
        job = next(jobs, None)
        if job:
            self._start(job[1], outputs, job[2])
        while job:
            tag, blobs = job[0], self._finish(outputs)
            job = next(jobs, None)
            if job:
                self._start(job[1], outputs, job[2])
            yield tag, blobs

    def _start(self, feed: Feed, outputs: Sequence[str], sample: str) -> None:
        fields = {"key": self.key, "inputs": list(feed), "outputs": outputs}
        doing = f"running {self.title} on {sample}"
        self.runtime.ensure_loaded(self)
        self.runtime.start(self.PROGRAM, doing, "run_ncnn", list(feed.values()), **fields)

    def _finish(self, outputs: Sequence[str]) -> dict[str, Array]:
        return dict(zip(outputs, self.runtime.finish().arrays, strict=True))


class Session(_Model):
    """An ONNX model in ONNX Runtime."""

    PROGRAM, LOAD = "ONNX Runtime", "load_onnx"

    def run(self, arrays: Sequence[Array], sample: str) -> Sequence[Array]:
        doing = f"running {self.title} on {sample}"
        self.runtime.ensure_loaded(self)
        self.runtime.start(self.PROGRAM, doing, "run_onnx", arrays, key=self.key)
        return self.runtime.finish().arrays
