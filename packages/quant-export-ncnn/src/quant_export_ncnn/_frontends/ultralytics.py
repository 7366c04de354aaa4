"""What Ultralytics' exporters record of a model. Its own package is never imported."""

import ast
import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

import yaml

from .._data.yolo import class_names, read_yaml
from .._errors import QuantizeError, one_line, require_sizes
from .._options import PhotoOptions, TaskName

FILE_NAME = "metadata.yaml"
FOLDER_MARK = "_ncnn_model"  # Ultralytics takes a folder with this in its name for an ncnn model.


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What Ultralytics records of a model's task, classes and input.

    Attributes:
        task: None for one that we have no measure for.
        size: Height and width.
        fields: All of the metadata.
        has_outputs: Whether the model still ends as Ultralytics expects.
    """

    task: TaskName | None
    size: tuple[int, int]
    names: list[str]
    kpt_shape: tuple[int, int] | None
    fields: Mapping[str, Any]
    has_outputs: bool = True

    @property
    def is_oriented(self) -> bool:
        return bool(self.fields["task"] == "obb")

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The input's shape. A square classifier takes any size, since it crops to its own."""
        channels = self.fields.get("channels", 3)
        crops = self.task == "classify" and self.size[0] == self.size[1]
        return None if crops else (1, channels, *self.size)

    @property
    def photos(self) -> PhotoOptions:
        """Its predictor's preprocessing. OpenCV resizes as ncnn does, and torchvision as Pillow."""
        if "rtdetr" in str(self.fields.get("description")).lower().replace("-", ""):
            return PhotoOptions(std=255, resample="ncnn")  # It stretches.
        if self.task == "classify" and self.size[0] != self.size[1]:
            return PhotoOptions(std=255)
        if self.task == "classify":
            return PhotoOptions(resize=max(self.size), crop=self.size, std=255)
        return PhotoOptions(letterbox=True, std=255, resample="ncnn")

    def without_outputs(self) -> "Metadata":
        return replace(self, has_outputs=False)

    def as_yaml(self) -> str:
        """The metadata of the int8 model, which takes one photo at a time, at one size."""
        arguments = {**(self.fields.get("args") or {}), "batch": 1, "dynamic": False}
        fields = {**self.fields, "batch": 1, "args": arguments}
        if isinstance(text := fields.get("description"), str):  # It ends in the dataset's path.
            fields["description"] = re.sub(r"(?<=trained on ).*[/\\]", "", text)
        return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)


def card_in_onnx(properties: Mapping[str, str], path: Path) -> Metadata | None:
    """ONNX holds each value as the text of a Python literal."""
    fields: dict[str, Any] = dict(properties)
    for key in fields.keys() - {"description", "date", "version"}:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            fields[key] = ast.literal_eval(fields[key])
    return _card(fields, path)


def metadata_beside(param: Path) -> Metadata | None:
    path = param.with_name(FILE_NAME)
    return _card(read_yaml(path), path) if path.is_file() else None


def _card(fields: Mapping[str, Any], path: Path) -> Metadata | None:
    if not fields.keys() >= {"task", "imgsz", "names"}:
        return None
    sizes = require_sizes(f"imgsz in the metadata of {path}", fields["imgsz"])
    points = fields.get("kpt_shape") and require_sizes(f"kpt_shape in {path}", fields["kpt_shape"])
    if (points and len(points) != 2) or not isinstance(fields.get("args") or {}, Mapping):
        shown = one_line({key: fields.get(key) for key in ("kpt_shape", "args")}, 120)
        raise QuantizeError(f"The metadata of {path} is damaged: {shown}. Export the model again.")
    task = "detect" if fields["task"] == "obb" else fields["task"]
    return Metadata(
        task=cast(TaskName, task) if task in get_args(TaskName) else None,
        size=(sizes[0], sizes[-1]),
        names=class_names(fields["names"], path),
        kpt_shape=(points[0], points[1]) if points else None,
        fields=fields,
    )
