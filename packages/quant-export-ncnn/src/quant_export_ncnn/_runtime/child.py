"""The parent's end of one child process: requests, and its crashes as errors."""

import contextlib
import io
import json
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import Any, cast

from .._errors import QuantizeError, describe_exit, one_line
from .._ncnn.graph import Array
from .programs import child_environment, python_module
from .wire import Message, Wire, new_shared_memory

# ONNX Runtime's status codes, and the places in its own source that it cites.
_BOILERPLATE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:h|cc):\d+ [^(]*\([^)]*\)")
# Or glibc gives each freed blob back to the kernel, and the next one faults page by page.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**27)}
# glibc hands out small blocks from this cache as they are, even when told to dirty memory.
_NO_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


class RefusedError(QuantizeError):
    """The runtime answered a request with an error, and is still alive."""


class Child:
    """A worker process, which runs ncnn and ONNX Runtime.

    Attributes:
        loaded: The keys of the models that it holds.
        lock: Held for each request.
    """

    def __init__(self) -> None:
        self.loaded: set[int] = set()
        self.lock = threading.RLock()
        self._has_greeted = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        shared = new_shared_memory(), new_shared_memory()
        self.process = subprocess.Popen(
            [*python_module(f"{__package__}.worker"), json.dumps(shared)],
            pass_fds=[number for number in shared if number is not None],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # numpy's BLAS threads would spin as it loads, and are never used there.
            env=_KEEP_FREED_MEMORY
            | _NO_CACHE
            | child_environment()
            | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the child.
        )
        self._requests = Wire(cast(io.BufferedIOBase, self.process.stdin), shared[0])
        self._replies = Wire(cast(io.BufferedIOBase, self.process.stdout), shared[1])

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):  # A request may be stuck in the buffer.
            self._requests.close()
        self._replies.close()
        self._log.close()

    def ask(
        self, program: str, doing: str, request: str, arrays: Sequence[Array] = (), **fields: Any
    ) -> Message:
        """The reply's arrays last only until the next request: hold `lock` to use them."""
        with self.lock:
            log_start = os.fstat(self._log.fileno()).st_size
            try:
                if not self._has_greeted:
                    self._replies.await_greeting()
                    self._has_greeted = True
                with contextlib.suppress(BrokenPipeError):  # The reply says why it is gone.
                    self._requests.send(Message({"request": request, **fields}, arrays))
                reply = self._replies.receive()
            except EOFError:
                ending, said = describe_exit(self.process.wait()), self._last_words(log_start)
                raise QuantizeError(f"{program} {ending} while {doing}{said}.") from None
            except BaseException:  # Half a message would garble the next, or block it for good.
                self.process.kill()
                raise
            if error := reply.fields.get("error"):
                details = f"{one_line(_BOILERPLATE.sub('', error))}{self._last_words(log_start)}"
                raise RefusedError(f"{program} failed while {doing}: {details}.")
            return reply

    def _last_words(self, start: int) -> str:
        self._log.seek(start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f" (it said: {one_line(lines[-1])})" if lines else ""
