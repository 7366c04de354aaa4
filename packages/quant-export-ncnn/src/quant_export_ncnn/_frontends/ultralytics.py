"""What Ultralytics' exporters record of a model. Its own package is never imported."""

import ast
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

import yaml

from .._data.yolo import class_names, read_yaml
from .._errors import QuantizeError, one_line, require_sizes
from .._options import PhotoOptions, TaskName
from .metadata import Metadata

FILE_NAME = "metadata.yaml"
FOLDER_MARK = "_ncnn_model"  # Ultralytics takes a folder with this in its name for an ncnn model.


def as_yaml(metadata: Metadata) -> str:
    """The metadata of the int8 model, which takes one photo at a time, at one size."""
    arguments = {**(metadata.ultralytics.get("args") or {}), "batch": 1, "dynamic": False}
    fields = {**metadata.ultralytics, "batch": 1, "args": arguments}
    if isinstance(text := fields.get("description"), str):  # It ends in the dataset's path.
        fields["description"] = re.sub(r"(?<=trained on ).*[/\\]", "", text)
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)


def metadata_in_onnx(properties: Mapping[str, str], path: Path) -> Metadata | None:
    """ONNX holds each value as the text of a Python literal."""
    fields: dict[str, Any] = dict(properties)
    for key in fields.keys() - {"description", "date", "version"}:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            fields[key] = ast.literal_eval(fields[key])
    return _metadata(fields, path)


def metadata_beside(param: Path) -> Metadata | None:
    path = param.with_name(FILE_NAME)
    return _metadata(read_yaml(path), path) if path.is_file() else None


def _metadata(fields: Mapping[str, Any], path: Path) -> Metadata | None:
    if not fields.keys() >= {"task", "imgsz", "names"}:
        return None
    sizes = require_sizes(f"imgsz in the metadata of {path}", fields["imgsz"])
    points = fields.get("kpt_shape") and require_sizes(f"kpt_shape in {path}", fields["kpt_shape"])
    if (points and len(points) != 2) or not isinstance(fields.get("args") or {}, Mapping):
        shown = one_line({key: fields.get(key) for key in ("kpt_shape", "args")}, 120)
        raise QuantizeError(f"The metadata of {path} is damaged: {shown}. Export the model again.")
    task = "detect" if fields["task"] == "obb" else fields["task"]
    size = sizes[0], sizes[-1]
    crops = task == "classify" and size[0] == size[1]  # So it takes any size.
    return Metadata(
        task=cast(TaskName, task) if task in get_args(TaskName) else None,
        names=class_names(fields["names"], path),
        photos=_photos(fields, size),
        shape=None if crops else (1, fields.get("channels", 3), *size),
        kpt_shape=(points[0], points[1]) if points else None,
        ultralytics=fields,
    )


def _photos(fields: Mapping[str, Any], size: tuple[int, int]) -> PhotoOptions:
    """Its predictor's preprocessing. OpenCV resizes as ncnn does, and torchvision as Pillow."""
    if "rtdetr" in str(fields.get("description")).lower().replace("-", ""):
        return PhotoOptions(std=255, resample="ncnn")  # It stretches.
    if fields["task"] == "classify" and size[0] != size[1]:
        return PhotoOptions(std=255)
    if fields["task"] == "classify":
        return PhotoOptions(resize=max(size), crop=size, std=255)
    return PhotoOptions(letterbox=True, std=255, resample="ncnn")
