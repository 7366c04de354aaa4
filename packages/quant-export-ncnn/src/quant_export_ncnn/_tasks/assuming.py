"""What a model's outputs say of its task. One is assumed only if they rule the others out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import as_planes, input_size
from .._frontends.metadata import Metadata
from .._ncnn.graph import Array
from .._options import TaskName
from .classify import is_softmax, margins_of
from .decoders import Layout, UserDecoder, are_probabilities, find_layout, is_plausible
from .heads import Heads, find_heads
from .task import Outputs

_SCORE_NAMES = re.compile("logit|prob|score|class|cls|label", re.IGNORECASE)
_NUMBER_NAMES = re.compile("landm|keyp|kpt|coord|angle|yaw|regr|depth", re.IGNORECASE)
_TOKEN_NAMES = re.compile("hidden|emb|feat", re.IGNORECASE)
_IMAGENET = (1000, 1001, 21841, 21843)
_MANY_CLASSES, _FEW_CLASSES = 100, 5
_LEAST_SOUND = 4000  # Samples in a waveform, which no vector of features has.
_THUMBNAIL = 8, 8
_LEAST_SIDE = 32  # Of a detector's input.


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a model's task is recognised from.

    Attributes:
        inputs: The names of the model's inputs.
        seen: The float outputs for the `samples`, which are of one size. States are left out.
        vectors: For each output that is one, whether its name and layer suggest "scores" or an
            "embedding".
        logits: The output with those of the next token, if the model is a decoder with a cache.
        own_decoder: The detection layers that the model ends in.
    """

    inputs: Sequence[str]
    samples: Sequence[Sample]
    seen: Sequence[Outputs]
    vectors: Mapping[str, str]
    metadata: Metadata | None
    names: Sequence[str]
    logits: str | None = None
    own_decoder: UserDecoder | None = None

    def values(self, name: str) -> Array:
        """One output, with the samples along a new first axis."""
        return np.stack([outputs[name] for outputs in self.seen])

    @cached_property
    def layout(self) -> Layout | Heads | None:
        """A detector's, if one gives scores in 0..1 and boxes in the picture."""
        planes = as_planes(self.samples[0].arrays[0])
        if planes is None or min(planes.shape[1:]) < _LEAST_SIDE:
            return None
        known = self.metadata if self.metadata and self.metadata.ultralytics else None
        size = input_size(self.samples[0].arrays[0])
        found = find_layout(self.seen, size, known) or find_heads(self.seen, size)
        is_stated = known is not None and known.has_outputs
        return found if found and (is_stated or is_plausible(found, self.seen, size)) else None


def assume(model: Evidence) -> tuple[TaskName | None, str | None]:
    """The task and the reason, or None for both."""
    if model.logits:
        return "generate", "the model is a decoder with a cache"
    if model.own_decoder:
        return "detect", "the model ends in one of ncnn's detection layers"
    if model.metadata and model.metadata.has_outputs:
        return model.metadata.task, "the model's metadata says so"
    if isinstance(layout := model.layout, Heads):
        return "detect", "the outputs are scores and boxes at several strides"
    if layout and layout.boxes != layout.scores:
        return "detect", f"{layout.boxes!r} holds boxes and {layout.scores!r} their scores"
    if layout:
        whose = "YOLOX" if layout.strides else "YOLO"
        return "segment" if layout.prototypes else "detect", f"the output has {whose}'s layout"
    name, *others = model.seen[0]
    # Encoders of text also give a vector for the whole.
    if _are_tokens(model, name) and all(other in model.vectors for other in others):
        return "embed", f"{name!r} has features for each token"
    return next(_of_one_output(model, name), (None, None)) if not others else (None, None)


def _of_one_output(model: Evidence, name: str) -> Iterator[tuple[TaskName, str]]:
    values = model.values(name)
    if _NUMBER_NAMES.search(name):
        yield "regress", f"of the name {name!r}"
    if _is_waveform(values):
        yield "audio", f"{name!r} is a waveform"
    if model.vectors.get(name) == "embedding":
        yield "embed", f"{name!r} is a vector of features"
    if name in model.vectors and _are_class_scores(model, name):
        yield "classify", f"{name!r} is a vector of scores"
    if blank_of(values) is not None and (
        is_softmax(values) or is_softmax(np.exp(values.clip(max=1)))
    ):
        yield "text", f"{name!r} has probabilities for each step, and many of them are blank"
    if _is_like_the_input(model, name):
        yield "image", f"{name!r} is an image like the input"
    if _is_mask(model, values):
        yield "segment", f"{name!r} has probabilities for each pixel"


def _are_class_scores(model: Evidence, name: str) -> bool:
    rows = model.values(name).reshape(len(model.seen), -1)
    count, takes_photos = rows.shape[1], as_planes(model.samples[0].arrays[0]) is not None
    if is_softmax(rows) or _SCORE_NAMES.search(name) or len(model.names) == count:
        return True
    if takes_photos and count in _IMAGENET:
        return True
    # Coordinates keep their order from sample to sample, and angles have no clear winner.
    if count < _FEW_CLASSES or len({*rows.argmax(1).tolist()}) < min(3, max(len(rows), 2)):
        return False
    if count >= _MANY_CLASSES and rows.var(0).mean() < 0.3 * rows.var():
        return False
    leads = np.array([margins_of(row)[0] for row in rows])
    spreads = np.sort(rows)[:, :-1].std(1)
    return bool(np.median(leads - (0.5 if count >= _MANY_CLASSES else 1.5) * spreads) > 0)


def _are_tokens(model: Evidence, name: str) -> bool:
    output = model.seen[0][name]
    return output.ndim == 3 and len(output) == 1 and bool(_TOKEN_NAMES.search(name))


def blank_of(values: Array) -> int | None:
    """CTC's blank, if the values are samples of scores for each step: the first or last class."""
    steps = values[0].squeeze()
    if steps.ndim != 2 or steps.shape[1] != values.shape[-1] or steps.shape[1] < _FEW_CLASSES:
        return None
    shares = np.bincount(values.argmax(-1).ravel(), None, steps.shape[1]) / values[..., 0].size
    blank = int(shares.argmax())
    return blank if blank in (0, len(shares) - 1) and shares[blank] > 0.2 else None


def _is_waveform(values: Array) -> bool:
    if values.shape[-1] < _LEAST_SOUND or values[0].size > 2 * values.shape[-1]:
        return False
    # Sound swings about zero, and neighbouring values are alike.
    energy, is_smooth = np.square(values).mean(), np.diff(values).var() < values.var()
    return bool(is_smooth and values.mean() ** 2 < energy / 100)


def _is_like_the_input(model: Evidence, name: str) -> bool:
    def thumbnail(array: Array) -> Array | None:
        if (planes := as_planes(array)) is None or min(planes.shape[1:]) < _THUMBNAIL[0]:
            return None
        grey = Image.fromarray(planes.mean(0, dtype=np.float32))
        return np.asarray(grey.resize(_THUMBNAIL, Image.Resampling.BOX))

    given = [thumbnail(sample.arrays[0]) for sample in model.samples]
    made = [thumbnail(outputs[name]) for outputs in model.seen]
    if given[0] is None or made[0] is None:
        return False
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(np.ravel(given), np.ravel(made))[0, 1] > 0.8)  # type: ignore[arg-type]


def _is_mask(model: Evidence, values: Array) -> bool:
    if (given := as_planes(model.samples[0].arrays[0])) is None or values.ndim != 5:
        return False
    is_last = model.samples[0].arrays[0].shape[-1] == len(given)
    planes = np.moveaxis(values, -1, 2) if is_last else values
    zooms = np.divide(given.shape[1:], planes.shape[3:])
    if abs(zooms[0] / zooms[1] - 1) > 0.1 or zooms[0] > 8 or not are_probabilities(values):
        return False
    if planes.shape[2] > 1:
        return is_softmax(planes, 2)
    return bool((np.abs(values - 0.5) > 0.4).mean() > 0.8)  # A depth in 0..1 has all values.
