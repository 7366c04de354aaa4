"""From a detector's outputs to its boxes, before suppression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .._errors import QuantizeError, one_line
from .._ncnn.graph import Array
from .boxes import Detections, areas, from_centres
from .task import Outputs

Size = tuple[int, int]  # Height and width.
_NORMALIZED = 2  # Boxes that stay below this are in shares of the input, not in pixels.


@dataclass(frozen=True)
class Candidates:
    """Every box that a detector proposes, however unlikely, in the order of its outputs.

    Attributes:
        scores: With a column for each class, or with one for the `classes` that are given.
    """

    boxes: Array
    scores: Array
    extras: Array
    classes: Array | None = None

    def above(self, least: float, each_class: bool = False) -> Detections:
        """The candidates with their best class, or with `each_class` that scores above `least`."""
        # A box without an area could match nothing, not even itself.
        likely = (self.scores > least) & (areas(self.boxes) > 0)[:, None]
        if each_class:
            rows, columns = np.nonzero(likely)
        else:
            rows = np.flatnonzero(likely.any(1))
            columns = self.scores[rows].argmax(1)
        classes = columns if self.classes is None else self.classes[rows]
        return Detections(self.boxes[rows], self.scores[rows, columns], classes, self.extras[rows])


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the boxes and scores are. report.json records it, for `run`.

    Attributes:
        boxes, scores: The names of their outputs, which may be the same.
        candidates_last: Whether these have a column for each candidate, and not a row.
        start: In one output, the index of the first class score. At 5, objectness comes before.
        classes: How many scores there are. The values after them are the extras.
        background: The index among those that stands for no object.
        prototypes: The output of which masks are made.
        keypoints: Their number, and the values of each.
    """

    boxes: str
    scores: str
    form: Literal["corners", "centres"]
    classes: int
    candidates_last: bool = False
    start: int = 0
    normalized: bool = False
    background: int | None = None
    prototypes: str | None = None
    keypoints: tuple[int, int] | None = None

    @property
    def object_classes(self) -> int:
        return self.classes - (self.background is not None)

    def candidates(self, outputs: Outputs, size: Size) -> Candidates:
        boxes, rows = (as_rows(outputs[x], self.candidates_last) for x in (self.boxes, self.scores))
        scores = rows[:, self.start : self.start + self.classes]
        if self.start == 5:
            scores = scores * rows[:, 4:5]
        if self.background is not None:
            scores = np.delete(scores, self.background, 1)
        boxes = boxes[:, :4] * np.tile(size[::-1], 2) if self.normalized else boxes[:, :4]
        boxes = from_centres(boxes) if self.form == "centres" else boxes
        return Candidates(boxes, scores, rows[:, self.start + self.classes :])


def as_rows(output: Array, candidates_last: bool) -> Array:
    """An output with a row for each candidate."""
    matrix = output.reshape(output.shape[-2:]) if output.ndim > 1 else output[None]
    return matrix.T if candidates_last or len(matrix) == 1 else matrix


def is_normalized(boxes: Array) -> bool:
    return bool(boxes.size and np.median(np.abs(boxes[:, 2:])) < _NORMALIZED)


@dataclass(frozen=True)
class UserDecoder:
    """A function from the outputs to boxes.

    Attributes:
        is_final: Whether it has applied a threshold and suppressed overlaps already.
    """

    decode: Callable[[dict[str, Any]], Any]
    is_final: bool = False

    def candidates(self, outputs: Outputs, size: Size) -> Candidates:
        returned = self.decode({name: x.copy() for name, x in outputs.items()})
        try:
            rows = np.asarray(returned, np.float64)
        except (TypeError, ValueError):
            rows = np.zeros(1)
        rows = rows if rows.size else np.zeros((0, 6))
        if (
            rows.ndim != 2
            or rows.shape[1] != 6
            or (rows[:, 5] != np.abs(np.rint(rows[:, 5]))).any()
        ):
            raise QuantizeError(
                "decode must return a row of left, top, right, bottom, score and class for each "
                f"box; got {one_line(getattr(returned, 'shape', repr(returned)), 80)}."
            )
        scale = np.tile(size[::-1], 2) if is_normalized(rows[:, :4]) else 1
        return Candidates(rows[:, :4] * scale, rows[:, 4:5], rows[:, 6:], rows[:, 5].astype(int))


def masks_of(found: Detections, prototypes: Array, size: Size) -> Array:
    """``[n, height, width]`` at the size of the prototypes, each cut to its box."""
    count, height, width = prototypes.shape[-3:]
    logits = (found.extras @ prototypes.reshape(count, -1)).reshape(-1, height, width)
    left, top, right, bottom = (found.boxes * np.tile([width / size[1], height / size[0]], 2)).T
    xs, ys = np.arange(width) + 0.5, np.arange(height) + 0.5
    across = (xs >= left[:, None]) & (xs < right[:, None])
    down = (ys >= top[:, None]) & (ys < bottom[:, None])
    return (logits > 0) & down[:, :, None] & across[:, None]  # type: ignore[no-any-return]


def find_layout(
    seen: Sequence[Outputs], size: Size, classes: int | None, keypoints: tuple[int, int] | None
) -> Layout | None:
    """Tell the layout from the float outputs of some samples, and from the model's metadata."""
    shapes = {name: x.shape for name, x in seen[0].items()}
    matrices = [name for name, shape in shapes.items() if len(shape) in (2, 3)]
    maps = [name for name, shape in shapes.items() if len(shape) == 4]
    if len(matrices) == 1 and len(maps) <= 1:
        extras = shapes[maps[0]][1] if maps else int(np.prod(keypoints or 0))
        return _joined(seen, matrices[0], size, classes, extras, next(iter(maps), None), keypoints)
    found = (_separate(seen, a, b) for a in matrices for b in matrices if a != b)
    return next(filter(None, found), None) if len(shapes) == 2 else None


def _joined(
    seen: Sequence[Outputs],
    name: str,
    size: Size,
    classes: int | None,
    extras: int,
    prototypes: str | None,
    keypoints: tuple[int, int] | None,
) -> Layout | None:
    """Ultralytics' ``[4 + classes + extras, cells]``, or YOLOv5's ``[3 * cells, 5 + classes]``.

    Before the TopK of a YOLO without NMS, the first is transposed and has corners.
    """
    strides = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)]
    cells = {sum(-(-size[0] // x) * -(-size[1] // x) for x in some) for some in strides}
    height, width = seen[0][name].shape[-2:]
    forms = (4, True, width), (5, False, height / 3), (4, False, height)
    for start, last, count in forms:
        found = (height if last else width) - start - extras
        if count in cells and found > 0 and classes in (None, found):
            rows = np.concatenate([as_rows(x[name], last) for x in seen])
            has_corners = not last and (rows[:, 2:4] >= rows[:, :2]).all(1).mean() > 0.9
            if _are_probabilities(rows[:, 4 : start + found]):
                return Layout(
                    boxes=name,
                    scores=name,
                    form="corners" if has_corners and start == 4 else "centres",
                    classes=found,
                    candidates_last=last,
                    start=start,
                    normalized=is_normalized(rows[:, :4]),
                    prototypes=prototypes,
                    keypoints=keypoints,
                )
    return None


def _separate(seen: Sequence[Outputs], boxes: str, scores: str) -> Layout | None:
    last = seen[0][boxes].shape[-1] != 4
    corners, shares = (np.concatenate([as_rows(x[k], last) for x in seen]) for k in (boxes, scores))
    if corners.shape != (len(shares), 4) or len(shares) < 2 * len(seen):
        return None
    has_corners = (corners[:, 2:] >= corners[:, :2]).all(1).mean() > 0.99
    if not _are_probabilities(shares) or not (has_corners or (corners[:, 2:] >= 0).all()):
        return None
    is_softmax = shares.shape[1] > 1 and np.allclose(shares.sum(1), 1, atol=1e-3)
    return Layout(
        boxes=boxes,
        scores=scores,
        form="corners" if has_corners else "centres",
        classes=shares.shape[1],
        candidates_last=last,
        normalized=is_normalized(corners),
        background=int(shares.mean(0).argmax()) if is_softmax else None,
    )


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1.0001)
