"""Where plans are tried: in real ncnn, on samples that they were not fitted to."""

from collections.abc import Mapping, Sequence

import numpy as np

from .._data.fitting import Sample
from .._int8.lower import lower
from .._int8.plan import Plan
from .._model.float_model import FloatModel
from .._ncnn.graph import Array, Graph
from .._runtime.engine import Net
from .._support.events import Events

Outputs = Mapping[str, Array]
LEAST_SAMPLES = 4


def split_samples(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to fit to, and the quarter that is set aside."""
    return [x for i, x in enumerate(samples) if i % 4 != 3], list(samples[3::4])


class Bench:
    """Attributes:
    floats: The float model.
    expected: Its outputs on each of the samples that are `judged`.
    """

    def __init__(
        self,
        model: FloatModel,
        floats: Net,
        samples: tuple[Sequence[Sample], Sequence[Sample]],
        events: Events,
    ) -> None:
        self.floats, self.model, self.events = floats, model, events
        self.map = floats.runtime.map
        self.fitting, self.judged = samples
        self.expected = self._run(floats)
        self._signals = {
            blob: sum(_energy(outputs[blob]) for outputs in self.expected)
            for blob in model.output_blobs
        }

    def loaded(self, graph: Graph) -> Net:
        return self.model.load_variant(self.floats.runtime, graph, "a trial")

    def outputs(self, plan: Plan) -> list[Outputs]:
        with self.loaded(lower(self.model.graph, plan)) as net:
            return self._run(net)

    def noise(self, expected: Outputs, actual: Outputs) -> float:
        """In one sample, over the signal in all. Each output counts alike, however small."""
        shares = [
            _energy(actual[blob] - expected[blob]) / signal
            if actual[blob].shape == expected[blob].shape
            else np.inf
            for blob, signal in self._signals.items()
            if signal
        ]
        return float(np.nan_to_num(np.mean(shares or [0]), nan=1e30, posinf=1e30))

    def sqnr(self, plan: Plan) -> float:
        noise = sum(map(self.noise, self.expected, self.outputs(plan)))
        return float(-10 * np.log10(noise + 1e-30))

    def _run(self, net: Net) -> list[Outputs]:
        model = self.model
        return list(
            self.map(lambda x: net.run(model.feed(x), model.output_blobs, x.name), self.judged)
        )


def _energy(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())
