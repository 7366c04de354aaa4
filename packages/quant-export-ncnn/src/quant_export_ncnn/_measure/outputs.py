"""Measure an int8 model's outputs in real ncnn against the float ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._frontends.frontend import Run
from .._model.conversion import Conversion
from .._model.parallel import each
from .._model.sqnr import Meter
from .._ncnn.graph import Array
from .._runtime.engine import Net


@dataclass
class OutputScore:
    """Attributes:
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
            a, b = (x.ravel().astype(np.float64) for x in (expected, actual))
            lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
            score.matches.append(bool(a.argmax() == b.argmax()))
            score.cosines.append(float(a @ b) / lengths if lengths else float((a == b).all()))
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


def total(scores: Iterable[dict[str, OutputScore]]) -> dict[str, OutputScore]:
    totals: dict[str, OutputScore] = {}
    for by_blob in scores:
        for blob, score in by_blob.items():
            totals.setdefault(blob, OutputScore()).absorb(score)
    return totals


def score_outputs(
    conversion: Conversion, int8: Net, samples: Iterable[Sample], simulation: Run | None = None
) -> dict[str, OutputScore]:
    """By output blob. The int8 model runs with dirty memory."""
    model = conversion.model

    def score(sample: Sample) -> dict[str, OutputScore]:
        expected, actual = model.run(conversion.net, sample), model.run(int8, sample, dirty=True)
        for blob in expected:
            if not np.isfinite(expected[blob]).all():
                model.blame_non_finite(conversion.net, sample, blob)
            if actual[blob].shape != expected[blob].shape or not np.isfinite(actual[blob]).all():
                raise QuantizeError(
                    f"On {sample.name} the int8 model's output {blob} has NaN, infinity or another "
                    "shape than in float. Use --keep-float on the layers before any division, "
                    "logarithm or root."
                )
        scores = {blob: OutputScore.of(expected[blob], actual[blob]) for blob in expected}
        simulated = simulation(sample) if simulation else ()
        for port, wanted in zip(model.outputs, simulated, strict=False):
            scores[port.blob].simulated.add(wanted, port.from_ncnn(actual[port.blob], wanted.shape))
        return scores

    return total(each(int8.engine, score, samples))
