"""Measure the written int8 files in real ncnn against the float ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._frontends.onnx.reference import Reference
from .._model.float_model import FloatModel
from .._model.sqnr import Meter, one_torch_thread
from .._ncnn.graph import Array
from .._ncnn.ports import Shape, common_shape
from .._runtime.engine import Feed, Net


@dataclass
class OutputScore:
    meter: Meter = field(default_factory=Meter)
    simulated: Meter = field(default_factory=Meter)  # Against the Q/DQ model.
    samples: int = 0
    shape: Shape = ()
    _same_choice: int = 0
    _always_scores: bool = True

    def update(self, expected: Array, actual: Array) -> None:
        self.meter.add(expected, actual)
        self.shape = common_shape(self.shape or expected.shape, expected.shape)
        self.samples += 1
        self._same_choice += int(expected.argmax() == actual.argmax())
        self._always_scores &= expected.squeeze().ndim == 1

    @property
    def agreement(self) -> float | None:
        """How often, in percent, the greatest value is in the same place. For vectors only."""
        return 100 * self._same_choice / self.samples if self._always_scores else None


def score_outputs(
    model: FloatModel,
    float_net: Net,
    int8_net: Net,
    samples: Iterable[Sample],
    simulation: Reference | None,
) -> dict[str, OutputScore]:
    """By output blob."""
    scores = {blob: OutputScore() for blob in model.output_blobs}

    def run(sample: Sample) -> tuple[Feed, Feed, Sequence[Array]]:
        feed = model.feed(sample)
        expected = sample.float_outputs or float_net.run(feed, list(scores), sample.name)
        actual = int8_net.run(feed, list(scores), sample.name)
        for blob in scores:
            if not np.isfinite(expected[blob]).all():
                model.blame_non_finite(float_net, sample, blob)
            if actual[blob].shape != expected[blob].shape or not np.isfinite(actual[blob]).all():
                raise QuantizeError(
                    f"On {sample.name} the int8 model's output {blob} has NaN, infinity or another "
                    "shape than in float. Use --keep-float on the layers before any division, "
                    "logarithm or root."
                )
        return expected, actual, simulation.run(sample) if simulation else ()

    with one_torch_thread():
        for expected, actual, simulated in float_net.runtime.map(run, samples):
            for blob, score in scores.items():
                score.update(expected[blob], actual[blob])
            for port, wanted in zip(model.outputs, simulated, strict=False):
                shipped = port.from_ncnn(actual[port.blob], wanted.shape)
                scores[port.blob].simulated.add(wanted, shipped)
    return scores
