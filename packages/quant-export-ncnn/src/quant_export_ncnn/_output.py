"""Replace the files of a folder all together, or not at all."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ._errors import QuantizeError


def require_writable(folder: Path, names: Sequence[str], option: str) -> None:
    """Fail before the work rather than after it, and leave no trace."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise QuantizeError(
            f"Cannot write to {folder}: {existing} is a file. Choose another {option}."
        )
    if not os.access(existing, os.W_OK | os.X_OK):
        raise QuantizeError(
            f"Cannot write to {folder}: permission denied. Choose another {option}."
        )
    for name in names:
        if (folder / name).is_dir():
            raise QuantizeError(
                f"{folder / name} is a folder. Move it, or choose another {option}."
            )


def publish(files: Sequence[Path], folder: Path) -> None:
    """Copy `files` into `folder`. Its other files are left alone."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".quant-ncnn-", dir=folder) as name:
            staged = [_copy(file, Path(name)) for file in files]
            with _signals_held():
                _swap(staged, folder)
    except BaseException as error:
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()
        if isinstance(error, OSError):
            raise QuantizeError(
                f"Cannot write to {folder}: {error.strerror or error}. What was there is "
                "unchanged. Make room, or choose another place."
            ) from error
        raise


def _copy(file: Path, folder: Path) -> Path:
    with file.open("rb") as source, (folder / file.name).open("wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())  # Some file systems report a full disk only now.
    return folder / file.name


def _swap(staged: Sequence[Path], folder: Path) -> None:
    """All old files leave before any new one comes, so even a power cut cannot mix the two."""
    old = [folder / file.name for file in staged if os.path.lexists(folder / file.name)]
    moves = [(path, staged[0].with_name(f"{path.name}.old")) for path in old]
    moves += [(file, folder / file.name) for file in staged]
    if len(staged) == 1:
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
