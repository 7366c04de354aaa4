"""Detection, alone or with a mask or keypoints for each box."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import input_size
from .._ncnn.graph import Array
from .._report.schema import Boxes, Measure
from . import coco
from .boxes import Detections, iou, keypoint_similarity, match, suppress
from .decoders import Decoder, Layout, Size, UserDecoder, masks_of
from .drawing import class_name, mark_lost, with_boxes, with_keypoints, with_masks
from .jacobian import decoded_gradients
from .labels import ObjectLabels
from .masks import LikelyMasks
from .statistics import (
    Estimate,
    jackknife,
    labelled_measure,
    loss_share,
    mean_percentage,
    measure,
    percentage,
)
from .task import Outputs, Task

_RANKED_SCORE = 0.001  # mAP ranks all boxes, however unlikely.
_FAINT_SCORE = 0.05
_MOST_LISTED = 20
_NEAR_SCORE = 0.1  # Boxes this near the threshold come and go with any noise.
_FEW_BOXES = 5
_STEADINESS = 0.7
_KEPT, _SHARED = (97, 90), (95, 85)


class _Found(NamedTuple):
    """A detector's record of one photo.

    Attributes:
        near_misses: Of the lost and of the added, those that the other model has just below the
            threshold.
        margins: By how much the scores pass the threshold: float's, int8's, and the lesser of each
            pair. It is the sum of the boxes over all thresholds from this one up.
        similarities: Of the mask or keypoints of each box that was kept.
        against_float: Float's boxes as the truth, and int8's.
        against_labels: The labels, float's results and int8's.
    """

    difference: float
    kept: int
    lost: int
    added: int
    near_misses: tuple[int, int]
    margins: tuple[float, float, float]
    similarities: list[float]
    against_float: tuple[coco.Objects, coco.Objects] | None
    against_labels: tuple[coco.Objects, coco.Objects, coco.Objects] | None


def _counted(
    name: str, kept: int, missed: int, near: int, limits: tuple[float, float], detail: str
) -> Measure:
    """A share of boxes. Those that are only just missed do not count against its grade."""
    detail += f", {near} of them only just" if near else ""
    found = measure(name, percentage(kept, kept + missed), limits, detail=detail)
    grades = measure(name, percentage(kept + near, kept + missed), limits)["grades"]
    if missed and kept + missed < _FEW_BOXES:
        grades = ["poor", "fair", "good"]
    return {**found, "grades": grades}


def _over_thresholds(records: Sequence[_Found]) -> list[Measure]:
    """The shares of float's and of int8's boxes that both have, at any threshold from ours up.

    At one threshold, a few boxes that lie on it decide the count.
    """

    def shared(side: int) -> Estimate:
        def percent(some: Sequence[_Found]) -> float:
            totals = np.sum([x.margins for x in some], 0)
            return float(100 * totals[2] / totals[side]) if totals[side] else 100

        return jackknife(records, percent).mapped(lambda x: min(max(x, 0), 100))

    detail = "on average over all higher scores"
    return [
        measure("boxes kept at any threshold", shared(0), _KEPT, detail=detail, drop=None),
        measure("boxes shared at any threshold", shared(1), _SHARED, detail=detail, drop=None),
    ]


@dataclass(frozen=True, kw_only=True)
class Detect(Task):
    decoder: Decoder
    min_score: float
    nms_iou: float
    names: Sequence[str]
    is_ultralytics: bool = False
    labels: ObjectLabels | None = None

    @property
    def decoded(self) -> tuple[str, ...]:
        return ("scores", "boxes", "masks") if self._has_masks else ("scores", "boxes")

    @property
    def kind(self) -> coco.Kind:
        """What mAP compares. Oriented boxes are compared as the masks that they cover."""
        if not isinstance(layout := self.decoder, Layout):
            return "bbox"
        if layout.prototypes or layout.is_oriented:
            return "segm"
        return "keypoints" if layout.keypoints else "bbox"

    @property
    def _has_masks(self) -> bool:
        return isinstance(self.decoder, Layout) and self.decoder.prototypes is not None

    def boxes(self, records: Sequence[_Found]) -> Boxes:
        kept, lost, added = np.sum([record[1:4] for record in records], 0).tolist()
        return Boxes(kept=kept, lost=lost, added=added)

    def gradients(
        self, sample: Sample, outputs: Outputs, factors: Array, random: np.random.Generator
    ) -> dict[str, Array]:
        size = input_size(sample.arrays[0])
        found = decoded_gradients(self.decoder, outputs, size, factors, random)
        if masks := self._likely_masks(outputs, size):
            masks.add_gradients(found, factors[2], random)
        return found

    def _likely_masks(self, outputs: Outputs, size: Size) -> LikelyMasks | None:
        layout = self.decoder
        return (
            LikelyMasks(layout, outputs, size)
            if isinstance(layout, Layout) and layout.prototypes
            else None
        )

    def objects_found(self, sample: Sample, outputs: Outputs) -> tuple[int, int, int]:
        """The labelled objects, those that a faint box of their class shows, and those of any."""
        if not (truth := self.labels and self.labels.of(sample)):
            return 0, 0, 0
        size = input_size(sample.arrays[0])
        found = self.decoder.candidates(outputs, size).above(min(_FAINT_SCORE, self.min_score))
        corners = found.corners()
        around = np.hstack([corners.min(1), corners.max(1)])
        is_near = iou(np.array([x.box for x in truth]), around) > 0.5
        is_right = is_near & (np.array([[x.index] for x in truth]) == found.classes)
        return len(truth), int(is_right.any(1).sum()), int(is_near.any(1).sum())

    def describe(self, sample: Sample, outputs: Outputs) -> Iterator[str]:
        found, photo = self.detections(outputs, input_size(sample.arrays[0])), sample.photo
        boxes = (found.boxes - photo.offset * 2) / (photo.scale * 2) if photo else found.boxes
        for i in range(min(len(found), _MOST_LISTED)):
            place = "{:.0f}, {:.0f} to {:.0f}, {:.0f}".format(*boxes[i])
            turn = "" if found.angles is None else f", turned by {np.degrees(found.angles[i]):.0f}°"
            name = class_name(self.names, found.classes[i])
            yield f"{name} {found.scores[i]:.2f} at {place}{turn}"
        if len(found) > _MOST_LISTED:
            yield f"and {len(found) - _MOST_LISTED} more boxes"

    def detections(self, outputs: Outputs, size: Size) -> Detections:
        return suppress(self.decoder.candidates(outputs, size).above(self.min_score), self.nms_iou)

    def energies(self, sample: Sample, expected: Outputs, actual: Outputs) -> tuple[Array, Array]:
        """The signal and the noise in each of the `decoded` parts.

        An output's own SQNR counts the empty places as much as the objects, and a box's place in
        the photo as much as its fit. Here each box counts by its score, and against its size.
        """
        size = input_size(sample.arrays[0])
        a, b = (self.decoder.candidates(outputs, size) for outputs in (expected, actual))
        is_final = isinstance(self.decoder, UserDecoder) and self.decoder.is_final
        if is_final or a.scores.shape != b.scores.shape:  # The rows are not the same candidates.
            return np.zeros(len(self.decoded)), np.zeros(len(self.decoded))
        weights = np.square(a.scores.max(1, initial=0), dtype=np.float64)
        sides = np.maximum(a.boxes[:, 2:] - a.boxes[:, :2], 1)
        moved = np.square((b.boxes - a.boxes) / np.tile(sides, 2)).mean(1)
        signal, noise = (
            np.square(x, dtype=np.float64).sum() for x in (a.scores, b.scores - a.scores)
        )
        parts = [(signal, noise), (weights.sum(), weights @ moved)]
        if masks := self._likely_masks(expected, size):
            parts.append(masks.energies(actual, b))
        signals, noises = np.transpose(parts)
        return signals, noises

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Found:
        size = input_size(sample.arrays[0])
        a, b = self.detections(expected, size), self.detections(actual, size)
        pairs, against_float, against_labels = match(a, b), None, None
        if thorough and coco.is_installed():
            ranked = self._ranked(actual, size, each_class=False)
            against_float = coco.objects(a), coco.objects(ranked)
        if self.labels and (truth := self.labels.of(sample)) is not None:
            shapes = self._shapes(a, expected, size)
            mask_size = shapes.shape[1:] if shapes is not None and self._has_masks else size
            ours, theirs = (self._objects(x, size) for x in (expected, actual))
            against_labels = coco.truths(truth, self.kind, size, mask_size), ours, theirs
        similarities = self._similarities(a, b, pairs, (expected, actual), size)
        lost, added = len(a) - len(pairs), len(b) - len(pairs)
        moved = sum(abs(float(a.scores[i] - b.scores[j])) for i, j in pairs)
        difference = lost + added + moved + sum(1 - x for x in similarities)
        near = self._near_misses(a, lost, actual, size), self._near_misses(b, added, expected, size)
        first, second = (x.scores.astype(np.float64) - self.min_score for x in (a, b))
        margins = first.sum(), second.sum(), sum(min(first[i], second[j]) for i, j in pairs)
        counts = len(pairs), lost, added, near, margins
        return _Found(difference, *counts, similarities, against_float, against_labels)

    def loss(self, records: Sequence[_Found]) -> float | None:
        if not any(x.kept + x.lost for x in records):
            return None
        # A mean over all thresholds is steady, and so needs less of a margin than other measures.
        steady = loss_share(_over_thresholds(records)) * _STEADINESS
        return max(steady, loss_share(self._of_shapes(records)))

    def _of_shapes(self, records: Sequence[_Found]) -> list[Measure]:
        if not (similarities := [x for record in records for x in record.similarities]):
            return []
        is_mask = self.kind == "segm"
        name, limits = ("mask IoU", (95, 85)) if is_mask else ("keypoint similarity", (97, 90))
        return [measure(name, mean_percentage(similarities), limits, detail="of those kept")]

    def _near_misses(self, own: Detections, missed: int, others: Outputs, size: Size) -> int:
        if not missed:
            return 0
        least = max(self.min_score - _NEAR_SCORE, self.min_score / 2)
        faint = suppress(self.decoder.candidates(others, size).above(least), self.nms_iou)
        return max(missed - (len(own) - len(match(own, faint))), 0)

    def _ranked(self, outputs: Outputs, size: Size, each_class: bool) -> Detections:
        least = min(_RANKED_SCORE, self.min_score)
        return suppress(
            self.decoder.candidates(outputs, size).above(least, each_class), self.nms_iou
        )

    def _objects(self, outputs: Outputs, size: Size) -> coco.Objects:
        ranked = self._ranked(outputs, size, each_class=True)
        return coco.objects(ranked, self.kind, self._shapes(ranked, outputs, size), size)

    def _shapes(self, found: Detections, outputs: Outputs, size: Size) -> Array | None:
        """The mask, the keypoints or the turned corners of each box."""
        if not isinstance(layout := self.decoder, Layout):
            return None
        if layout.is_oriented:
            return found.corners()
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
        if first is None or second is None or a.angles is not None:
            return []
        if self.kind == "keypoints":
            return [keypoint_similarity(first[i], second[j], a.boxes[i]) for i, j in pairs]
        counts = (((first[i] & second[j]).sum(), (first[i] | second[j]).sum()) for i, j in pairs)
        return [float(shared / joined) if joined else 1.0 for shared, joined in counts]

    def measures(self, records: Sequence[_Found], thorough: bool) -> list[Measure]:
        found = self._by_labels([x.against_labels for x in records if x.against_labels], thorough)
        counts = self.boxes(records)
        kept, lost, added = counts["kept"], counts["lost"], counts["added"]
        # Noise moves as many boxes up across the threshold as down. A surplus is a real change.
        down, up = np.sum([record.near_misses for record in records], 0).tolist()
        chance = int(2 * math.sqrt(down + up))
        near = min(down, up + chance), min(up, down + chance)
        if kept + lost:
            detail = f"{kept} of {kept + lost} above a score of {self.min_score:g}; {lost} lost"
            found.append(_counted("boxes kept", kept, lost, near[0], _KEPT, detail))
        if kept + added:
            name, detail = "boxes that float has too", f"{added} added"
            found.append(_counted(name, kept, added, near[1], _SHARED, detail))
        found += _over_thresholds(records)[:1] if kept + lost >= _FEW_BOXES else []
        found += self._of_shapes(records)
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
        prefix = "oriented " if self.kind == "segm" and not self._has_masks else prefix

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
        if shapes is not None and self._has_masks:
            photo = with_masks(photo, list(shapes), found.classes.tolist())
        photo, zoom = with_boxes(photo, found, self.names)
        if shapes is not None and self.kind == "keypoints":
            with_keypoints(photo, shapes, zoom)
        return photo, "1 box" if len(found) == 1 else f"{len(found)} boxes"

    def draw_each(
        self, photo: Image.Image, results: Sequence[Outputs]
    ) -> list[tuple[Image.Image, str]]:
        floats, (picture, caption) = super().draw_each(photo, results)
        a, b = (self.detections(x, (photo.height, photo.width)) for x in results)
        pairs = match(a, b)
        lost = a.take(np.setdiff1d(range(len(a)), [i for i, _ in pairs]).astype(int))
        mark_lost(picture, lost, self.names, picture.width / photo.width)
        changes = {"lost": len(lost), "added": len(b) - len(pairs)}
        notes = [f"{count} {name}" for name, count in changes.items() if count]
        return [floats, (picture, ", ".join([caption, *notes]))]
