"""Read labels: class folders, COCO's JSON, or YOLO's text files."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from glob import escape
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from .._data.files import find_files
from .._errors import QuantizeError, listed, one_line
from .._report.stored import validation_fault
from .._support.text import read_text
from .boxes import from_centres
from .labels import ClassLabels, Instance, ObjectLabels

Labels = ClassLabels | ObjectLabels
Keypoints = tuple[int, int] | None
_MOST_SHARE = 1.5  # A box may reach beyond its photo, but pixels are far more than this.


def read_labels(
    path: Path,
    photos: Sequence[Path],
    keypoints: Keypoints,
    reading: Callable[..., None],
    warn: Callable[[str], None],
) -> Labels:
    """Read the labels of these `photos`. `keypoints` is the shape of those in a YOLO file."""
    if not path.exists():
        raise QuantizeError(f"There are no labels {path}. Give a COCO .json file or a folder.")
    labels: Labels
    stems = {photo.stem for photo in photos}
    if path.is_file():
        reading(path)
        labels = _coco(path, photos)
    elif texts := [
        x for x in sorted(path.rglob("*.txt")) if x.stem in stems and not _is_caption(x)
    ]:
        by_stem, alone = _unique(texts, lambda x: x.stem), _unique(photos, lambda x: x.stem)
        folders = {photo.parent.name for photo in photos}
        files = {
            x: by_stem[x.stem]
            if x.stem in alone and x.stem in by_stem
            else _in_same_folder(x, texts, folders)
            for x in photos
        }
        return yolo_labels(str(path), files, keypoints, reading, warn)
    else:
        labels = _class_folders(path, photos)
    _require_some(labels.title, len(labels.by_photo), photos)
    if unlabelled := [x for x in photos if x not in labels.by_photo]:
        warn(
            f"{path} has no labels for {len(unlabelled)} of the {len(photos)} photos, such as "
            f"{unlabelled[0]}. They are only compared with float."
        )
    return labels


def _require_some(title: str, count: int, photos: Sequence[Path]) -> None:
    if not count:
        raise QuantizeError(
            f"The labels in {title} match none of the {len(photos)} photos to be measured, such as "
            f"{photos[0]}. They are paired by file name; give the labels of those photos."
        )


def _is_caption(text: Path) -> bool:
    """Whether it lies beside its photo and begins with a word, unlike a YOLO label."""
    with text.open("rb") as file:
        begins_with_word = file.read(64).lstrip(b"\xef\xbb\xbf\"' \r\n")[:1].isalpha()
    return begins_with_word and any(x != text for x in text.parent.glob(f"{escape(text.stem)}.*"))


def _unique(items: Sequence[Any], key: Callable[[Any], str]) -> dict[str, Any]:
    counts = Counter(map(key, items))
    return {key(item): item for item in items if counts[key(item)] == 1}


def _in_same_folder(photo: Path, texts: Sequence[Path], folders: set[str]) -> Path | None:
    """Among the label files of its name, as in train/ and val/. `folders` are the photos'."""
    rivals = [text for text in texts if text.stem == photo.stem]
    fitting = [text for text in rivals if text.parent.name == photo.parent.name]
    are_others = {x.parent.name for x in rivals} <= folders
    if len(fitting) > 1 or not (fitting or are_others):
        raise QuantizeError(
            f"{listed([*map(str, rivals)], ' and ')} may or may not label {photo}, since several "
            "files have that name. Give --labels and the photos one folder each."
        )
    return next(iter(fitting), None)


def _class_folders(root: Path, photos: Sequence[Path]) -> ClassLabels:
    try:
        files = [x for x in find_files(root, lambda _: None) if x.parent != root]
    except QuantizeError:
        files = []
    folders = sorted(x.name for x in root.iterdir() if x.is_dir() and x.name[0] not in "._@")
    classes = {_plain(x): x.relative_to(root).parts[0] for x in files}
    by_name = {name: classes[x] for name, x in _unique(list(classes), lambda x: x.name).items()}
    found = {x: classes.get(_plain(x)) or by_name.get(x.name) for x in photos}
    by_photo = {photo: folders.index(name) for photo, name in found.items() if name in folders}
    return ClassLabels(str(root), by_photo, folders)


def _plain(photo: Path) -> Path:
    """Without `..` or links, but for the file's own, which may lead out of its class."""
    return photo.parent.resolve() / photo.name


def yolo_labels(
    title: str,
    files: dict[Path, Path | None],
    keypoints: Keypoints,
    reading: Callable[..., None],
    warn: Callable[[str], None],
) -> ObjectLabels:
    """A photo without a file, in `files`, shows nothing."""
    present = {photo: file for photo, file in files.items() if file and file.is_file()}
    _require_some(title, len(present), list(files))
    if 2 * len(present) < len(files):
        warn(
            f"{title} has label files for only {len(present)} of the {len(files)} photos. The "
            "others count as showing nothing, so anything found in them lowers the score."
        )
    reading(*present.values())
    by_photo = {x: _yolo_file(present[x], keypoints) if x in present else [] for x in files}
    return ObjectLabels(title, by_photo, (), in_pixels=False)


def _yolo_file(file: Path, keypoints: Keypoints) -> list[Instance]:
    found, where = dict[tuple[float, ...], Instance](), str(file)
    try:
        for number, line in enumerate(read_text(file).split("\n"), 1):
            where = f"{file}, line {number},"
            if words := line.partition("#")[0].split():
                numbers = [*map(float, words)]  # A repeated line counts once.
                found.setdefault(tuple(numbers), _yolo_line(numbers, keypoints, where))
    except ValueError as error:
        raise QuantizeError(
            f"{where} is no YOLO label: {one_line(error)}. Write a class, and then a box or a "
            "polygon in shares of the photo's sides, with spaces between and decimal points."
        ) from None
    return list(found.values())


def _yolo_line(numbers: list[float], keypoints: Keypoints, where: str) -> Instance:
    index, values = numbers[0], np.array(numbers[1:])
    if not index.is_integer() or index < 0 or not np.isfinite(values).all():
        raise ValueError("its class is no whole number from 0, or a value is not finite")
    polygons, points = [], None
    if keypoints:
        if len(values) != 4 + keypoints[0] * keypoints[1]:
            raise ValueError(f"it has {len(values)} values, not a box and {keypoints[0]} keypoints")
        points = values[4:].reshape(keypoints)  # With two values, one below zero is not labelled.
        points = np.column_stack([points, (points >= 0).all(1)])[:, :3]
    if keypoints or len(values) == 4:
        box = from_centres(values[None, :4])[0]
    elif len(values) >= 6 and not len(values) % 2:
        polygons = [values.reshape(-1, 2)]
        box = np.concatenate([polygons[0].min(0), polygons[0].max(0)])
    else:
        raise ValueError(f"it has {len(values)} values after its class")
    if np.abs(box).max() > _MOST_SHARE or (box[2:] < box[:2]).any():
        raise ValueError("its values are not between 0 and 1")
    return Instance(where=where, index=int(index), box=box, polygons=polygons, keypoints=points)


class _Entry(BaseModel):
    model_config = ConfigDict(
        allow_inf_nan=False, coerce_numbers_to_str=True, str_strip_whitespace=True
    )


class _Image(_Entry):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(_Entry):
    id: int
    name: str
    supercategory: str | None = None


class _Annotation(_Entry):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False
    segmentation: list[list[float]] | dict[str, Any] | None = None
    keypoints: list[float] | None = None


class _Coco(_Entry):
    images: list[_Image]
    annotations: list[_Annotation | None]  # None for those of other photos.
    categories: list[_Category]


def _plain_id(given: object) -> str:
    return str(given).strip().removesuffix(".0")


def _parse_coco(text: str, image_ids: Collection[str]) -> _Coco:
    """Parse the file, and drop the annotations of other images at once: they may be millions."""

    def kept(entry: dict[str, Any]) -> dict[str, Any] | None:
        is_other = "image_id" in entry and _plain_id(entry["image_id"]) not in image_ids
        return None if is_other and "category_id" in entry else entry

    return _Coco.model_validate(json.loads(text, object_hook=kept))


def _coco_ids(images: Sequence[_Image], photos: Sequence[Path]) -> dict[Path, str]:
    by_name = defaultdict(list)
    for image in images:
        by_name[PureWindowsPath(image.file_name).name].append(image)
    ids = {}
    for photo in photos:
        rivals = by_name.get(photo.name, [])
        parts = ((x, PureWindowsPath(x.file_name).parts) for x in rivals)
        fitting = [x for x, own in parts if len(rivals) == 1 or photo.parts[-len(own) :] == own]
        if len(fitting) == 1:
            ids[photo] = _plain_id(fitting[0].id)
    return ids


def _coco(path: Path, photos: Sequence[Path]) -> ObjectLabels:
    try:
        ids = _coco_ids(_parse_coco(text := read_text(path), ()).images, photos)
        data = _parse_coco(text, set(ids.values()))
    except ValueError as error:
        raise QuantizeError(
            f"{path} is not in COCO's format: {validation_fault(error)}. Give such a .json file, "
            "a folder of YOLO's text files, or a folder with one folder for each class."
        ) from None
    # Roboflow lists the parent of all classes as one more.
    used = {entry.category_id for entry in data.annotations if entry}
    categories = [
        x
        for x in sorted(data.categories, key=lambda category: category.id)
        if x.id in used or not any(y.supercategory == x.name for y in data.categories if y is not x)
    ]
    indices = {category.id: index for index, category in enumerate(categories)}
    by_image = defaultdict(list)
    for number, entry in enumerate(data.annotations):
        if entry is None:
            continue
        where = f"{path}, annotations[{number}],"
        if entry.category_id not in indices:
            raise QuantizeError(
                f"{where} has the category {entry.category_id}, which the file does not list. Add "
                "it to its categories."
            )
        by_image[_plain_id(entry.image_id)].append(
            _instance(entry, indices[entry.category_id], where)
        )
    by_photo = {photo: by_image[image] for photo, image in ids.items()}
    stated = {_plain_id(x.id): (x.width, x.height) for x in data.images if x.width and x.height}
    sizes = {photo: stated[image] for photo, image in ids.items() if image in stated}
    reach = max((x.box.max() for found in by_photo.values() for x in found), default=np.inf)
    names = [category.name for category in categories]
    return ObjectLabels(str(path), by_photo, names, bool(reach > _MOST_SHARE), sizes)


def _instance(entry: _Annotation, index: int, where: str) -> Instance:
    left, top, width, height = entry.bbox
    # COCO stores only crowds as bitmaps. Those stand in by their boxes.
    outlines = entry.segmentation if isinstance(entry.segmentation, list) else []
    points = entry.keypoints if entry.keypoints and not len(entry.keypoints) % 3 else None
    return Instance(
        where=where,
        index=index,
        box=np.array([left, top, left + width, top + height]),
        polygons=[np.reshape(x, (-1, 2)) for x in outlines if len(x) >= 6 and not len(x) % 2],
        keypoints=np.reshape(points, (-1, 3)) if points else None,
        is_crowd=entry.iscrowd,
    )
