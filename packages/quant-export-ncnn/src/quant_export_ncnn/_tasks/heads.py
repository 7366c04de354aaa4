"""Detectors whose outputs are raw cells at several strides, as NanoDet, YuNet and SCRFD have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._ncnn.graph import Array
from .boxes import from_centres
from .decoders import Candidates, Size, are_probabilities, cell_count, cells_of
from .task import Outputs

Form = Literal["bins", "distances", "offsets"]
_STRIDES = (4, 8, 16, 32, 64, 128)
_LEAST_BINS = 4


@dataclass(frozen=True)
class Head:
    """The outputs of one stride. The product of the `scores`' geometric shares is the score."""

    stride: int
    anchors: int
    scores: Sequence[str]
    boxes: str


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Where each stride's boxes and scores are. report.json records it, for `run`.

    Attributes:
        form: "offsets" are a centre in cells and the logarithms of the sides. "distances" reach to
            each side, in cells, and "bins" are the logits of such distances.
    """

    heads: Sequence[Head]
    form: Form
    object_classes: int

    def candidates(self, outputs: Outputs, size: Size) -> Candidates:
        boxes, scores = [], []
        for head in self.heads:
            cells = cells_of(size, [head.stride]).repeat(head.anchors, 0)[:, :2]
            factors = [_rows(outputs[name], len(cells)) for name in head.scores]
            scores.append(math.prod(x.clip(0, 1) ** (1 / len(factors)) for x in factors))
            boxes.append(self._boxes(_rows(outputs[head.boxes], len(cells)), cells) * head.stride)
        joined = np.concatenate(boxes)
        return Candidates(joined, np.concatenate(scores), joined[:, :0])

    def _boxes(self, values: Array, cells: Array) -> Array:
        if self.form == "offsets":
            return from_centres(
                np.hstack([cells + values[:, :2], np.exp(values[:, 2:].clip(max=20))])
            )
        if self.form == "bins":
            logits = values.reshape(len(values), 4, -1)
            weights = np.exp(logits - logits.max(2, keepdims=True))
            values, cells = weights @ np.arange(weights.shape[2]) / weights.sum(2), cells + 0.5
        return np.hstack([cells - values[:, :2], cells + values[:, 2:]])


def _rows(output: Array, count: int) -> Array:
    """A row for each cell, from such rows or from a map with its channels first."""
    is_map = output.ndim == 4 and math.prod(output.shape[2:]) == count
    return output.reshape(-1, count).T if is_map else output.reshape(count, -1)


def _counts(shape: Sequence[int]) -> Iterator[int]:
    """The numbers of cells that an output of this shape may have."""
    if len(shape) == 4:
        yield from (shape[2] * shape[3], shape[1] * shape[2])
    elif len(shape) > 1:
        yield shape[-2]


def find_heads(seen: Sequence[Outputs], size: Size) -> Heads | None:
    """The heads, if each output belongs to a stride and all strides have the same kinds."""
    for anchors in (1, 2):
        strides = {cell_count(size, [stride]) * anchors: stride for stride in _STRIDES}
        counts = {
            name: next((n for n in _counts(x.shape) if n in strides), None)
            for name, x in seen[0].items()
        }
        if None in counts.values() or len(used := {*filter(None, counts.values())}) < 2:
            continue
        found = [
            _head(seen, [name for name in counts if counts[name] == n], n, strides[n], anchors)
            for n in sorted(used, reverse=True)
        ]
        if all(found) and len(kinds := {x[1:] for x in filter(None, found)}) == 1:
            [(form, classes)] = kinds
            return Heads(
                heads=[x[0] for x in filter(None, found)], form=form, object_classes=classes
            )
    return None


def _head(
    seen: Sequence[Outputs], names: Sequence[str], count: int, stride: int, anchors: int
) -> tuple[Head, Form, int] | None:
    rows = {name: np.concatenate([_rows(x[name], count) for x in seen]) for name in names}
    scores = [name for name, x in rows.items() if are_probabilities(x)]
    widths = {name: x.shape[1] for name, x in rows.items() if name not in scores}
    boxes = [name for name in widths if widths[name] == 4]
    boxes = boxes or [x for x in widths if widths[x] >= 4 * _LEAST_BINS and not widths[x] % 4]
    classes = sorted(rows[name].shape[1] for name in scores)
    if len(boxes) != 1 or classes[:-1] not in ([], [1]) or not classes:
        return None
    # Distances are never far below zero, and the offset of a centre often is.
    values = rows[boxes[0]]
    are_distances = len(scores) == 1 and (values > 0).mean() > 0.99
    form: Form = "bins" if values.shape[1] > 4 else "distances" if are_distances else "offsets"
    if form == "offsets" and len(scores) == 1:
        return None  # Without objectness, too many conventions look like this.
    return Head(stride, anchors, scores, boxes[0]), form, classes[-1]
