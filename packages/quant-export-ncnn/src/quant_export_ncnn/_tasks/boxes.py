"""Boxes with their scores, and what is done with them: overlap, suppression and matching."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._ncnn.graph import Array

MOST_BOXES, _MOST_CANDIDATES = 300, 10_000
_SAME_OBJECT = 0.5  # The least IoU.
# How exactly people place each of COCO's keypoints, as its evaluation has it.
_COCO_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1e3
)
BODY_SHARE = 0.53  # Of its box, which a person covers on average in COCO.


@dataclass(frozen=True)
class Detections:
    """The objects that a detector found in one photo.

    Attributes:
        boxes: ``[n, 4]``: left, top, right, bottom, in pixels of the model's input.
        extras: ``[n, any]``: the coefficients of masks, or keypoints.
        angles: For oriented boxes, by how many radians each is turned about its centre.
    """

    boxes: Array
    scores: Array
    classes: Array
    extras: Array
    angles: Array | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, rows: Array | list[int]) -> Self:
        return replace(self, **{k: x[rows] for k, x in vars(self).items() if x is not None})

    def corners(self) -> Array:
        """``[n, 4, 2]``, turned by the angles."""
        centres, halves = _centres_and_halves(self.boxes)
        offsets = halves[:, None] * [(-1, -1), (1, -1), (1, 1), (-1, 1)]
        turns = np.exp(1j * (np.zeros(len(self)) if self.angles is None else self.angles))
        turned = (offsets[..., 0] + 1j * offsets[..., 1]) * turns[:, None]
        return centres[:, None] + np.stack([turned.real, turned.imag], 2)  # type: ignore[no-any-return]

    def overlaps(self, other: "Detections") -> Array:
        """Of each box with each of the other's. Oriented ones overlap as Ultralytics has it."""
        if self.angles is None:
            return iou(self.boxes, other.boxes)
        return _gaussian_overlap(self.corners(), other.corners())


def _centres_and_halves(boxes: Array) -> tuple[Array, Array]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2


def _gaussian_overlap(a: Array, b: Array) -> Array:
    """One less Hellinger's distance, between Gaussians with the moments of these rectangles."""
    means = [corners.mean(1) for corners in (a, b)]
    offsets = [corners - mean[:, None] for corners, mean in zip((a, b), means, strict=True)]
    first, second = (x.transpose(0, 2, 1) @ x / 12 + 1e-6 * np.eye(2) for x in offsets)
    middle, apart = (first[:, None] + second) / 2, means[0][:, None] - means[1]
    far = np.einsum("...i,...ij,...j", apart, np.linalg.inv(middle), apart) / 8
    alike = np.sqrt(np.outer(np.linalg.det(first), np.linalg.det(second))) / np.linalg.det(middle)
    return 1 - np.sqrt((1 - np.exp(-far) * np.sqrt(alike)).clip(0))  # type: ignore[no-any-return]


def from_centres(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


def areas(boxes: Array) -> Array:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)  # type: ignore[no-any-return]


def iou(a: Array, b: Array) -> Array:
    """The intersection over union of each box in `a` with each in `b`."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(0).prod(2)
    return shared / np.maximum(areas(a)[:, None] + areas(b) - shared, 1e-12)  # type: ignore[no-any-return]


def suppress(found: Detections, most_iou: float) -> Detections:
    """Non-maximum suppression within each class. The best come first."""
    left, kept = np.argsort(-found.scores, kind="stable")[:_MOST_CANDIDATES], list[int]()
    while len(left) and len(kept) < MOST_BOXES:
        kept.append(best := int(left[0]))
        rivals = np.flatnonzero(found.classes[left] == found.classes[best])
        beaten = rivals[found.take([best]).overlaps(found.take(left[rivals]))[0] > most_iou]
        left = np.delete(left, [0, *beaten])
    return found.take(kept)


def match(expected: Detections, actual: Detections) -> list[tuple[int, int]]:
    """Pairs of the same class that show one object, the closest first, and each box once."""
    overlaps = expected.overlaps(actual) * (expected.classes[:, None] == actual.classes)
    pairs = []
    while overlaps.size and overlaps.max() >= _SAME_OBJECT:
        row, column = divmod(int(overlaps.argmax()), len(actual))
        pairs.append((row, column))
        overlaps[row], overlaps[:, column] = 0, 0
    return pairs


def keypoint_sigmas(count: int) -> Array:
    return _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)


def keypoint_similarity(expected: Array, actual: Array, box: Array) -> float:
    """COCO's OKS, over the points ``[k, 2 or 3]`` that are `expected` to be visible."""
    squares = np.square(expected[:, :2] - actual[:, :2]).sum(1)
    spread = 8 * keypoint_sigmas(len(expected)) ** 2 * max(BODY_SHARE * areas(box[None])[0], 1)
    visible = (expected[:, 2:] > 0.5).all(1)
    return float(np.exp(-squares / spread)[visible if visible.any() else ...].mean())
