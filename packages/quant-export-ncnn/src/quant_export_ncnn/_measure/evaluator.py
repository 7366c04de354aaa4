"""Where plans are tried: in real ncnn, on samples that they were not fitted to."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np

from .._data.fitting import Sample
from .._data.store import SampleStore
from .._int8.lower import lower
from .._int8.plan import Plan
from .._model.parallel import each
from .._ncnn.graph import Array
from .._runtime.engine import Feed
from .judge import Judge, PartMeter, Score, added
from .verify import as_run_by

R = TypeVar("R")
_LEAST_TRIED = 6


class Evaluator:
    """Keeps the float outputs on some samples, and compares each plan's with them."""

    def __init__(self, judge: Judge, samples: Sequence[Sample], store: SampleStore) -> None:
        self.judge, self.conversion, self.samples = judge, judge.conversion, samples
        model, net = self.conversion.model, self.conversion.net

        def run(sample: Sample) -> tuple[Feed, PartMeter]:
            outputs = model.run(net, sample)
            for blob in (blob for blob, x in outputs.items() if not np.isfinite(x).all()):
                self.conversion.check.blame_non_finite(sample, blob)
            return outputs, judge.meter(sample, outputs, outputs)

        found = [(store.put(outputs), meter) for outputs, meter in net.engine.map(run, samples)]
        self._expected = [fetch for fetch, _ in found]
        self._signals = added(meter for _, meter in found).signals

    def compared(
        self,
        plan: Plan,
        compare: Callable[[Sample, Feed, Feed], R],
        gives_up: Callable[[list[R]], bool] = lambda _: False,
    ) -> list[R]:
        """What `compare` makes of each sample and its float and int8 outputs.

        Only for the first few, if it `gives_up` after those.
        """
        model, engine = self.conversion.model, self.conversion.net.engine

        def run(numbered: tuple[int, Sample]) -> R:
            index, sample = numbered
            actual = model.run(net, sample.with_own_states())
            return compare(sample, self._expected[index](), actual)

        first = max(len(self.samples) // 3, _LEAST_TRIED)
        with model.load_variant(engine, lower(model.graph, plan), "a trial") as net:
            numbered = enumerate(as_run_by(self.conversion, net, self.samples))
            found = list(each(engine, run, islice(numbered, first)))
            return found if gives_up(found) else [*found, *each(engine, run, numbered)]

    def measure(self, plan: Plan) -> PartMeter:
        return added(self.compared(plan, self.judge.meter))

    def score(self, plan: Plan) -> Score:
        [score, *others] = self.compared(plan, partial(self.judge.score, thorough=False))
        for other in others:
            score.absorb(other)
        return score

    def noise(self, sample: Sample, expected: Feed, actual: Feed) -> float:
        """The error in any one sample, as the sum of its shares of each part's signal in these."""
        return float(self.judge.meter(sample, expected, actual).shares(self._signals).sum())

    def projection(self, sample: Sample, outputs: Feed) -> dict[str, Array]:
        """Random weights, by which the outputs' errors add up to the root of `noise` on average."""
        random, parts, task = (
            np.random.default_rng(sample.checksum),
            self.judge.parts,
            self.judge.task,
        )
        signals = self._signals / len(self.samples)
        factors = np.divide(1, np.sqrt(signals), np.zeros(len(signals)), where=signals > 0)
        found, start = {}, 0
        for blob, own in parts.of.items():
            shape, each = outputs[blob].shape, factors[start : (start := start + len(own))]
            signs = 2 * random.integers(0, 2, shape, np.int8) - 1
            found[blob] = signs * each.astype(np.float32)[parts.labels(sample, blob, shape)]
        if task and task.decoded:
            decoded = task.gradients(
                sample, self.conversion.named(outputs), factors[start:], random
            )
            for port, gradients in zip(
                self.conversion.model.outputs, decoded.values(), strict=True
            ):
                found[port.blob] += gradients.reshape(found[port.blob].shape)
        return found
