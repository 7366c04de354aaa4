"""Measure the written int8 files in real ncnn, with dirty memory, against the user's model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .._data.fitting import Sample
from .._data.states import Loop
from .._errors import QuantizeError
from .._frontends.frontend import Run
from .._model.conversion import Conversion
from .._model.parallel import each
from .._ncnn.graph import Array
from .._runtime.engine import Net
from .judge import Judge, Score

_WORST_SAMPLES = 3


@dataclass(frozen=True)
class Verified:
    """The score, and the samples on which the task's results differ most, the worst first."""

    score: Score
    worst_samples: list[Sample]


def as_run_by(conversion: Conversion, net: Net, samples: Iterable[Sample]) -> Iterable[Sample]:
    """The samples, or the frames of a streaming model with the states that `net` gives itself."""

    def run(sample: Sample) -> list[Array]:
        return list(conversion.named(conversion.model.run(net, sample)).values())

    return samples.closed(run) if isinstance(samples, Loop) else samples


def verify(
    judge: Judge, int8: Net, samples: Iterable[Sample], simulation: Run | None = None
) -> Verified:
    model, check = judge.conversion.model, judge.conversion.check

    def measure(sample: Sample) -> tuple[Sample, Score]:
        actual = model.run(int8, sample.with_own_states(), dirty=True)
        expected = check.expected(sample, actual)
        for blob in expected:
            if not np.isfinite(actual[blob]).all():
                if not np.isfinite(model.run(judge.conversion.net, sample)[blob]).all():
                    check.blame_non_finite(sample, blob)
                raise QuantizeError(
                    f"On {sample.name} the int8 model's output {blob} has NaN or infinity. Use "
                    "--keep-float on the layers before any division, logarithm or root."
                )
        score = judge.score(sample, expected, actual, thorough=True)
        for port, wanted in zip(
            model.outputs, simulation(sample) if simulation else (), strict=False
        ):
            shipped = port.from_ncnn(actual[port.blob], wanted.shape)
            score.outputs[port.blob].simulated.add(wanted, shipped)
        return sample, score

    total, worst_samples = None, list[tuple[float, Sample]]()
    for sample, score in each(int8.engine, measure, samples):
        worst_samples += [(record.difference, sample) for record in score.records]
        worst_samples = sorted(worst_samples, key=lambda pair: -pair[0])[:_WORST_SAMPLES]
        if total is None:
            total = score
        else:
            total.absorb(score)
    assert total is not None
    check.reference.unload()
    return Verified(total, [sample for _, sample in worst_samples])
