"""Detection, alone or with a mask or keypoints for each box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import input_size
from .._ncnn.graph import Array
from .._report.schema import Boxes, Measure
from . import coco
from .boxes import Detections, keypoint_similarity, match, suppress
from .decoders import Layout, Size, UserDecoder, masks_of
from .drawing import with_boxes, with_keypoints, with_masks
from .labels import ObjectLabels
from .statistics import Estimate, jackknife, labelled_measure, mean_percentage, measure, percentage
from .task import Outputs

DECODED = ("scores", "boxes")
_RANKED_SCORE = 0.001  # mAP ranks all boxes, however unlikely.


class _Found(NamedTuple):
    """A detector's record of one photo.

    Attributes:
        similarities: Of the mask or keypoints of each box that was kept.
        against_float: Float's boxes as the truth, and int8's.
        against_labels: The labels, float's results and int8's.
    """

    difference: float
    kept: int
    lost: int
    added: int
    similarities: list[float]
    against_float: tuple[coco.Objects, coco.Objects] | None
    against_labels: tuple[coco.Objects, coco.Objects, coco.Objects] | None


def count_boxes(records: Sequence[Any]) -> Boxes:
    kept, lost, added = np.sum([record[1:4] for record in records], 0).tolist()
    return Boxes(kept=kept, lost=lost, added=added)


def loses_a_tenth(boxes: Boxes) -> bool:
    return boxes["lost"] > 0 and 10 * boxes["lost"] >= boxes["kept"] + boxes["lost"]


@dataclass(frozen=True, kw_only=True)
class Detect:
    decoder: Layout | UserDecoder
    min_score: float
    nms_iou: float
    names: Sequence[str]
    is_ultralytics: bool = False
    labels: ObjectLabels | None = None

    @property
    def kind(self) -> coco.Kind:
        if isinstance(self.decoder, UserDecoder):
            return "bbox"
        return (
            "segm" if self.decoder.prototypes else "keypoints" if self.decoder.keypoints else "bbox"
        )

    def detections(self, outputs: Outputs, size: Size) -> Detections:
        return suppress(self.decoder.candidates(outputs, size).above(self.min_score), self.nms_iou)

    def energies(self, sample: Sample, expected: Outputs, actual: Outputs) -> tuple[Array, Array]:
        """The signal and the noise in each of the `DECODED` parts.

        An output's own SQNR counts the empty places as much as the objects, and a box's place in
        the photo as much as its fit. Here each box counts by its score, and against its size.
        """
        size = input_size(sample.arrays[0])
        a, b = (self.decoder.candidates(outputs, size) for outputs in (expected, actual))
        is_final = isinstance(self.decoder, UserDecoder) and self.decoder.is_final
        if is_final or a.scores.shape != b.scores.shape:  # The rows are not the same candidates.
            return np.zeros(len(DECODED)), np.zeros(len(DECODED))
        weights = np.square(a.scores.max(1, initial=0), dtype=np.float64)
        sides = np.maximum(a.boxes[:, 2:] - a.boxes[:, :2], 1)
        moved = np.square((b.boxes - a.boxes) / np.tile(sides, 2)).mean(1)
        signal, noise = (
            np.square(x, dtype=np.float64).sum() for x in (a.scores, b.scores - a.scores)
        )
        return np.array([signal, weights.sum()]), np.array([noise, weights @ moved])

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Found:
        size = input_size(sample.arrays[0])
        a, b = self.detections(expected, size), self.detections(actual, size)
        pairs, against_float, against_labels = match(a, b), None, None
        if thorough and coco.is_installed():
            ranked = self._ranked(actual, size, each_class=False)
            against_float = coco.objects(a), coco.objects(ranked)
        if self.labels and (truth := self.labels.of(sample)) is not None:
            shapes = self._shapes(a, expected, size)
            mask_size = shapes.shape[1:] if shapes is not None and self.kind == "segm" else size
            ours, theirs = (self._objects(x, size) for x in (expected, actual))
            against_labels = coco.truths(truth, self.kind, size, mask_size), ours, theirs
        similarities = self._similarities(a, b, pairs, (expected, actual), size)
        lost, added = len(a) - len(pairs), len(b) - len(pairs)
        moved = sum(abs(float(a.scores[i] - b.scores[j])) for i, j in pairs)
        difference = lost + added + moved + sum(1 - x for x in similarities)
        return _Found(
            difference, len(pairs), lost, added, similarities, against_float, against_labels
        )

    def _ranked(self, outputs: Outputs, size: Size, each_class: bool) -> Detections:
        least = min(_RANKED_SCORE, self.min_score)
        return suppress(
            self.decoder.candidates(outputs, size).above(least, each_class), self.nms_iou
        )

    def _objects(self, outputs: Outputs, size: Size) -> coco.Objects:
        ranked = self._ranked(outputs, size, each_class=True)
        return coco.objects(ranked, self.kind, self._shapes(ranked, outputs, size))

    def _shapes(self, found: Detections, outputs: Outputs, size: Size) -> Array | None:
        """The mask or the keypoints of each box."""
        if isinstance(layout := self.decoder, UserDecoder):
            return None
        if layout.prototypes:
            return masks_of(found, outputs[layout.prototypes], size)
        return found.extras.reshape(-1, *layout.keypoints) if layout.keypoints else None

    def _similarities(
        self,
        a: Detections,
        b: Detections,
        pairs: Sequence[tuple[int, int]],
        outputs: tuple[Outputs, Outputs],
        size: Size,
    ) -> list[float]:
        first, second = self._shapes(a, outputs[0], size), self._shapes(b, outputs[1], size)
        if first is None or second is None:
            return []
        if self.kind == "keypoints":
            return [keypoint_similarity(first[i], second[j], a.boxes[i]) for i, j in pairs]
        counts = (((first[i] & second[j]).sum(), (first[i] | second[j]).sum()) for i, j in pairs)
        return [float(shared / joined) if joined else 1.0 for shared, joined in counts]

    def measures(self, records: Sequence[_Found], thorough: bool) -> list[Measure]:
        found = self._by_labels([x.against_labels for x in records if x.against_labels], thorough)
        counts = count_boxes(records)
        kept, lost, added = counts["kept"], counts["lost"], counts["added"]
        if kept + lost:
            detail = f"{kept} of {kept + lost} above a score of {self.min_score:g}; {lost} lost"
            found.append(
                measure("boxes kept", percentage(kept, kept + lost), (97, 90), detail=detail)
            )
        if kept + added:
            share, detail = percentage(kept, kept + added), f"{added} added"
            found.append(measure("boxes that float has too", share, (95, 85), detail=detail))
        if similarities := [x for record in records for x in record.similarities]:
            is_mask = self.kind == "segm"
            name, limits = ("mask IoU", (95, 85)) if is_mask else ("keypoint similarity", (97, 90))
            found.append(
                measure(name, mean_percentage(similarities), limits, detail="of those kept")
            )
        if kept + lost and (pairs := [x.against_float for x in records if x.against_float]):
            score = coco.MeanAveragePrecision([x for x, _ in pairs], [x for _, x in pairs], "bbox")
            value = jackknife(range(len(pairs)), score.over).mapped(lambda x: min(x, 100))
            found.append(measure("mAP against float", value, None, detail="its boxes as the truth"))
        return found

    def _by_labels(
        self, labelled: Sequence[Sequence[coco.Objects]], thorough: bool
    ) -> list[Measure]:
        if not any(truth for truth, _, _ in labelled):
            return []
        truths, *results = zip(*labelled, strict=True)
        ours, theirs = (
            coco.MeanAveragePrecision(truths, x, self.kind, self.is_ultralytics) for x in results
        )
        photos = range(len(labelled))
        prefix = {"bbox": "", "segm": "mask ", "keypoints": "pose "}[self.kind]

        def scored(name: str, thresholds: slice) -> Measure:
            def drop(some: Sequence[int]) -> float:
                return ours.over(some, thresholds) - theirs.over(some, thresholds)

            found = jackknife(photos, drop) if thorough else Estimate(drop(photos))
            detail = f"{len(photos)} labelled photos"
            return labelled_measure(prefix + name, ours.over(photos, thresholds), found, detail)

        return [scored("mAP50-95", slice(None)), {**scored("mAP50", slice(1)), "grades": None}]

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        size = photo.height, photo.width
        found = self.detections(outputs, size)
        shapes = self._shapes(found, outputs, size)
        if shapes is not None and self.kind == "segm":
            photo = with_masks(photo, list(shapes), found.classes.tolist())
        photo, zoom = with_boxes(photo, found, self.names)
        if shapes is not None and self.kind == "keypoints":
            with_keypoints(photo, shapes, zoom)
        return photo, "1 box" if len(found) == 1 else f"{len(found)} boxes"
