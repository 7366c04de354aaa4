"""The figures of one whole output."""

import math
from dataclasses import dataclass, field

from .._model.sqnr import Meter
from .._ncnn.graph import Array
from .._report.schema import reported_db
from .._tasks.statistics import cosine_similarity, sketch, variation

_MOST_SKETCHES = 1024


@dataclass
class OutputScore:
    """The accuracy of one output on some samples.

    Attributes:
        simulated: Against the model with its own quantizers.
        matches: For each sample where the output is a vector, whether its top-1 is float's.
        cosines: For those, the cosine of its angle with float's.
        sketches: Of float's values on the first samples.
    """

    meter: Meter = field(default_factory=Meter)
    simulated: Meter = field(default_factory=Meter)
    samples: int = 0
    matches: list[bool] = field(default_factory=list)
    cosines: list[float] = field(default_factory=list)
    sketches: list[Array] = field(default_factory=list)

    @classmethod
    def of(cls, expected: Array, actual: Array) -> "OutputScore":
        score = cls(Meter().add(expected, actual), samples=1, sketches=[sketch(expected)])
        if expected.squeeze().ndim == 1 and actual.shape == expected.shape:
            a, b = expected.ravel(), actual.ravel()
            score.matches.append(bool(a.argmax() == b.argmax()))
            score.cosines.append(cosine_similarity(a, b).item())
        return score

    def absorb(self, other: "OutputScore") -> None:
        self.meter.absorb(other.meter)
        self.simulated.absorb(other.simulated)
        self.samples += other.samples
        self.matches += other.matches
        self.cosines += other.cosines
        self.sketches += other.sketches[: _MOST_SKETCHES - len(self.sketches)]

    @property
    def variation_db(self) -> float | None:
        """By how much float's variation between samples exceeds the error, if there is any."""
        varied = variation(self.sketches) * self.samples / len(self.sketches)
        if varied <= 1e-12 * self.meter.signal:
            return None
        return reported_db(
            10 * math.log10(varied / self.meter.noise) if self.meter.noise else math.inf
        )

    @property
    def agreement(self) -> float | None:
        """How often, in percent, the greatest value is in the same place. For vectors only."""
        is_vector = len(self.matches) == self.samples
        return 100 * sum(self.matches) / self.samples if is_vector else None
