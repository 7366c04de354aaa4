"""The tasks whose result is one output as it is: classes, embeddings, masks and images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import as_planes
from .._ncnn.graph import Array
from .._report.schema import Measure
from .drawing import class_name, with_masks
from .labels import ClassLabels
from .statistics import Estimate, jackknife, labelled_measure, mean_percentage, measure, percentage
from .task import Outputs


class _Choice(NamedTuple):
    difference: float
    expected: int
    actual: int
    label: int | None


@dataclass(frozen=True)
class Classify:
    output: str
    names: Sequence[str]
    labels: ClassLabels | None = None

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Choice:
        a, b = expected[self.output], actual[self.output]
        label = self.labels.of(sample) if self.labels else None
        difference = (
            float(a.argmax() != b.argmax()) + 1 - cosine_similarity(a.ravel(), b.ravel()).item()
        )
        return _Choice(difference, int(a.argmax()), int(b.argmax()), label)

    def measures(self, records: Sequence[_Choice], thorough: bool) -> list[Measure]:
        same = sum(x.expected == x.actual for x in records)
        agreement = percentage(same, len(records))
        found = [
            measure("top-1 agreement", agreement, (97, 90), detail=f"{same} of {len(records)}")
        ]
        if known := [x for x in records if x.label is not None]:
            right = np.array([(x.expected == x.label, x.actual == x.label) for x in known], int)
            found.insert(0, _top1(right))
        return found

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        scores = outputs[self.output].ravel()
        top = np.argsort(-scores, kind="stable")[:3]
        return photo, ", ".join(f"{class_name(self.names, i)} {scores[i]:.3g}" for i in top)


def _top1(right: Array) -> Measure:
    """Top-1 by the labels. Only the samples on which just one model is right tell them apart."""
    count, change = len(right), right[:, 0] - right[:, 1]
    # One such sample more each way keeps the interval honest where there are none.
    half = 196 * math.sqrt(np.abs(change).sum() + 2) / count
    drop = 100 * float(change.mean())
    of_float, detail = 100 * float(right[:, 0].mean()), f"{count} labelled photos"
    return labelled_measure("top-1", of_float, Estimate(drop, drop - half, drop + half), detail)


class _Share(NamedTuple):
    difference: float


def cosine_similarity(a: Array, b: Array) -> Array:
    """Along the last axis. Two zero vectors are alike."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    cosines: Array = (a * b).sum(-1) / np.maximum(lengths, 1e-300)
    return np.where(lengths > 0, cosines, np.all(a == b, -1))


@dataclass(frozen=True)
class Embed:
    """An output with a vector for each token is judged by the mean of their cosines."""

    output: str

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Share:
        a, b = (np.atleast_1d(x[self.output].squeeze()) for x in (expected, actual))
        return _Share(1 - float(cosine_similarity(a, b).mean()))

    def measures(self, records: Sequence[_Share], thorough: bool) -> list[Measure]:
        cosines = [1 - x.difference for x in records]
        detail = f"{100 * min(cosines):.1f}% at worst"
        return [measure("cosine similarity", mean_percentage(cosines), (99, 95), detail=detail)]

    def draw(self, photo: Image.Image, outputs: Outputs) -> None:
        return None


class _Overlap(NamedTuple):
    difference: float
    shared: Array  # Pixels, by class.
    joined: Array


@dataclass(frozen=True)
class SemanticMask:
    """The task of giving each pixel a class.

    Attributes:
        threshold: For a map of one channel: 0.5 for probabilities, and 0 for logits.
    """

    output: str
    threshold: float
    channels_last: bool

    def _classes(self, outputs: Outputs) -> tuple[Array, int]:
        """Each pixel's, and their number."""
        values = outputs[self.output]
        planes = np.moveaxis(values, -1, -3) if self.channels_last else values
        planes = planes.reshape(-1, *planes.shape[-2:])
        if len(planes) == 1:
            return (planes[0] > self.threshold).astype(np.intp), 2
        return planes.argmax(0), len(planes)

    def record(
        self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool
    ) -> _Overlap:
        (a, count), (b, _) = self._classes(expected), self._classes(actual)
        shared, first, second = (np.bincount(x.ravel(), None, count) for x in (a[a == b], a, b))
        start = int(count == 2)  # A background would flatter the figure.
        return _Overlap(float((a != b).mean()), shared[start:], (first + second - shared)[start:])

    def measures(self, records: Sequence[_Overlap], thorough: bool) -> list[Measure]:
        def mean_iou(some: Sequence[_Overlap]) -> float:
            shared, joined = (np.sum(x, 0) for x in [*zip(*some, strict=True)][1:])
            # Classes of a few stray pixels would decide the mean.
            present = joined > joined.sum() / 1000
            return 100 * float((shared[present] / joined[present]).mean()) if present.any() else 100

        if not any(x.joined.any() for x in records):
            return []
        iou = jackknife(records, mean_iou).mapped(lambda x: min(x, 100))
        return [measure("mask IoU", iou, (95, 85), detail="the mean over classes")]

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        classes = self._classes(outputs)[0]
        found = [index for index in np.unique(classes).tolist() if index]
        masks = [classes == index for index in found]
        return with_masks(photo, masks, found), f"{(classes > 0).mean():.1%} foreground"


@dataclass(frozen=True)
class Restore:
    """The task of making an image from an image.

    Attributes:
        limits: The values of black and white.
    """

    output: str
    limits: tuple[float, float]

    def _pixels(self, outputs: Outputs) -> Array:
        low, high = self.limits
        return ((outputs[self.output] - low) / (high - low)).clip(0, 1)

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Share:
        return _Share(float(np.square(self._pixels(expected) - self._pixels(actual)).mean()))

    def measures(self, records: Sequence[_Share], thorough: bool) -> list[Measure]:
        def psnr(some: Sequence[_Share]) -> float:
            return -10 * math.log10(max(float(np.mean(some)), 1e-20))

        detail = "for pixels of {:g} to {:g}".format(*self.limits)
        found = jackknife(records, psnr)
        return [measure("PSNR", found, (40, 30), unit="dB", detail=detail, drop=None)]

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str] | None:
        planes = as_planes(self._pixels(outputs))
        if planes is None:
            return None
        pixels = np.rint(255 * planes).astype(np.uint8).transpose(1, 2, 0)
        return Image.fromarray(pixels.squeeze(2) if len(planes) == 1 else pixels).convert("RGB"), ""
