"""The figures of one whole output."""

from dataclasses import dataclass, field

from .._model.sqnr import Meter
from .._ncnn.graph import Array
from .._tasks.simple import cosine_similarity


@dataclass
class OutputScore:
    """The accuracy of one output on some samples.

    Attributes:
        simulated: Against the model with its own quantizers.
        matches: For each sample where the output is a vector, whether its top-1 is float's.
        cosines: For those, the cosine of its angle with float's.
    """

    meter: Meter = field(default_factory=Meter)
    simulated: Meter = field(default_factory=Meter)
    samples: int = 0
    matches: list[bool] = field(default_factory=list)
    cosines: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, expected: Array, actual: Array) -> "OutputScore":
        score = cls(Meter().add(expected, actual), samples=1)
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

    @property
    def agreement(self) -> float | None:
        """How often, in percent, the greatest value is in the same place. For vectors only."""
        is_vector = len(self.matches) == self.samples
        return 100 * sum(self.matches) / self.samples if is_vector else None
