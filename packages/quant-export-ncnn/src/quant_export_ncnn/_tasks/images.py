"""The tasks whose result is a picture: masks, mattes and images."""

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
from .drawing import with_masks
from .statistics import jackknife, measure
from .task import Outputs, Task


class _Share(NamedTuple):
    difference: float


class _Overlap(NamedTuple):
    difference: float
    shared: Array  # Pixels, by class.
    joined: Array


@dataclass(frozen=True)
class SemanticMask(Task):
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
            # Classes of a few stray pixels would decide the mean. A rare foreground is no such one.
            present = joined > (joined.sum() - joined.max() * (len(joined) > 1)) / 1000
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
class Matte(Task):
    """The task of giving each pixel an opacity, for which the values between 0 and 1 count."""

    output: str

    def record(
        self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool
    ) -> _Overlap:
        a, b = (x[self.output].clip(0, 1) for x in (expected, actual))
        shared, joined = (pick(a, b).sum(dtype=np.float64) for pick in (np.minimum, np.maximum))
        return _Overlap(float(np.abs(a - b).mean()), shared, joined)

    def measures(self, records: Sequence[_Overlap], thorough: bool) -> list[Measure]:
        def soft_iou(some: Sequence[_Overlap]) -> float:
            _, shared, joined = np.sum(some, 0)  # type: ignore[arg-type]
            return float(100 * shared / joined) if joined else 100

        if not any(x.joined for x in records):
            return []
        error = 255 * np.mean([x.difference for x in records])
        iou = jackknife(records, soft_iou).mapped(lambda x: min(x, 100))
        return [measure("soft IoU", iou, (97, 88), detail=f"off by {error:.1f} of 255 on average")]

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        alpha = Image.fromarray((outputs[self.output].squeeze().clip(0, 1) * 255).astype(np.uint8))
        backdrop = Image.new("RGB", photo.size, "lime")
        return Image.composite(photo, backdrop, alpha.resize(photo.size)), ""


@dataclass(frozen=True)
class Restore(Task):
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
