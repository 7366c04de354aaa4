"""Which task a model is for: as the user says, as its metadata says, or as its outputs show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._data.fitting import Sample
from .._data.preprocess import as_planes, input_size
from .._errors import QuantizeError
from .._frontends.ultralytics import Metadata
from .._ncnn.graph import Array
from .._ncnn.ports import format_shape
from .._options import TaskName, TaskOptions
from .._support.extras import require_extra
from .decoders import Layout, UserDecoder, find_layout
from .detect import Detect
from .label_files import Labels
from .labels import ClassLabels, ObjectLabels
from .simple import Classify, Embed, Restore, SemanticMask
from .stored import settings_of
from .task import Outputs, Task

_MIN_SCORE, _NMS_IOU, _ULTRALYTICS_NMS_IOU = 0.25, 0.45, 0.7
_NEEDS: dict[TaskName, str] = {
    "classify": "a vector of scores",
    "embed": "a vector, or one for each token",
    "image": "an image of 1 or 3 channels",
    "detect": (
        "Ultralytics' or YOLOv5's layout, or one output of boxes and one of scores in 0..1; for "
        "any other, give decode= in Python"
    ),
    "segment": "a map with a channel for each class, or Ultralytics' boxes and prototypes",
    "pose": "Ultralytics' layout, with kpt_shape in the model's metadata",
}


@dataclass(frozen=True)
class Recognized:
    """The task that a model is judged by.

    Attributes:
        assumed: Why it was taken for this task, if the user did not say.
        settings: What `restore` needs to make the task again, if it can be.
    """

    name: TaskName
    task: Task
    assumed: str | None
    settings: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a model's task is recognised from.

    Attributes:
        seen: The float outputs for some samples of the size of `sample`.
        vectors: For each output that is one, whether it holds "scores" or an "embedding".
        own_decoder: The detection layers that the model ends in.
    """

    sample: Sample
    seen: Sequence[Outputs]
    vectors: Mapping[str, str]
    metadata: Metadata | None
    names: Sequence[str]
    own_decoder: UserDecoder | None = None


def recognize(options: TaskOptions, model: Evidence, labels: Labels | None) -> Recognized | None:
    """The model's task, or None where nothing tells, so that only SQNR can judge."""
    name, assumed = (options.task, None) if options.task else _assume(options, model)
    task = _build(name, options, model) if name else None
    if name and task:
        return _finished(name, task, assumed, model, labels)
    if options.task or labels or options.min_score is not None or options.nms_iou is not None:
        shapes = ", ".join(f"{k!r} {format_shape(x.shape)}" for k, x in model.seen[0].items())
        if name:
            raise QuantizeError(f"--task {name} needs {_NEEDS[name]}. The outputs are {shapes}.")
        raise QuantizeError(
            f"The outputs {shapes} do not show what the model is for, which --labels, --min-score "
            "and --nms-iou need. Give --task, or decode= in Python."
        )
    return None


def _assume(options: TaskOptions, model: Evidence) -> tuple[TaskName | None, str | None]:
    if options.decode:
        return "detect", "decode= is given"
    if model.own_decoder:
        return "detect", "the model ends in one of ncnn's detection layers"
    if model.metadata and model.metadata.has_outputs:
        return model.metadata.task, "the model's metadata says so"
    if layout := _layout(model):
        if layout.boxes != layout.scores:
            return "detect", f"{layout.boxes!r} holds boxes and {layout.scores!r} their scores"
        return "segment" if layout.prototypes else "detect", "the output has YOLO's layout"
    [(name, output), *others] = model.seen[0].items()
    if not others and model.vectors.get(name) == "scores":
        return "classify", f"{name!r} is a vector of scores"
    if not others and name in model.vectors:
        return "embed", f"{name!r} is a vector of features"
    given, made = as_planes(model.sample.arrays[0]), as_planes(output)
    if not others and given is not None and made is not None and len(made) == len(given) == 3:
        zoom = made.shape[1] // given.shape[1]
        if made.shape[1:] == (zoom * given.shape[1], zoom * given.shape[2]):
            return "image", f"{name!r} is a colour image like the input"
    return None, None


def _layout(model: Evidence) -> Layout | None:
    if as_planes(model.sample.arrays[0]) is None:
        return None
    metadata, size = model.metadata, input_size(model.sample.arrays[0])
    return find_layout(
        model.seen, size, *((len(metadata.names), metadata.kpt_shape) if metadata else (None, None))
    )


def _build(name: TaskName, options: TaskOptions, model: Evidence) -> Task | None:
    first = model.seen[0]

    def output(fits: Any) -> str | None:
        return next((key for key, x in first.items() if fits(key, x)), None)

    if name == "classify":
        vectors = sorted(model.vectors, key=lambda key: model.vectors[key] != "scores")
        return Classify(vectors[0], model.names) if vectors else None
    if name == "embed":
        found = output(lambda key, _: model.vectors.get(key) == "embedding")
        found = found or output(lambda _, x: x.squeeze().ndim in (1, 2) and x.ndim < 4)
        return Embed(found) if found else None
    if name == "image":
        found = output(lambda _, x: as_planes(x) is not None)
        return Restore(found, _limits([x[found] for x in model.seen])) if found else None
    if task := _detector(name, options, model):
        return task
    if name == "segment" and (found := output(lambda _, x: x.ndim in (3, 4) and x.shape[0] == 1)):
        are_shares = all(0 <= x[found].min() <= x[found].max() <= 1 for x in model.seen)
        is_last = first[found].ndim == 4 and model.sample.arrays[0].shape[-1] in (1, 3)
        return SemanticMask(found, 0.5 * are_shares, is_last)
    return None


def _detector(name: TaskName, options: TaskOptions, model: Evidence) -> Detect | None:
    given = UserDecoder(options.decode) if options.decode else model.own_decoder
    layout = None if given else _layout(model)
    decoder = given or layout
    needed = {"segment": layout and layout.prototypes, "pose": layout and layout.keypoints}
    if decoder is None or not needed.get(name, True):
        return None
    usual_iou = _ULTRALYTICS_NMS_IOU if layout and layout.start == 4 else _NMS_IOU
    usual_score, usual_iou = (0.0, 1.0) if given and given.is_final else (_MIN_SCORE, usual_iou)
    return Detect(
        decoder=decoder,
        min_score=usual_score if options.min_score is None else options.min_score,
        nms_iou=usual_iou if options.nms_iou is None else options.nms_iou,
        names=model.names,
        is_ultralytics=model.metadata is not None,
    )


def _limits(images: Sequence[Array]) -> tuple[float, float]:
    """The usual range of pixels that holds nearly all of the values."""
    low, high = np.quantile(np.concatenate([x.ravel()[::97] for x in images]), [0.01, 0.99])
    usual = ((a, b) for a, b in ((0, 1), (-1, 1), (0, 255)) if a - b / 4 < low and high < 1.25 * b)
    found = next(usual, None)
    return found if found and (found[1] == 1 or high > 16) else (float(low), float(high + 1e-9))


def _finished(
    name: TaskName, task: Task, assumed: str | None, model: Evidence, labels: Labels | None
) -> Recognized:
    settings = settings_of(task)
    if isinstance(labels, ClassLabels) and isinstance(task, Classify):
        count = model.seen[0][task.output].size
        task = replace(task, labels=labels.for_model(count, model.names))
    elif isinstance(labels, ObjectLabels) and isinstance(task, Detect):
        require_extra("coco", "pycocotools", "mAP by the labels")
        _require_shapes(labels, task)
        classes = task.decoder.object_classes if isinstance(task.decoder, Layout) else None
        labels = labels.for_model(classes, model.names)
        task = replace(task, labels=labels)
    elif labels:
        holds = "classes of whole photos" if isinstance(labels, ClassLabels) else "objects"
        raise QuantizeError(
            f"{labels.title} holds {holds}, which cannot score this model as --task {name}. Give "
            "class folders to a classifier, and COCO's or YOLO's labels to a detector."
        )
    return Recognized(name, task, assumed, settings)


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
