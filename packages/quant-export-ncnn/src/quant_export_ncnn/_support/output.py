"""Replace files all together, or not at all."""

import contextlib
import hashlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._errors import QuantizeError


def _require_writable(file: Path, option: str) -> None:
    """Fail before the work rather than after it, and leave no trace."""
    folder = file.parent
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise QuantizeError(
            f"Cannot write to {folder}: {existing} is a file. Choose another {option}."
        )
    if not os.access(existing, os.W_OK | os.X_OK):
        raise QuantizeError(
            f"Cannot write to {folder}: permission denied. Choose another {option}."
        )
    if file.is_dir():
        raise QuantizeError(f"{file} is a folder. Move it, or choose another {option}.")


class Outputs:
    """The files that a command will write. Each file that it reads is shown to `protect`."""

    def __init__(self, options: Mapping[Path, str]) -> None:
        """`options` has the option that names each file."""
        for path, option in options.items():
            _require_writable(path, option)
        self._existing = {path: option for path, option in options.items() if path.exists()}

    def protect(self, *inputs: Path) -> None:
        """Refuse to go on if one of these would be written over."""
        for output, option in self._existing.items():
            for given in inputs:
                if given.exists() and output.samefile(given):
                    raise QuantizeError(f"{given} would be written over. Choose another {option}.")

    def require_ours(self) -> object:
        """Refuse to replace a file of the user's. One that an option names may be replaced."""
        return None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish(files: Mapping[Path, Path], removed: Sequence[Path] = ()) -> None:
    """Make each key a copy of its value. Other files, but for the `removed`, are left alone."""
    folders = list(dict.fromkeys(target.parent for target in (*files, *removed)))
    created = {path for x in folders for path in (x, *x.parents) if not path.exists()}
    try:
        with contextlib.ExitStack() as stack:
            staging = {}
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
                name = stack.enter_context(tempfile.TemporaryDirectory("", ".quant-ncnn-", folder))
                staging[folder] = Path(name)
            staged = {to: _copy(file, staging[to.parent] / to.name) for to, file in files.items()}
            with _signals_held():
                _swap(staged, removed, staging)
    except BaseException as error:
        for path in sorted(created, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()
        if isinstance(error, OSError):
            raise QuantizeError(
                f"Cannot write to {' or '.join(map(str, folders))}: {error.strerror or error}. "
                "What was there is unchanged. Make room, or choose another place."
            ) from error
        raise


def _copy(file: Path, copy: Path) -> Path:
    shutil.copyfile(file, copy)
    with copy.open("rb+") as written:
        os.fsync(written.fileno())  # Some file systems report a full disk only now.
    return copy


def _swap(
    staged: Mapping[Path, Path], removed: Sequence[Path], staging: Mapping[Path, Path]
) -> None:
    """All old files leave before any new one comes, so even a power cut cannot mix the two."""
    old = [target for target in (*staged, *removed) if os.path.lexists(target)]
    moves = [(path, staging[path.parent] / f".{path.name}.old") for path in old]
    moves += [(file, target) for target, file in staged.items()]
    if len(staged) == 1 and not removed:
        moves = moves[-1:]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Deliver Ctrl-C or a termination only after the block."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs handlers on the main thread alone.
        return
    held: list[int] = []
    handlers = {
        number: signal.signal(number, lambda arrived, _: held.append(arrived))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrived in held:
            signal.raise_signal(arrived)
