"""The task of choosing one class, and the share of samples on which int8 chooses another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import EXPECTED_AGREEMENT, Measure
from .drawing import class_name
from .labels import ClassLabels
from .statistics import Estimate, cosine_similarity, labelled_measure, measure, percentage
from .task import Outputs, Task

_RIVALS = 4  # The classes after the best, which noise could lift above it.
_NEAR_SHARE = 0.2  # Of the samples, those with the least margins tell how many lie near a tie.
_MOST_TRUST = 8  # As how many observed flips the estimate from the margins may count.


class _Choice(NamedTuple):
    """A classifier's record of one sample.

    Attributes:
        margins: By how much float's best logit leads each rival.
        changes: What int8 adds to each of those.
    """

    difference: float
    expected: int
    actual: int
    label: int | None
    margins: Array
    changes: Array


def is_softmax(scores: Array, axis: int = -1) -> bool:
    return bool(scores.min() >= 0 and np.abs(scores.sum(axis) - 1).max() < 1e-2)


def _leads(scores: Array, *others: Array) -> list[Array]:
    """The lead of the best of `scores` over its rivals, as logits, there and in the `others`."""
    order = np.argsort(-scores.ravel(), kind="stable")[: _RIVALS + 1]
    picked = [x.ravel()[order].astype(np.float64) for x in (scores, *others)]
    if is_softmax(scores.ravel()):
        picked = [np.log(np.maximum(x, 1e-30)) for x in picked]
    return [x[0] - x[1:] for x in picked]


def margins_of(scores: Array) -> Array:
    return _leads(scores)[0]


@dataclass(frozen=True)
class Classify(Task):
    """The task of choosing one class.

    Attributes:
        margins: The float model's on further samples. No scale affects them, so any will do.
    """

    output: str
    names: Sequence[str]
    labels: ClassLabels | None = None
    margins: Sequence[Array] = field(default=(), compare=False)

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Choice:
        a, b = expected[self.output].ravel(), actual[self.output].ravel()
        label, (before, after) = self.labels.of(sample) if self.labels else None, _leads(a, b)
        difference = float(a.argmax() != b.argmax()) + 1 - cosine_similarity(a, b).item()
        return _Choice(difference, int(a.argmax()), int(b.argmax()), label, before, after - before)

    def measures(self, records: Sequence[_Choice], thorough: bool) -> list[Measure]:
        same, count = sum(x.expected == x.actual for x in records), len(records)
        margins = np.array([*self.margins, *(x.margins for x in records)])
        margins = np.unique(margins, axis=0)  # A sample may be among both.
        detail = f"from the margins on {len(margins)} samples and the noise on {count}"
        expected = _flip_rate(records, margins).mapped(lambda share: 100 - 100 * share)
        found = [
            measure("top-1 agreement", percentage(same, count), None, detail=f"{same} of {count}"),
            measure(EXPECTED_AGREEMENT, expected, (97, 90), detail=detail),
        ]
        if known := [x for x in records if x.label is not None]:
            right = np.array([(x.expected == x.label, x.actual == x.label) for x in known], int)
            found.insert(0, _top1(right))
        return found

    def describe(self, sample: Sample, outputs: Outputs) -> Iterator[str]:
        if self.names:
            yield self._caption(outputs)

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str]:
        return photo, self._caption(outputs)

    def _caption(self, outputs: Outputs) -> str:
        scores = outputs[self.output].ravel()
        top = np.argsort(-scores, kind="stable")[:3]
        return ", ".join(f"{class_name(self.names, i)} {scores[i]:.3g}" for i in top)


def _flip_rate(records: Sequence[_Choice], margins: Array) -> Estimate:
    """The share of all samples whose class changes.

    A dozen samples show few flips or none, but they do show the noise, and many more show how often
    a margin is that small. The flips that were seen then correct that estimate.
    """
    flips, count = sum(x.expected != x.actual for x in records), len(records)
    counted = percentage(flips, count).mapped(lambda percent: percent / 100)
    own, changes = np.array([x.margins for x in records]), np.array([x.changes for x in records])
    # What shrinks all margins alike flips nothing.
    gain = max(1 + (own * changes).sum() / max(np.square(own).sum(), 1e-300), 1e-3)
    noise = float(np.sqrt(np.square(changes - (gain - 1) * own).mean())) / gain
    if count < 2 or not margins.size:
        return counted
    # Near a tie the rate grows in step with the noise, so a wider one gives a steadier figure.
    width = max(noise, float(np.quantile(margins[:, 0], _NEAR_SHARE)), 1e-300)
    stays = 0.5 + 0.5 * np.vectorize(math.erf)(margins / width / math.sqrt(2))
    chances = 1 - stays.prod(1)
    rate = max(float(chances.mean()) * noise / width, 1e-9)
    # One flip may be a tie, which any noise would turn, so it takes more to overrule the margins.
    least = (percentage(flips - 1, count).low or 0) / 100 if flips > 1 else 0
    if counted.high and not least <= rate <= counted.high:
        return counted
    supporting = chances.sum() ** 2 / max(np.square(chances).sum(), 1e-300)
    trust = min(1 / (1 / max(supporting, 1) + 1 / count), _MOST_TRUST)
    rate, spread = (trust + flips) / (trust / rate + count), 1.96 / math.sqrt(trust + flips)
    return Estimate(rate, rate * math.exp(-spread), min(rate * math.exp(spread), 1))


def _top1(right: Array) -> Measure:
    """Top-1 by the labels. Only the samples on which just one model is right tell them apart."""
    count, change = len(right), right[:, 0] - right[:, 1]
    # One such sample more each way keeps the interval honest where there are none.
    half = 196 * math.sqrt(np.abs(change).sum() + 2) / count
    drop = 100 * float(change.mean())
    of_float, detail = 100 * float(right[:, 0].mean()), f"{count} labelled photos"
    return labelled_measure("top-1", of_float, Estimate(drop, drop - half, drop + half), detail)
