"""Makes the task that a model is judged by: the one that the user names, or the assumed one."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .._data.fitting import Sample
from .._data.preprocess import as_planes
from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import format_shape
from .._options import Budget, TaskName, TaskOptions
from .._support.extras import require_extra
from .assuming import Evidence, assume, blank_of
from .classify import Classify, margins_of
from .decoders import Layout, UserDecoder, are_probabilities
from .detect import Detect
from .generate import Generate
from .images import Matte, Restore, SemanticMask
from .label_files import Labels
from .labels import ClassLabels, ObjectLabels
from .pairing import pair_classes, pairings, require_objects_found
from .sequences import ReadText, Sound
from .stored import settings_of
from .task import Outputs, Task
from .vectors import Embed, Regress

_MIN_SCORE, _NMS_IOU, _ULTRALYTICS_NMS_IOU = 0.25, 0.45, 0.7
_CHECKED_CLASSES, _CHECKED_SCENES = 200, 24  # Labelled photos.
_NO_TOKENS = re.compile("mask|position|type|len")
_NEEDS: dict[TaskName, str] = {
    "classify": "a vector of scores",
    "embed": "a vector, or one for each token",
    "image": "an image of 1 or 3 channels",
    "matte": "a map of one channel in 0..1",
    "text": "scores for each step and symbol, with CTC's blank first or last",
    "generate": "logits for each position and token",
    "detect": "a layout that we know; for any other, give --decode file.py:function",
    "segment": "a map with a channel for each class, or Ultralytics' boxes and prototypes",
    "pose": "Ultralytics' layout, with kpt_shape in the model's metadata",
}
Results = Iterable[tuple[Sample, Outputs]]


class FloatResults(Protocol):
    """Runs the float model on more samples, for the tasks that need them."""

    def on_kept(self) -> Results: ...

    def on_photos(self, paths: Sequence[Path]) -> Results: ...


@dataclass(frozen=True)
class Recognized:
    """The task that a model is judged by.

    Attributes:
        assumed: Why it was taken for this task, if the user did not say.
        settings: What `restore` needs to make the task again.
        pairing: How the labels' classes were paired with the model's.
    """

    name: TaskName
    task: Task
    assumed: str | None
    settings: dict[str, Any]
    pairing: str | None = None


def recognize(
    options: TaskOptions, model: Evidence, labels: Labels | None, floats: FloatResults
) -> Recognized | None:
    """The model's task, or None where nothing tells, so that only the general measure judges."""
    name, assumed = (options.task, None) if options.task else _implied(options, model, labels)
    if name and (task := _BUILDERS[name](model, options)):
        found = Recognized(name, task, assumed, settings_of(task))
        if isinstance(task, Classify):
            margins = [margins_of(outputs[task.output]) for _, outputs in floats.on_kept()]
            found = replace(found, task=replace(task, margins=margins))
        return _with_labels(found, model, labels, floats) if labels else found
    if options.task or labels or options.min_score is not None or options.nms_iou is not None:
        shapes = ", ".join(f"{k!r} {format_shape(x.shape)}" for k, x in model.seen[0].items())
        if name:
            raise QuantizeError(f"--task {name} needs {_NEEDS[name]}. The outputs are {shapes}.")
        raise QuantizeError(
            f"The outputs {shapes} do not show what the model is for, which --labels, --min-score "
            "and --nms-iou need. Give --task, or --decode file.py:function."
        )
    return None


def _implied(
    options: TaskOptions, model: Evidence, labels: Labels | None
) -> tuple[TaskName | None, str | None]:
    if options.decode:
        return "detect", "a decoder is given"
    if model.vectors and not model.metadata:
        if isinstance(labels, ClassLabels):
            return "classify", "the labels are classes"
        if isinstance(options, Budget) and options.min_agreement is not None:
            return "classify", "--min-agreement is given"
    return assume(model)


def _first(model: Evidence, fits: Callable[[Array], bool]) -> str | None:
    return next((name for name, x in model.seen[0].items() if fits(x)), None)


def _largest(model: Evidence) -> str:
    return max(model.seen[0], key=lambda name: model.seen[0][name].size)


def _classify(model: Evidence, options: TaskOptions) -> Task | None:
    if not (vectors := sorted(model.vectors, key=lambda key: model.vectors[key] != "scores")):
        return None
    if options.names and len(model.names) != (count := model.seen[0][vectors[0]].size):
        raise QuantizeError(
            f"{options.names} has {len(model.names)} names, and the model has {count} classes. "
            "Give one name a line, for each class."
        )
    return Classify(vectors[0], model.names)


def _embed(model: Evidence, _: TaskOptions) -> Task | None:
    found = _first(model, lambda x: x.ndim < 4 and x.squeeze().ndim == 2 and x.shape[0] == 1)
    named = (name for name, kind in model.vectors.items() if kind == "embedding")
    if not (found := found or next(named, None) or _first(model, lambda x: x.squeeze().ndim < 3)):
        return None
    tokens = len(np.atleast_2d(model.seen[0][found].squeeze()))
    given = enumerate(zip(model.inputs, model.samples[0].arrays, strict=True))
    masks = (index for index, (name, x) in given if "mask" in name.lower() and x.size == tokens > 1)
    return Embed(found, next(masks, None))


def _image(model: Evidence, _: TaskOptions) -> Task | None:
    found = _first(model, lambda x: as_planes(x) is not None)
    return Restore(found, _limits(model.values(found))) if found else None


def _limits(images: Array) -> tuple[float, float]:
    """The usual range of pixels that holds nearly all of the values."""
    low, high = np.quantile(images.ravel()[::97], [0.01, 0.99])
    usual = ((a, b) for a, b in ((0, 1), (-1, 1), (0, 255)) if a - b / 4 < low and high < 1.25 * b)
    found = next(usual, None)
    return found if found and (found[1] == 1 or high > 16) else (float(low), float(high + 1e-9))


def _matte(model: Evidence, _: TaskOptions) -> Task | None:
    found = _first(model, lambda x: x.squeeze().ndim == 2 and are_probabilities(x))
    return Matte(found) if found else None


def _text(model: Evidence, _: TaskOptions) -> Task | None:
    blanks = ((name, blank_of(model.values(name))) for name in model.seen[0])
    return next((ReadText(name, x, model.names) for name, x in blanks if x is not None), None)


def _generate(model: Evidence, _: TaskOptions) -> Task | None:
    found = model.logits or _first(model, lambda x: x.ndim in (2, 3) and x.shape[-1] > 1)
    given = enumerate(zip(model.inputs, model.samples[0].arrays, strict=True))
    ids = (i for i, (name, x) in given if x.dtype.kind in "iu" and not _NO_TOKENS.search(name))
    return Generate(found, next(ids, None)) if found else None


def _detect(model: Evidence, options: TaskOptions) -> Detect | None:
    given = UserDecoder(options.decode) if options.decode else model.own_decoder
    if (decoder := given or model.layout) is None:
        return None
    is_ultralytics = isinstance(decoder, Layout) and decoder.start == 4
    usual_iou = _ULTRALYTICS_NMS_IOU if is_ultralytics else _NMS_IOU
    usual_score, usual_iou = (0.0, 1.0) if given and given.is_final else (_MIN_SCORE, usual_iou)
    return Detect(
        decoder=decoder,
        min_score=usual_score if options.min_score is None else options.min_score,
        nms_iou=usual_iou if options.nms_iou is None else options.nms_iou,
        names=model.names,
        is_ultralytics=bool(model.metadata and model.metadata.ultralytics),
    )


def _pose(model: Evidence, options: TaskOptions) -> Task | None:
    return task if (task := _detect(model, options)) and task.kind == "keypoints" else None


def _segment(model: Evidence, options: TaskOptions) -> Task | None:
    if (task := _detect(model, options)) and task.kind == "segm":
        return task
    if not (found := _first(model, lambda x: x.ndim in (3, 4) and x.shape[0] == 1)):
        return None
    is_last = model.seen[0][found].ndim == 4 and model.samples[0].arrays[0].shape[-1] in (1, 3)
    return SemanticMask(found, 0.5 * are_probabilities(model.values(found)), is_last)


_BUILDERS: dict[TaskName, Callable[[Evidence, TaskOptions], Task | None]] = {
    "classify": _classify,
    "detect": _detect,
    "segment": _segment,
    "pose": _pose,
    "embed": _embed,
    "image": _image,
    "matte": _matte,
    "text": _text,
    "generate": _generate,
    "regress": lambda model, _: Regress(_largest(model)),
    "audio": lambda model, _: Sound(_largest(model)),
}


def _spread(paths: Iterable[Path], most: int) -> list[Path]:
    every = sorted(paths)
    return [every[i * len(every) // min(most, len(every))] for i in range(min(most, len(every)))]


def _with_labels(
    found: Recognized, model: Evidence, labels: Labels, floats: FloatResults
) -> Recognized:
    task = found.task
    if isinstance(labels, ClassLabels) and isinstance(task, Classify):
        ways = pairings(labels.title, labels.names, model.seen[0][task.output].size, model.names)
        results = floats.on_photos(_spread(labels.by_photo, _CHECKED_CLASSES))
        pairs = np.array([(labels.of(sample), x[task.output].argmax()) for sample, x in results])
        indices, how = pair_classes(labels.title, ways, pairs[:, 0], pairs[:, 1])
        return replace(found, task=replace(task, labels=labels.renumbered(indices)), pairing=how)
    if isinstance(labels, ObjectLabels) and isinstance(task, Detect):
        require_extra("coco", "pycocotools", "mAP by the labels")
        _require_shapes(labels, task)
        labels.require_classes_below(count := task.decoder.object_classes)
        how = "by number"
        if labels.names:
            [(indices, how), *_] = pairings(
                labels.title, labels.names, count or len(labels.names), model.names
            )
            labels = labels.renumbered(indices)
        detect = replace(task, labels=labels)
        results = floats.on_photos(_spread(labels.by_photo, _CHECKED_SCENES))
        require_objects_found(labels.title, (detect.objects_found(*x) for x in results))
        return replace(found, task=detect, pairing=how)
    holds = "classes of whole photos" if isinstance(labels, ClassLabels) else "objects"
    raise QuantizeError(
        f"{labels.title} holds {holds}, which cannot score this model as --task {found.name}. Give "
        "class folders to a classifier, and COCO's or YOLO's labels to a detector."
    )


def _require_shapes(labels: ObjectLabels, task: Detect) -> None:
    points = task.decoder.keypoints if isinstance(task.decoder, Layout) else None
    for instance in (x for found in labels.by_photo.values() for x in found):
        if task.kind == "segm" and not instance.polygons and not instance.is_crowd:
            lacks = "a polygon"
        elif points and (instance.keypoints is None or len(instance.keypoints) != points[0]):
            lacks = f"the model's {points[0]} keypoints"
        else:
            continue
        raise QuantizeError(f"{instance.where} lacks {lacks}. Give the labels of this task.")
