"""From the model's outputs to its task's result. cpp/model.h explains each field."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .boxes import find_boxes
from .pixels import Array, Placement

_CLASSES = 5


@dataclass
class Mask:
    """A grid of `values` that covers the `corners` of the picture: left, top, right and bottom."""

    values: Array
    corners: Array


@dataclass
class Label:
    index: int
    name: str
    score: float


@dataclass
class Box(Label):
    """An object. Each row of `points` is x, y and a score."""

    corners: Array
    angle: float = 0
    points: Array | None = None
    mask: Mask | None = None


@dataclass
class Result:
    tensors: dict[str, Array]
    classes: list[Label] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    mask: Mask | None = None
    embedding: Array | None = None


def decode(
    task: Mapping[str, Any], inputs: Sequence[Any], tensors: dict[str, Array], at: Placement
) -> Result:
    result, outputs = Result(tensors), list(tensors.values())
    kind, output = task.get("kind"), outputs[task.get("output", 0)]
    if kind == "classes":
        scores = output.ravel().astype(float)
        order = np.argsort(-scores, kind="stable")[:_CLASSES].tolist()
        if scores.min() < 0 or scores.max() > 1.001:
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        result.classes = [Label(i, _name(task, i), float(scores[i])) for i in order]
    elif kind == "boxes":
        result.boxes = [_box(task, outputs, row, at) for row in find_boxes(task, outputs, at)]
    elif kind == "mask":
        planes = np.moveaxis(output, -1, -3) if task["channels_last"] else output
        planes = planes.reshape(-1, *planes.shape[-2:])
        result.mask = _mask(
            planes.argmax(0) if len(planes) > 1 else planes[0] > task["threshold"], at
        )
    elif kind == "matte":
        result.mask = _mask(np.rint(output.squeeze().clip(0, 1) * 255), at)
    elif kind == "embedding":
        rows, index = np.atleast_2d(output.squeeze()), task["padding_mask"]
        is_kept = np.ravel(inputs[index] if index >= 0 else 0) != 0
        total = (rows[is_kept] if is_kept.any() and len(is_kept) == len(rows) else rows).sum(0)
        result.embedding = total / max(float(np.linalg.norm(total)), 1e-30)
    return result


def _name(task: Mapping[str, Any], index: int) -> str:
    return str(task["names"][index]) if index < len(task["names"]) else f"class {index}"


def _mask(values: Array, at: Placement) -> Mask:
    return Mask(values.astype(np.int32), at.in_picture([0, 0, at.width, at.height]))


def _box(task: Mapping[str, Any], outputs: Sequence[Array], row: Array, at: Placement) -> Box:
    layout, index, extras = task["decoder"], int(row[5]), row[6:]
    box = Box(index, _name(task, index), float(row[4]), at.in_picture(row[:4]))
    if layout.get("is_oriented"):
        box.angle = float(extras[0])
    elif layout.get("keypoints"):
        points = extras.reshape(layout["keypoints"])
        scores = points[:, 2:3] if points.shape[1] > 2 else np.ones((len(points), 1))
        box.points = np.hstack([at.in_picture(points[:, :2]), scores])
    elif layout.get("prototypes", -1) >= 0:
        logits = np.tensordot(extras, outputs[layout["prototypes"]][0], 1)
        ys, xs = np.indices(logits.shape) + 0.5
        xs, ys = xs * at.width / logits.shape[1], ys * at.height / logits.shape[0]
        is_inside = (xs >= row[0]) & (ys >= row[1]) & (xs < row[2]) & (ys < row[3])
        box.mask = _mask((logits > 0) & is_inside, at)
    return box
