"""Ultralytics' datasets: a YAML file, or for a classifier a folder with train/ and val/."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .._errors import QuantizeError, one_line
from .._support.text import read_text
from .files import PhotoList, find_files

SUFFIXES = (".yaml", ".yml")
MOST_TO_CALIBRATE, MOST_TO_MEASURE = 256, 1000


@dataclass(frozen=True)
class YoloDataset:
    """The photos and class names that an Ultralytics dataset lists.

    Attributes:
        train: The photos to calibrate on; None if they were not asked for.
        val: Those to measure on.
        class_folders: For a classifier, the folder with the classes of those.
    """

    train: PhotoList | None
    val: PhotoList
    names: Sequence[str] = ()
    class_folders: Path | None = None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        fields = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = one_line(str(error).replace('in "<unicode string>", ', "in "), 250)
        raise QuantizeError(f"{path} is not valid YAML: {cause}. Correct it.") from None
    if not isinstance(fields, dict):
        raise QuantizeError(f"{path} has no keys such as `names:`. Give Ultralytics' file.")
    return fields


def class_names(given: Any, path: Path) -> list[str]:
    if isinstance(given, Mapping):
        by_index = {str(key): name for key, name in given.items()}
        if by_index.keys() == set(map(str, range(len(given)))):
            given = [by_index[str(index)] for index in range(len(given))]
    if not isinstance(given, list | tuple):
        raise QuantizeError(
            f"`names` in {path} must be a list, or numbered from 0 without a gap; got "
            f"{one_line(given, 80)}."
        )
    return [*map(str, given)]


def read_dataset(
    path: Path, with_train: bool, reading: Callable[..., None], warn: Callable[[str], None]
) -> YoloDataset:
    """Read a data.yaml. Its `download` script is never run."""
    if not path.is_file():
        raise QuantizeError(f"There is no dataset file {path}. Give the path of a .yaml file.")
    reading(path)
    fields = read_yaml(path)
    fields.setdefault("val", fields.get("validation"))

    def photos(split: str, most: int) -> PhotoList:
        given = fields.get(split)
        entries: list[Any] = given if isinstance(given, list) else [given]
        if not given or not all(isinstance(entry, str) for entry in entries):
            raise QuantizeError(f"{path} needs `{split}:` with a folder of photos or a list file.")
        places = [_locate(path, str(fields.get("path") or ""), entry, split) for entry in entries]
        reading(*places)
        files = [file for place in places for file in find_files(place, warn, arrays=False)]
        return _spread(f"{split} in {path}", files, most)

    names = class_names(fields["names"], path) if fields.get("names") else []
    train = photos("train", MOST_TO_CALIBRATE) if with_train else None
    return YoloDataset(train, photos("val", MOST_TO_MEASURE), names)


def read_class_dataset(folder: Path, warn: Callable[[str], None]) -> YoloDataset | None:
    splits = (folder / name for name in ("val", "validation", "valid", "test"))
    if (val := next(filter(Path.is_dir, splits), None)) is None or not (folder / "train").is_dir():
        return None
    train, measured = (
        _spread(str(place), find_files(place, warn, arrays=False), most)
        for place, most in ((folder / "train", MOST_TO_CALIBRATE), (val, MOST_TO_MEASURE))
    )
    return YoloDataset(train, measured, class_folders=val)


def label_file(photo: Path) -> Path:
    """A photo's label file: under `labels` for the last `images` of its path, or beside it."""
    before, found, after = str(photo.absolute()).rpartition(f"{os.sep}images{os.sep}")
    return (Path(before or os.sep, "labels", after) if found else photo).with_suffix(".txt")


def _locate(file: Path, root: str, entry: str, split: str) -> Path:
    """Ultralytics starts at a folder from its own settings, which is usually `datasets`."""
    root, entry = (text.replace("\\", "/") for text in (root, entry))
    homes = (file.parent, Path(), Path("datasets"), file.parent.parent, Path("..", "datasets"))
    roots = [home / Path(root).expanduser() for home in homes] if root else []
    # Roboflow writes ../train/images for a folder beside the file.
    tried = [x / end for x in (*roots, file.parent) for end in (entry, entry.removeprefix("../"))]
    if found := next(filter(os.path.exists, tried), None):
        return found
    raise QuantizeError(
        f"`{split}:` in {file} names {tried[0]}, which does not exist. Set `path:` to the "
        "dataset's folder; nothing is downloaded."
    )


def _spread(title: str, files: list[Path], most: int) -> PhotoList:
    if len(files) <= most:
        return PhotoList(title, files)
    chosen = [files[index * len(files) // most] for index in range(most)]
    return PhotoList(f"{title} ({most:,} of {len(files):,})", chosen)
