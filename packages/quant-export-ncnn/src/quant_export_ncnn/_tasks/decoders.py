"""From a detector's outputs to its boxes, before suppression."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from .._errors import QuantizeError, one_line
from .._frontends.metadata import Metadata
from .._ncnn.graph import Array
from .boxes import Detections, areas, from_centres
from .task import Outputs

Size = tuple[int, int]  # Height and width.
_NORMALIZED = 2  # Boxes that stay below this are in shares of the input, not in pixels.
_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)]
_LIKELIEST = 100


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
    angles: Array | None = None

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
        scores, angles = self.scores[rows, columns], self.angles
        angles = None if angles is None else angles[rows]
        return Detections(self.boxes[rows], scores, classes, self.extras[rows], angles)


class Decoder(Protocol):
    @property
    def object_classes(self) -> int | None: ...

    def candidates(self, outputs: Outputs, size: Size) -> Candidates: ...


def cell_count(size: Size, strides: Sequence[int]) -> int:
    return sum(-(-size[0] // x) * -(-size[1] // x) for x in strides)


def cells_of(size: Size, strides: Sequence[int]) -> Array:
    """The column, the row and the stride of each cell, row by row and stride by stride."""
    grids = [np.indices((-(-size[0] // x), -(-size[1] // x))).reshape(2, -1) for x in strides]
    pairs = zip(grids, strides, strict=True)
    return np.vstack([np.column_stack([x, y, np.full(len(x), s)]) for (y, x), s in pairs])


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
        strides: Where boxes are still offsets in cells and logarithms of sides, as in YOLOX.
        activation: What turns the scores' logits into probabilities, if they are not those yet.
        is_oriented: Whether the one extra value is the box's angle.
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
    strides: tuple[int, ...] = ()
    activation: Literal["softmax", "sigmoid"] | None = None
    is_oriented: bool = False

    @property
    def object_classes(self) -> int:
        return self.classes - (self.background is not None)

    def candidates(self, outputs: Outputs, size: Size) -> Candidates:
        boxes, rows = (as_rows(outputs[x], self.candidates_last) for x in (self.boxes, self.scores))
        scores = rows[:, self.start : self.start + self.classes]
        if self.activation == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
        elif self.activation:
            scores = np.exp(-np.logaddexp(0, -scores))
        if self.strides:
            cells, strides = np.hsplit(cells_of(size, self.strides), [2])
            boxes = np.hstack([boxes[:, :2] + cells, np.exp(boxes[:, 2:4].clip(max=20))]) * strides
        if self.start == 5:
            scores = scores * rows[:, 4:5]
        if self.background is not None:
            scores = np.delete(scores, self.background, 1)
        boxes = boxes[:, :4] * np.tile(size[::-1], 2) if self.normalized else boxes[:, :4]
        boxes = from_centres(boxes) if self.form == "centres" else boxes
        extras = rows[:, self.start + self.classes :]
        return Candidates(boxes, scores, extras, angles=extras[:, 0] if self.is_oriented else None)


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
    object_classes = None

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
        if len(rows) and not self.is_final and not are_probabilities(rows[:, 4]):
            raise QuantizeError(
                f"decode must return scores in 0..1; got {rows[:, 4].min():.3g} to "
                f"{rows[:, 4].max():.3g}. Put them through the model's sigmoid or softmax."
            )
        scale = np.tile(size[::-1], 2) if is_normalized(rows[:, :4]) else 1
        return Candidates(rows[:, :4] * scale, rows[:, 4:5], rows[:, 6:], rows[:, 5].astype(int))


def masks_of(found: Detections, prototypes: Array, size: Size) -> Array:
    """``[n, height, width]`` at the size of the prototypes, each cut to its box."""
    count, height, width = prototypes.shape[-3:]
    logits = (found.extras @ prototypes.reshape(count, -1)).reshape(-1, height, width)
    return (logits > 0) & within_boxes(found.boxes, (height, width), size)


def within_boxes(boxes: Array, grid: Sequence[int], size: Size) -> Array:
    """``[n, height, width]``: whether each cell of a grid over the input lies in each box."""
    height, width = grid
    left, top, right, bottom = (boxes * np.tile([width / size[1], height / size[0]], 2)).T
    xs, ys = np.arange(width) + 0.5, np.arange(height) + 0.5
    across = (xs >= left[:, None]) & (xs < right[:, None])
    down = (ys >= top[:, None]) & (ys < bottom[:, None])
    return down[:, :, None] & across[:, None]  # type: ignore[no-any-return]


def is_plausible(decoder: Decoder, seen: Sequence[Outputs], size: Size) -> bool:
    """Whether its scores lie in 0..1, and its likeliest boxes in the picture."""
    found = [decoder.candidates(outputs, size) for outputs in seen]
    scores = np.concatenate([x.scores.max(1, initial=0) for x in found])
    boxes = np.concatenate([x.boxes for x in found])[np.argsort(scores)[-_LIKELIEST:]]
    starts, ends = np.hsplit(boxes / np.tile(size[::-1], 2), 2)
    are_inside = ((starts < 1) & (ends > 0) & (ends > starts) & (ends - starts < 4)).all(1)
    return not len(scores) or (are_probabilities(scores) and are_inside.mean() > 0.8)


def find_layout(seen: Sequence[Outputs], size: Size, known: Metadata | None) -> Layout | None:
    """Tell the layout from the float outputs of some samples, and from the model's metadata."""
    shapes = {name: x.shape for name, x in seen[0].items()}
    matrices = [name for name, shape in shapes.items() if len(shape) in (2, 3)]
    maps = [name for name, shape in shapes.items() if len(shape) == 4]
    if len(matrices) == 1 and len(maps) <= 1:
        return _joined(seen, matrices[0], size, next(iter(maps), None), known)
    found = (_separate(seen, a, b) for a in matrices for b in matrices if a != b)
    return next(filter(None, found), None) if len(shapes) == 2 else None


def _joined(
    seen: Sequence[Outputs], name: str, size: Size, prototypes: str | None, known: Metadata | None
) -> Layout | None:
    """One matrix with a box and its scores for each cell."""
    keypoints, is_oriented = (known.kpt_shape, known.is_oriented) if known else (None, False)
    extras = seen[0][prototypes].shape[1] if prototypes else int(np.prod(keypoints or is_oriented))
    for layout in _forms(seen, name, size, known is not None):
        width = as_rows(seen[0][name], layout.candidates_last).shape[1]
        classes = width - layout.start - extras
        values = (as_rows(x[name], layout.candidates_last)[:, 4 : width - extras] for x in seen)
        is_as_stated = not known or classes == len(known.names)
        if classes > 0 and is_as_stated and all(map(are_probabilities, values)):
            more = {"prototypes": prototypes, "keypoints": keypoints, "is_oriented": is_oriented}
            return replace(layout, classes=classes, **more)  # type: ignore[arg-type]
    return None


def _forms(seen: Sequence[Outputs], name: str, size: Size, is_stated: bool) -> Iterator[Layout]:
    """The layouts that the number of cells and the boxes allow, without their classes yet."""
    strides = {cell_count(size, some): some for some in _STRIDES}
    height, width = seen[0][name].shape[-2:]
    plain = Layout(boxes=name, scores=name, form="centres", classes=0, start=4)
    if width in strides and height > 4:  # Ultralytics'.
        boxes = np.concatenate([as_rows(x[name], True)[:, :4] for x in seen])
        if is_stated or _follow_the_cells(boxes, cells_of(size, strides[width])):
            yield replace(plain, candidates_last=True, normalized=is_normalized(boxes))
    if width < 5 or (height / 3 not in strides and height not in strides):
        return
    rows = np.concatenate([as_rows(x[name], False) for x in seen])
    plain = replace(plain, normalized=is_normalized(rows[:, :4]))
    if height not in strides:  # YOLOv5's, with three anchors and objectness.
        yield replace(plain, start=5)
        return
    # Class scores that go with an objectness stay high where there is no object.
    typical = np.median(rows[:, 4]), np.median(rows[:, 5:].max(1, initial=0))
    has_objectness = typical[1] > max(10 * typical[0], 0.02)
    if not (is_stated or _follow_the_cells(rows, cells_of(size, strides[height]))):
        if has_objectness and np.median(np.abs(rows[:, :4])) < 5:  # YOLOX's.
            yield replace(plain, start=5, normalized=False, strides=strides[height])
    elif (rows[:, 2:4] >= rows[:, :2]).all(1).mean() > 0.9:  # A YOLO without NMS, before its TopK.
        yield replace(plain, form="corners")
    else:
        yield replace(plain, start=4 + bool(has_objectness))


def _follow_the_cells(boxes: Array, cells: Array) -> bool:
    """Whether some samples' boxes lie where their cells do, so that they are decoded already."""
    places = np.tile((cells[:, 0] + 0.5) * cells[:, 2], len(boxes) // len(cells))
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(boxes[:, 0], places)[0, 1] > 0.7)


def _separate(seen: Sequence[Outputs], boxes: str, scores: str) -> Layout | None:
    last = seen[0][boxes].shape[-1] != 4
    corners, shares = (np.concatenate([as_rows(x[k], last) for x in seen]) for k in (boxes, scores))
    if corners.shape != (len(shares), 4) or len(shares) < 2 * len(seen):
        return None
    has_corners = (corners[:, 2:] >= corners[:, :2]).all(1).mean() > 0.99
    if not are_probabilities(shares):
        return _of_queries(boxes, scores, corners, shares) if not last else None
    if not (has_corners or (corners[:, 2:] >= 0).all()):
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


def _of_queries(boxes: str, scores: str, centres: Array, logits: Array) -> Layout | None:
    """DETR's: centres and sides in shares of the picture, and logits for each query."""
    if not are_probabilities(centres):
        return None
    found = Layout(
        boxes=boxes, scores=scores, form="centres", classes=logits.shape[1], normalized=True
    )
    if logits.shape[1] > 1 and (logits.argmax(1) == logits.shape[1] - 1).mean() > 0.5:
        return replace(found, activation="softmax", background=logits.shape[1] - 1)
    return replace(found, activation="sigmoid") if (logits < -1).mean() > 0.9 else None


def are_probabilities(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1.0001)
