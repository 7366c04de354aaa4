"""What `--data`, `--eval-data` and `--labels` stand for, once dataset files are read."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._data import yolo
from .._data.dataset import Data
from .._data.files import PhotoList, find_files
from .._errors import QuantizeError, as_path, optional_path
from .._frontends.metadata import Metadata
from .._options import TaskOptions
from .._support.events import Events
from .._support.text import read_text
from .._tasks import coco
from .._tasks.label_files import Labels, read_labels, yolo_labels


@dataclass(frozen=True)
class Sources:
    """The samples and labels that the options stand for.

    Attributes:
        names: Of the model's classes, where anything tells them.
    """

    data: Data | None
    eval_data: Data | None
    labels: Labels | None
    names: Sequence[str]


def find_sources(
    data: Data | None,
    eval_data: Data | None,
    options: TaskOptions,
    metadata: Metadata | None,
    reading: Callable[..., None],
    events: Events,
) -> Sources:
    def dataset(given: Data | None, option: str) -> yolo.YoloDataset | None:
        if not isinstance(given, str | os.PathLike):
            return None
        path = as_path(option, given)
        if path.suffix.lower() in yolo.SUFFIXES:
            return yolo.read_dataset(path, option == "--data", reading, events.warn)
        is_theirs = metadata and metadata.ultralytics
        is_classifier = metadata and is_theirs and metadata.task == "classify" and path.is_dir()
        return yolo.read_class_dataset(path, events.warn) if is_classifier else None

    labels, file = (optional_path(f"--{x}", getattr(options, x)) for x in ("labels", "names"))
    whole, measured = dataset(data, "--data"), dataset(eval_data, "--eval-data")
    measured = measured or (whole if eval_data is None else None)
    data, eval_data = whole.train if whole else data, measured.val if measured else eval_data
    keypoints, found = metadata.kpt_shape if metadata else None, None
    if labels := labels or (measured.class_folders if measured else None):
        if eval_data is None:
            data = photos = _as_photos(data, "--data", reading, events)
        else:
            eval_data = photos = _as_photos(eval_data, "--eval-data", reading, events)
        found = read_labels(labels, photos.files, keypoints, reading, events.warn)
    elif measured:
        found = _dataset_labels(measured, keypoints, reading, events)
    either = measured or whole
    names = metadata.names if metadata and metadata.names else either.names if either else ()
    return Sources(data, eval_data, found, _read_names(file, reading) if file else names)


def _read_names(path: Path, reading: Callable[..., None]) -> list[str]:
    if not path.is_file():
        raise QuantizeError(f"There is no file {path}. Give --names one with a class on each line.")
    reading(path)
    if path.suffix.lower() in (*yolo.SUFFIXES, ".json"):
        fields = yolo.read_yaml(path)  # As Ultralytics or Hugging Face has them.
        return yolo.class_names(fields.get("names", fields.get("id2label", fields)), path)
    try:
        lines = read_text(path).strip("\n").split("\n")
    except ValueError as error:
        raise QuantizeError(f"Cannot read the names in {path}: {error}.") from None
    # One space may be a symbol of text.
    if names := [line.strip() or line for line in lines if line.strip() or line == " "]:
        return names
    raise QuantizeError(f"{path} is empty. Give --names a file with a class on each line.")


def _dataset_labels(
    dataset: yolo.YoloDataset,
    keypoints: tuple[int, int] | None,
    reading: Callable[..., None],
    events: Events,
) -> Labels | None:
    """The user did not ask for them by name, so the work goes on without."""
    files: dict[Path, Path | None] = {x: yolo.label_file(x) for x in dataset.val.files}
    if not any(file and file.is_file() for file in files.values()):
        events.warn(
            f"There are no labels for {dataset.val.title}, such as {next(iter(files.values()))}, "
            "so the model is only compared with float."
        )
        return None
    if not coco.is_installed():
        events.warn(
            "mAP by the dataset's labels needs the extra [coco], so the model is only compared "
            "with float. Install pycocotools."
        )
        return None
    return replace(
        yolo_labels(dataset.val.title, files, keypoints, reading, events.warn), names=dataset.names
    )


def _as_photos(
    data: Data | None, option: str, reading: Callable[..., None], events: Events
) -> PhotoList:
    if isinstance(data, PhotoList):
        return data
    if isinstance(data, str | os.PathLike):
        reading(path := as_path(option, data))
        return PhotoList(os.fspath(data), find_files(path, events.warn, arrays=False))
    if isinstance(data, Sequence) and data and all(isinstance(x, str | os.PathLike) for x in data):
        return PhotoList(option.removeprefix("--").replace("-", "_"), [*map(Path, data)])
    raise QuantizeError(
        f"--labels are paired with photos by file name, so {option} must be a folder, a list file "
        "or a list of paths."
    )
