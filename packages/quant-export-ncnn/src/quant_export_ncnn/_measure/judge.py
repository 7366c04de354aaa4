"""The one objective, the SQNR of the worst part of any output, and the task's own measures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._data.fitting import Sample
from .._model.conversion import Conversion
from .._model.parts import Parts
from .._ncnn.graph import Array
from .._runtime.engine import Feed
from .._tasks.task import Record, Task
from .outputs import OutputScore

_SEEN_SAMPLES, _SEEN_BYTES = 8, 2**27
_FAR = 1e30


@dataclass
class PartMeter:
    """The signal and the noise in each part of each output, then in the task's decoded ones."""

    signals: Array
    noises: Array

    def __add__(self, other: "PartMeter") -> "PartMeter":
        return PartMeter(self.signals + other.signals, self.noises + other.noises)

    def shares(self, signals: Array | None = None) -> Array:
        """Noise over these `signals`, or over its own. It is 0 for a part without any."""
        signals = self.signals if signals is None else signals
        shares = np.divide(self.noises, signals, out=np.zeros_like(signals), where=signals > 0)
        return np.nan_to_num(shares, nan=_FAR, posinf=_FAR)

    @property
    def db(self) -> float:
        """The SQNR of the worst part."""
        return decibels(self.shares().max())


def decibels(share: float) -> float:
    return -10 * math.log10(share) if share else math.inf


def added(meters: Iterable[PartMeter]) -> PartMeter:
    [first, *others] = meters
    return sum(others, first)


@dataclass
class Score:
    """The accuracy of a model on some samples.

    Attributes:
        outputs: By blob.
        records: The task's, for each sample.
    """

    parts: PartMeter
    outputs: dict[str, OutputScore]
    records: list[Record] = field(default_factory=list)

    def absorb(self, other: "Score") -> None:
        self.parts += other.parts
        self.records += other.records
        for blob, score in other.outputs.items():
            self.outputs[blob].absorb(score)


@dataclass(frozen=True)
class Judge:
    conversion: Conversion
    parts: Parts
    task: Task | None = None

    def meter(self, sample: Sample, expected: Feed, actual: Feed) -> PartMeter:
        signals, noises = [], []
        for blob, parts in self.parts.of.items():
            if blob in self.conversion.model.side_blobs:
                signals.append(np.zeros(len(parts)))
                noises.append(signals[-1])
                continue
            wanted, got = expected[blob], actual[blob]
            error = got - wanted if got.shape == wanted.shape else wanted
            signals.append(self.parts.energies(sample, blob, wanted))
            noises.append(self.parts.energies(sample, blob, error))
        if self.task and self.task.decoded:
            signal, noise = self.task.energies(
                sample, *map(self.conversion.named, (expected, actual))
            )
            signals, noises = [*signals, signal], [*noises, noise]
        return PartMeter(np.concatenate(signals), np.concatenate(noises))

    def score(self, sample: Sample, expected: Feed, actual: Feed, thorough: bool) -> Score:
        outputs = {blob: OutputScore.of(expected[blob], actual[blob]) for blob in expected}
        score = Score(self.meter(sample, expected, actual), outputs)
        if self.task:
            named = map(self.conversion.named, (expected, actual))
            score.records.append(self.task.record(sample, next(named), next(named), thorough))
        return score


def float_outputs(conversion: Conversion, samples: Sequence[Sample]) -> list[tuple[Sample, Feed]]:
    """A few samples of the size of the first with their outputs, which tell parts and tasks."""

    def run(sample: Sample) -> tuple[Sample, Feed]:
        return sample, conversion.model.run(conversion.net, sample)

    first, outputs = run(samples[0])
    count = min(_SEEN_SAMPLES, _SEEN_BYTES // sum(x.nbytes for x in outputs.values()))
    alike = (sample for sample in samples[1:count] if sample.shapes == first.shapes)
    return [(first, outputs), *conversion.net.engine.map(run, alike)]
