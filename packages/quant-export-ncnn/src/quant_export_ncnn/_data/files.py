"""Which files a `--data` path stands for."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import QuantizeError, one_line
from .._support.text import NotTextError, read_text
from . import images

ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
_DATA_SUFFIXES = images.SUFFIXES | ARRAY_SUFFIXES
_JUNK_FOLDERS = {"__MACOSX", "@eaDir"}  # Resource forks and thumbnails, named like the photos.


@dataclass(frozen=True)
class PhotoList:
    title: str
    files: list[Path]


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def find_files(path: Path, warn: Callable[[str], None], arrays: bool = True) -> list[Path]:
    """All photos or all array files, and at least one. Without `arrays`, those are skipped."""
    if not path.exists():
        raise QuantizeError(
            f"The data {path} does not exist. Give a photo folder, a list file, an .npy or an .npz."
        )
    if path.is_dir():
        files = _read_folder(path, warn)
    elif path.suffix.lower() in _DATA_SUFFIXES | images.UNREADABLE_SUFFIXES:
        files = [path]
    else:
        files = read_list(path, path.parent)
    if not arrays and not (files := [file for file in files if not is_array_file(file)]):
        raise QuantizeError(f"{path} holds arrays, and labels need photos. Give those.")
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
    if unreadable := [file for file in found if file.suffix.lower() in images.UNREADABLE_SUFFIXES]:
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


def read_list(path: Path, folder: Path, suffixes: Sequence[str] = ()) -> list[Path]:
    """A line may lack one of the `suffixes`."""
    try:
        text = read_text(path)
    except NotTextError:
        raise QuantizeError(
            f"The data {path} is not a photo, an .npy, an .npz or a text file in UTF-8 that lists "
            "them. Unpack an archive first, and save tensors with numpy.save."
        ) from None
    except ValueError as error:
        raise QuantizeError(
            f"Cannot read the list {path}: {error}. If it is an archive, unpack it first."
        ) from None
    files = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        readings = (x for end in ("", *suffixes) for x in _readings(line + end, folder))
        # Unlike Path.is_file, this takes a line too long for a name as not found.
        if file := next(filter(os.path.isfile, readings), None):
            files.append(file)
        elif line and not line.startswith("#"):
            raise QuantizeError(
                f"{path}, line {number}: there is no file {one_line(line, 200)!r}. "
                f"List one file a line; a relative path starts at {folder}."
            )
    if not files:
        raise QuantizeError(f"The list {path} names no files. List one photo or array a line.")
    return files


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
