"""The package's errors, and the helpers that word them."""

import contextlib
import errno
import operator
import os
import signal
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


class QuantizeError(Exception):
    """The work cannot go on. The message names the cause and what to do about it."""


class SampleError(QuantizeError):
    """The model itself fails on a sample, so no other way to convert it would help."""


class QuantizeWarning(UserWarning):
    """The model is written, but something about it deserves a look."""


def describe_exit(code: int) -> str:
    """Say how a child process ended, to follow its name in a sentence."""
    if code >= 0:
        return f"exited with code {code}"
    if code == -9:
        return "was killed, most likely for lack of memory"
    return f"crashed ({signal.strsignal(-code)})"


def one_line(text: object, limit: int = 400) -> str:
    """Fit another program's complaint into one of our messages."""
    line = " ".join(str(text).split()).rstrip(".")
    return line if len(line) <= limit else line[:limit] + "..."


def listed(items: Sequence[str], separator: str = ", ", most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more


def as_path(option: str, given: str | os.PathLike[str]) -> Path:
    """An option's path. An empty one is refused, since it comes from an unset variable."""
    if not os.fspath(given).strip():
        raise QuantizeError(f"{option} is empty. Give a path; the working directory is '.'.")
    return Path(given)


def optional_path(option: str, given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else as_path(option, given)


def require_sizes(option: str, given: Any) -> list[int]:
    """One size or several, of any integer type, as a list."""
    try:
        sizes = list(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        sizes = []
    if min(sizes, default=0) < 1:
        raise QuantizeError(f"{option} needs whole numbers above 0; got {given!r}.")
    return sizes


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    """Explain what the operating system refuses, wherever in the block that happens."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise QuantizeError(
                f"Cannot write temporary files in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room for six times the model's size, or point TMPDIR at another disk."
            ) from error
        where = f"Cannot use {error.filename}" if error.filename else "A file operation failed"
        raise QuantizeError(f"{where}: {error.strerror or error}.") from error
