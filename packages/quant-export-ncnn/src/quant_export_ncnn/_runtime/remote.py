"""ncnn wherever a command starts a Python or a bundle's `check`: by ssh, by adb, or emulated."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import shlex
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import IO, Self, TypeVar, cast

import numpy as np
import psutil

from .._errors import QuantizeError, one_line
from .._ncnn.caches import plain_param
from .._ncnn.graph import Array
from .._options import NCNN_RELEASES, Options, parse_release
from .guest import GREETING
from .markers import release_by_markers
from .programs import last_words

T = TypeVar("T")
_CHUNK_BYTES = 2**22  # The timeout is for each, so that a slow link is not taken for a dead one.
_LEAST_ROUNDS, _TIMING_SECONDS = 2, 4.0
_REPLY = re.compile(rb"(ok|error)((?: \d{1,10})*)\n")
_ALL_BYTES = bytes(range(256)) + b"\r\n\n~.\n"
_MOST_HEADER_BYTES = 2**20
_EXAMPLE = "as in --on 'ssh pi@board python3' or 'adb shell /data/local/tmp/check'"
_CHANGES_BYTES = "It must carry bytes both ways as they are, so it may not open a terminal."


def _words(command: str) -> list[str]:
    """No shell runs it, so nothing in it is expanded here."""
    try:
        words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise QuantizeError(f"Cannot read --on {command!r}: {error}.") from None
    if not words:
        raise QuantizeError(f"--on is empty. Give a command, {_EXAMPLE}.")
    return words


class Remote:
    """A connection to ncnn on another machine.

    Attributes:
        ncnn: The release that is installed there, such as 20240410.
        machine: Its architecture, as `uname -m` gives it.
        gpu: The name of its Vulkan device, if that was asked for.
    """

    def __init__(
        self, command: str, timeout: float, vulkan: bool = False, fp16: bool = True
    ) -> None:
        self.command, self._timeout, self._vulkan = command, timeout, vulkan
        self.fp16, self._keys = fp16, itertools.count()

    def __enter__(self) -> Self:
        # With -i, Python runs a line as it comes, and no code needs quoting for a remote shell.
        words = [*_words(self.command), "-i"]
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            try:
                self._process = subprocess.Popen(
                    words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
                )
            except OSError as error:
                raise QuantizeError(
                    f"Cannot start {words[0]!r}: {error.strerror}. --on needs a command that "
                    f"starts Python or `check`, {_EXAMPLE}."
                ) from None
            self._input = cast(IO[bytes], self._process.stdin)
            self._output = cast(IO[bytes], self._process.stdout)
            self._busy: threading.Thread | None = None
            stack.callback(self._end)
            self._start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        source = resources.files(__package__).joinpath("guest.py").read_text(encoding="utf-8")

        def greet() -> None:
            self._input.write(f"exec({source!a})\n".encode())
            self._input.flush()
            while not (line := self._output.readline()).endswith(GREETING):  # A banner may lead.
                if not line:
                    raise EOFError
                if line.endswith(GREETING.replace(b"\n", b"\r\n")):
                    raise QuantizeError(f"{self.command!r} changes line ends. {_CHANGES_BYTES}")

        advice = f"It must start a Python or `check` that reads its standard input, {_EXAMPLE}."
        self._in_time(greet, "starting", advice)
        if self.ask("trying the connection", "echo", _ALL_BYTES) != [_ALL_BYTES]:
            raise QuantizeError(f"{self.command!r} changes what it carries. {_CHANGES_BYTES}")
        found = [*self.ask("starting ncnn", "start", int(self._vulkan)), b"", b"", b""]
        version, self.machine, gpu = (x.decode(errors="replace") for x in found[:3])
        self.ncnn, self.gpu = parse_release(version) or 0, gpu or None
        if self._vulkan and not self.gpu:
            raise QuantizeError(
                f"The ncnn of {self.command!r} finds no Vulkan device. Install its driver there, "
                "or run on the CPU."
            )
        if self.ncnn not in NCNN_RELEASES:
            self.ncnn = release_by_markers(self._knows, self.load_ncnn, self.ncnn)
            self._log.truncate(self._log.seek(0))  # What it said of those explains no later fault.

    def _knows(self, kind: str) -> bool:
        return self.ask("starting ncnn", "knows", kind) == [b"1"]

    def _end(self) -> None:
        with contextlib.suppress(psutil.Error):  # A wrapper script has Python as its child.
            for process in psutil.Process(self._process.pid).children(recursive=True):
                process.kill()
        self._process.kill()
        self._process.wait()
        if self._busy:
            self._busy.join(1)
        if not (self._busy and self._busy.is_alive()):  # It would hold the lock of a pipe.
            self._output.close()
            with contextlib.suppress(OSError):
                self._input.close()

    def _in_time(self, exchange: Callable[[], T], doing: str, advice: str = "") -> T:
        result: Future[T] = Future()

        def work() -> None:
            try:
                result.set_result(exchange())
            except Exception as error:
                result.set_exception(error)

        self._busy = threading.Thread(target=work, daemon=True)
        self._busy.start()
        try:
            return result.result(self._timeout)
        except TimeoutError:
            raise QuantizeError(
                f"{self.command!r} gave no answer for {self._timeout:g} s while {doing}"
                f"{self._said()}. {advice or 'Check the machine.'} "
                "If it is only slow, raise --timeout."
            ) from None
        except (EOFError, OSError, ValueError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            code = self._process.returncode
            how = "sent something that is no reply" if code is None else f"ended with code {code}"
            advice = advice or "The connection dropped, or ncnn crashed there."
            raise QuantizeError(
                f"{self.command!r} {how} while {doing}{self._said()}. {advice}"
            ) from None

    def _said(self) -> str:
        self._log.seek(0)
        text = self._log.read().decode(errors="replace").rpartition(">>> ")[2]
        return f" (it said: {last_words(text)})" if text.strip() else ""

    def ask(self, doing: str, request: str, *given: bytes | str | int) -> list[bytes]:
        items = [x if isinstance(x, bytes) else str(x).encode() for x in given]

        def exchange() -> tuple[bytes, list[bytes]]:
            header = " ".join(map(str, [request, int(self._timeout), *map(len, items)]))
            self._input.writelines([header.encode(), b"\n", *items])
            self._input.flush()
            if not (reply := _REPLY.fullmatch(self._output.readline(_MOST_HEADER_BYTES))):
                raise ValueError
            sizes = [*map(int, reply[2].split())]
            if [*map(len, found := [self._output.read(size) for size in sizes])] != sizes:
                raise EOFError
            return reply[1], found

        status, found = self._in_time(exchange, doing, _CHANGES_BYTES if request == "echo" else "")
        if status == b"ok":
            return found
        error, kind = (one_line(x.decode(errors="replace")) for x in [*found, b"", b""][:2])
        if request == "start" and kind in ("ModuleNotFoundError", "ImportError"):
            raise QuantizeError(
                f"The Python of {self.command!r} cannot import ncnn: {error}. Install the wheel "
                "there, with `pip install --no-deps ncnn`."
            )
        raise QuantizeError(f"{self.command!r} failed while {doing}: {error}{self._said()}.")

    def load_ncnn(self, param: Path, title: str) -> RemoteNet:
        """Load a model there, on one thread and otherwise with ncnn's default options."""
        doing, plain, weights = f"receiving {title}", plain_param(param), param.with_suffix(".bin")
        self.ask(doing, "append", "param", plain or param.read_bytes())
        with weights.open("rb") as file:
            for _ in range(weights.stat().st_size // _CHUNK_BYTES + 1):
                self.ask(doing, "append", "bin", file.read(_CHUNK_BYTES))
        self.ask(f"loading {title}", "load", key := next(self._keys), int(self.fp16))
        return RemoteNet(self, key, title)

    def time(
        self,
        nets: Sequence[RemoteNet],
        feed: Mapping[str, Array],
        outputs: Sequence[str],
        rounds: int,
    ) -> list[float]:
        """Each net's median seconds. They take turns, and the first turn only warms them up."""
        deadline, taken = time.perf_counter() + _TIMING_SECONDS, list[list[float]]()
        while len(taken) < _LEAST_ROUNDS or (
            len(taken) <= rounds and time.perf_counter() < deadline
        ):
            taken.append([net.timed(feed, outputs, "a sample")[1] for net in nets])
        return [statistics.median(times) for times in zip(*taken[1:], strict=True)]


@dataclass(frozen=True)
class RemoteNet:
    """Arrays in and out have the batch as their first axis."""

    engine: Remote
    key: int
    title: str

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self.engine.ask(f"freeing {self.title}", "unload", self.key)

    def run(
        self, feed: Mapping[str, Array], outputs: Sequence[str], sample: str
    ) -> dict[str, Array]:
        return self.timed(feed, outputs, sample)[0]

    def timed(
        self, feed: Mapping[str, Array], outputs: Sequence[str], sample: str
    ) -> tuple[dict[str, Array], float]:
        """The outputs, and the seconds that ncnn took."""
        items: list[bytes | str] = []
        for blob, x in feed.items():
            values = x.astype(x.dtype.newbyteorder("<")).tobytes()
            items += [blob, " ".join(map(str, x.shape)), values]
        doing = f"running {self.title} on {sample}"
        found = self.engine.ask(doing, "run", self.key, " ".join(outputs), *items)
        try:
            seconds = int(found[0]) / 1e9
            arrays = {
                blob: _as_array(x, [*map(int, shape.split())])
                for blob, shape, x in zip(outputs, found[1::2], found[2::2], strict=True)
            }
        except (IndexError, ValueError):
            raise QuantizeError(
                f"{self.engine.command!r} sent something other than the outputs while {doing}."
            ) from None
        return arrays, seconds


def _as_array(values: bytes, shape: Sequence[int]) -> Array:
    # Old releases hand out int8 as it is.
    kind = "i1" if len(values) == math.prod(shape) else "<f4"
    return np.frombuffer(values, kind).reshape(shape).astype(np.float32)


def connect(options: Options) -> Remote:
    """A connection to enter. One is made for each use, since an idle one may drop."""
    assert options.on is not None
    return Remote(options.on, options.timeout, vulkan=options.target == "vulkan")
