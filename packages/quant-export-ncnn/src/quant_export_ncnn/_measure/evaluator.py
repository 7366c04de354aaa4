"""Where plans are tried: in real ncnn, on samples that they were not fitted to."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .._data.fitting import Sample
from .._data.shelf import Shelf
from .._int8.lower import lower
from .._int8.plan import Plan
from .._model.conversion import Conversion
from .._model.parallel import each
from .._ncnn.graph import Array
from .._runtime.engine import Feed

R = TypeVar("R")


class Evaluator:
    def __init__(self, conversion: Conversion, samples: Sequence[Sample], shelf: Shelf) -> None:
        self.conversion, self.samples = conversion, samples
        model, self._engine = conversion.model, conversion.net.engine
        self._expected, self._signals = [], dict.fromkeys(model.output_blobs, 0.0)
        for outputs in self._engine.map(lambda x: model.run(conversion.net, x), samples):
            self._expected.append(shelf.put(outputs))
            self._signals = {k: total + _energy(outputs[k]) for k, total in self._signals.items()}

    def compared(self, plan: Plan, compare: Callable[[Feed, Feed], R]) -> list[R]:
        """For each sample, what `compare` makes of the float and the int8 outputs."""
        model = self.conversion.model

        def run(index: int) -> R:
            return compare(self._expected[index](), model.run(net, self.samples[index]))

        with model.load_variant(self._engine, lower(model.graph, plan), "a trial") as net:
            return list(each(self._engine, run, range(len(self.samples))))

    def noise(self, expected: Feed, actual: Feed) -> float:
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
        return float(-10 * np.log10(sum(self.compared(plan, self.noise)) + 1e-30))


def _energy(values: Array) -> float:
    return float(np.einsum("i,i", values.ravel(), values.ravel(), dtype=np.float64))
