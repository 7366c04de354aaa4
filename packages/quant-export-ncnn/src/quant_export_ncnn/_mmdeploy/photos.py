"""Which photos a config's dataloader reads."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._data.files import find_files, read_list
from .._data.images import SUFFIXES
from .._errors import QuantizeError, one_line
from .._ncnn.graph import Array
from .._support.text import read_text
from .config import Config, datasets, kind_of


class Shot(NamedTuple):
    path: Path
    box: Array | None = None


def loader_photos(
    model: Config,
    loader: str,
    boxes: bool,
    warn: Callable[[str], None],
    reading: Callable[..., None] = lambda *_: None,
) -> list[Shot]:
    """The photos of a config's dataloader.

    With `boxes`, one for each annotated person. Paths start at the working directory.

    `reading` is shown each annotation file.
    """
    if not (parts := datasets(model.get(loader, "dataset"))):
        raise QuantizeError(f"{model.title} has no {loader} with a dataset. Give --image-dir.")
    listings: list[Path] = []
    try:
        shots = [x for part in parts for x in _chosen(part, _photos(part, boxes, warn, listings))]
    except (QuantizeError, OSError, ValueError, LookupError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise QuantizeError(
            f"Cannot list the photos of {loader} in {model.title}: {cause}. Run this where the "
            "config's data_root is, or give --image-dir."
        ) from error
    reading(*listings)
    if not shots:
        raise QuantizeError(f"The {loader} of {model.title} has no photos. Give --image-dir.")
    return shots


def _chosen(dataset: Mapping[str, Any], shots: list[Shot]) -> list[Shot]:
    indices = dataset.get("indices")
    if indices is None or isinstance(indices, int):
        return shots[:indices] if (indices or 0) >= 0 else shots[indices:]
    return [shots[index] for index in indices]


def _photos(
    dataset: Mapping[str, Any], boxes: bool, warn: Callable[[str], None], listings: list[Path]
) -> list[Shot]:
    """The file that lists them is added to `listings`."""
    root, prefix = Path(dataset.get("data_root") or ""), dataset.get("data_prefix") or {}
    listing = dataset.get("ann_file")
    if isinstance(prefix, Mapping) and "sub_data_root" in prefix:  # Pascal VOC's layout.
        prefix = Path(prefix["sub_data_root"], dataset.get("img_subdir", "JPEGImages"))
    elif isinstance(prefix, Mapping):
        prefix = prefix.get("img") or prefix.get("img_path") or ""
    if kind_of(dataset) == "ImageNet" and (split := dataset.get("split")):
        prefix, usual = prefix or split, Path("meta", f"{split}.txt")
        listing = listing or (usual if (root / usual).is_file() else None)
    folder = root / prefix
    if not listing or (root / listing).is_dir():
        if folder == Path():
            raise ValueError("it names no folder")
        suffix = dataset.get("img_suffix", "")
        return [Shot(x) for x in find_files(folder, warn) if x.name.endswith(suffix)]
    listings.append(listing := root / listing)
    if listing.suffix == ".json":
        return _annotated(json.loads(read_text(listing)), folder, boxes)
    # mmseg's and Pascal VOC's lists leave the suffix out.
    suffixes = [dataset["img_suffix"]] if "img_suffix" in dataset else sorted(SUFFIXES)
    return [Shot(path) for path in read_list(listing, folder, suffixes)]


def _annotated(annotations: Any, folder: Path, boxes: bool) -> list[Shot]:
    if "data_list" in annotations:  # mmengine's own format. The other is COCO's.
        return [Shot(folder / entry["img_path"]) for entry in annotations["data_list"]]
    images = {image["id"]: image for image in annotations["images"]}
    if not boxes:
        return [Shot(folder / image["file_name"]) for image in images.values()]
    shots = []
    for person in annotations["annotations"]:
        if person.get("iscrowd") or "bbox" not in person or not any(person.get("keypoints", ())):
            continue
        image, (left, top, width, height) = images[person["image_id"]], person["bbox"][:4]
        limits = np.array([image["width"], image["height"]] * 2) - 1
        box = np.clip([left, top, left + width, top + height], 0, limits)
        if (box[2:] > box[:2]).all():
            shots.append(Shot(folder / image["file_name"], box))
    return shots
