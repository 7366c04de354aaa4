"""Which files a `--data` path stands for."""

import codecs
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import _limits
from .._errors import QuantizeError, one_line
from . import photos

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
_DATA_SUFFIXES = photos.SUFFIXES | ARRAY_SUFFIXES
_JUNK_FOLDERS = {"__MACOSX", "@eaDir"}  # Resource forks and thumbnails, named like the photos.


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def find_files(path: Path, warn: Callable[[str], None]) -> list[Path]:
    """All photos or all array files, and at least one."""
    if not path.exists():
        raise QuantizeError(
            f"The data {path} does not exist. Give a photo folder, a list file, an .npy or an .npz."
        )
    if path.is_dir():
        files = _read_folder(path, warn)
    elif path.suffix.lower() in _DATA_SUFFIXES | photos.UNREADABLE_SUFFIXES:
        files = [path]
    else:
        files = _read_list(path)
    kinds = {is_array_file(file): file for file in reversed(files)}
    if len(kinds) > 1:
        raise QuantizeError(
            f"{path} has both photos ({kinds[False]}) and arrays ({kinds[True]}). "
            "Give a folder or a list file with just the kind to use."
        )
    return files


def _read_folder(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    found = list(_walk(folder, set()))
    files = [file for file in found if file.suffix.lower() in _DATA_SUFFIXES]
    if unreadable := [file for file in found if file.suffix.lower() in photos.UNREADABLE_SUFFIXES]:
        warn(
            f"Skipped {len(unreadable)} photos in formats that cannot be read, such as "
            f"{unreadable[0]}. Convert them to JPEG or PNG to use them."
        )
    if not files:
        others = f" among its {len(found)} files" if found else ""
        raise QuantizeError(
            f"The folder {folder} has no photos, .npy or .npz files{others}. "
            "Give a folder of samples like those that the model will see."
        )
    return files


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Sorted, without hidden files, and into each linked folder once."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    for path in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if not path.name.startswith(".") and path.name not in _JUNK_FOLDERS:
            yield from _walk(path, visited) if path.is_dir() else [path]


def _read_list(path: Path) -> list[Path]:
    files = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        line = line.replace("\ufeff", "").strip().rstrip("\x1a")
        # Unlike Path.is_file, this takes a line too long for a name as not found.
        if file := next(filter(os.path.isfile, _readings(line, path.parent)), None):
            files.append(file)
        elif line and not line.startswith("#"):
            raise QuantizeError(
                f"{path}, line {number}: there is no file {one_line(line, 200)!r}. "
                "List one file a line; a relative path starts at the list's folder."
            )
    if not files:
        raise QuantizeError(f"The list {path} names no files. List one photo or array a line.")
    return files


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if (b"\0" in start and not wide) or path.stat().st_size > _limits.UNSTREAMED_BYTES:
            raise QuantizeError(
                f"The data {path} is not a photo, an .npy, an .npz or a text file that lists "
                "them. Unpack an archive first, and save tensors with numpy.save."
            )
        data = start + file.read()
    if wide:
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        # A wrong guess is harmless: the files are not found, and the error shows the name.
        return data.decode("cp1252", errors="replace")


def _readings(line: str, folder: Path) -> Iterator[Path]:
    """What a line could mean, the most literal first."""
    unlabelled = re.sub(r"[\s,]+\d+$", "", line)  # "cat.jpg 281", as in ImageNet's lists.
    for text in dict.fromkeys([line, line.strip("\"'"), unlabelled, unlabelled.strip("\"'")]):
        slashed = text.replace("\\", "/")
        # Names on disk are UTF-8 even where the locale says otherwise.
        accents = (
            os.fsdecode(unicodedata.normalize(form, slashed).encode()) for form in ("NFC", "NFD")
        )
        for spelling in dict.fromkeys([text, *accents]):
            # ncnn2table's lists are relative to the working directory.
            yield from (folder / spelling, Path(spelling))
