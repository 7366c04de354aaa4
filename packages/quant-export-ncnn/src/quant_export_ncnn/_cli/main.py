"""The process around the commands: signals, warnings, and errors without a traceback."""

import contextlib
import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

from .._errors import QuantizeError, QuantizeWarning, one_line
from .._support.terminal import say, say_warning
from .commands import app


class _Stopped(BaseException):
    """A signal ended the run. typer would swallow a KeyboardInterrupt without a word."""


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if sys.platform != "win32" else [])]

    def stop(number: int, _: object) -> NoReturn:
        raise _Stopped(number)

    # A signal that is ignored stays so: nohup relies on that.
    handlers = {n: signal.signal(n, stop) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def script() -> None:
    """The entry point: `main`, tuned for a process that does nothing else."""
    gc.set_threshold(100_000)  # Imports make many objects and no garbage.
    sys.setswitchinterval(0.001)  # So that the thread that imports torch holds up no other.
    try:
        main()
    except SystemExit as ended:
        if ended.code not in (0, None):
            raise
    # All files are closed and all children have ended. Unloading torch would take 0.4 s more.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # As standard error does by itself.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _stopping_cleanly(), warnings.catch_warnings():
            # What libraries warn of or log means nothing to the user.
            logging.getLogger("onnx_ir").setLevel(logging.CRITICAL)
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", QuantizeWarning)
            warnings.showwarning = lambda message, *_: say_warning(str(message))
            words = sys.argv[1:] if arguments is None else list(arguments)
            app(words, prog_name="quant-ncnn", obj=["quant-ncnn", *words])
    except QuantizeError as error:
        say("Error", str(error))
        sys.exit(1)
    except _Stopped as stop:
        say("Interrupted", "no output is left half written.")
        sys.exit(128 + stop.args[0])
    except MemoryError:
        say("Error", "Out of memory. Use smaller samples, or a machine with more memory.")
        sys.exit(1)
    except Exception as error:
        say(
            "Error",
            f"quant-ncnn has a bug ({type(error).__name__}: {one_line(error)}). The same call from "
            "Python gives a traceback to report.",
        )
        sys.exit(1)
