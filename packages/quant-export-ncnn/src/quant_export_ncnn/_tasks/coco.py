"""Mean average precision, by COCO's own evaluator."""

import contextlib
import importlib.util
import io
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .._ncnn.graph import Array
from .boxes import BODY_SHARE, MOST_BOXES, Detections, areas, keypoint_sigmas
from .labels import Instance

Kind = Literal["bbox", "segm", "keypoints"]
Objects = list[dict[str, Any]]  # Those of one photo, as COCO's annotations.


def is_installed() -> bool:
    return importlib.util.find_spec("pycocotools") is not None


def _annotation(box: Array, index: int) -> dict[str, Any]:
    left, top, right, bottom = box.tolist()
    bbox, area = [left, top, right - left, bottom - top], float(areas(box[None])[0])
    return {"category_id": index, "bbox": bbox, "area": area, "iscrowd": 0}


def objects(
    found: Detections, kind: Kind = "bbox", shapes: Array | None = None, size: Sequence[int] = ()
) -> Objects:
    """Objects in COCO's form. `shapes` are their masks, keypoints, or corners within `size`."""
    from pycocotools import mask

    rows = zip(found.boxes, found.classes.tolist(), found.scores.tolist(), strict=True)
    entries = [_annotation(box, index) | {"score": score} for box, index, score in rows]
    for entry, shape in zip(entries, () if shapes is None else shapes, strict=False):
        if found.angles is not None:
            [entry["segmentation"]] = mask.frPyObjects([shape.ravel().tolist()], *size)
        elif kind == "segm":
            entry["segmentation"] = mask.encode(np.asfortranarray(shape, np.uint8))
        else:
            entry["keypoints"] = np.column_stack([shape[:, :2], np.ones(len(shape))]).ravel()
    return entries


def truths(
    instances: Sequence[Instance], kind: Kind, size: Sequence[int], mask_size: Sequence[int]
) -> Objects:
    """Masks are drawn at `mask_size`, where the model has its own. Both are height first."""
    from pycocotools import mask

    entries, zoom = [], np.divide(mask_size, size)[::-1]
    for instance in instances:
        entry = _annotation(instance.box, instance.index) | {"iscrowd": int(instance.is_crowd)}
        if kind == "segm":
            outlines = instance.polygons or [instance.box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)]
            parts = mask.frPyObjects([(x * zoom).ravel().tolist() for x in outlines], *mask_size)
            entry["segmentation"] = mask.merge(parts)
        elif kind == "keypoints" and (points := instance.keypoints) is not None:
            entry |= {"keypoints": points.ravel(), "num_keypoints": int((points[:, 2] > 0).sum())}
            entry["area"] *= BODY_SHARE
        entries.append(entry)
    return entries


class MeanAveragePrecision:
    """COCO's mAP.

    With `trapezoids`, precision is integrated as in Ultralytics, where the best is 99.5.
    """

    def __init__(
        self,
        truth: Sequence[Objects],
        found: Sequence[Objects],
        kind: Kind,
        trapezoids: bool = False,
    ) -> None:
        from pycocotools.cocoeval import COCOeval

        classes = sorted({x["category_id"] for photo in truth for x in photo})
        with contextlib.redirect_stdout(io.StringIO()):
            self._eval = COCOeval(_dataset(truth, classes), _dataset(found, classes), kind)
            params = self._eval.params
            params.maxDets, params.areaRng, params.areaRngLbl = [MOST_BOXES], [[0, 1e12]], ["all"]
            if kind == "keypoints":
                count = max(len(x["keypoints"]) for photo in truth for x in photo) // 3
                params.kpt_oks_sigmas = keypoint_sigmas(count)
            self._eval.evaluate()
        self._matches = self._eval.evalImgs
        self._precisions: dict[frozenset[int], Array] = {}
        # What each of the 101 recalls counts for.
        self._weights = np.r_[0.5, np.ones(99), 0] / 100 if trapezoids else np.ones(101) / 101

    def over(self, photos: Sequence[int], thresholds: slice = slice(None)) -> float:
        """The mAP in percent on these photos, over these of the IoU thresholds 0.5, ..., 0.95."""
        if (chosen := frozenset(photos)) not in self._precisions:
            self._eval.evalImgs = [
                x if x and x["image_id"] in chosen else None for x in self._matches
            ]
            with contextlib.redirect_stdout(io.StringIO()):
                self._eval.accumulate()
            self._precisions[chosen] = self._eval.eval["precision"]
        precision = self._precisions[chosen][thresholds]
        areas_under = np.tensordot(self._weights, precision, (0, 1))  # Negative without a truth.
        return 100 * float(present.mean()) if (present := areas_under[areas_under >= 0]).size else 0


def _dataset(photos: Sequence[Objects], classes: Sequence[int]) -> Any:
    from pycocotools.coco import COCO

    pairs = ((index, entry) for index, photo in enumerate(photos) for entry in photo)
    dataset = COCO()
    dataset.dataset = {
        # Sizes are needed only for masks that are not encoded yet.
        "images": [{"id": index, "height": 0, "width": 0} for index in range(len(photos))],
        "categories": [{"id": index} for index in classes],
        "annotations": [{**x, "id": n, "image_id": index} for n, (index, x) in enumerate(pairs, 1)],
    }
    dataset.createIndex()
    return dataset
