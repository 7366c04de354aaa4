"""Where plans are tried: in real ncnn, on samples that they were not fitted to."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .._data.fitting import Sample
from .._data.shelf import Shelf
from .._int8.lower import lower
from .._int8.plan import Plan
from .._model.parallel import each
from .._runtime.engine import Feed
from .judge import Judge, PartMeter, added

R = TypeVar("R")


class Evaluator:
    def __init__(self, judge: Judge, samples: Sequence[Sample], shelf: Shelf) -> None:
        self.judge, self.conversion, self.samples = judge, judge.conversion, samples
        model, net = self.conversion.model, self.conversion.net

        def run(sample: Sample) -> tuple[Feed, PartMeter]:
            outputs = model.run(net, sample)
            return outputs, judge.meter(sample, outputs, outputs)

        found = [(shelf.put(outputs), meter) for outputs, meter in net.engine.map(run, samples)]
        self._expected = [fetch for fetch, _ in found]
        self._signals = added(meter for _, meter in found).signals

    def compared(self, plan: Plan, compare: Callable[[Sample, Feed, Feed], R]) -> list[R]:
        """For each sample, what `compare` makes of it and its float and int8 outputs."""
        model, engine = self.conversion.model, self.conversion.net.engine

        def run(index: int) -> R:
            sample = self.samples[index]
            return compare(sample, self._expected[index](), model.run(net, sample))

        with model.load_variant(engine, lower(model.graph, plan), "a trial") as net:
            return list(each(engine, run, range(len(self.samples))))

    def measure(self, plan: Plan) -> PartMeter:
        return added(self.compared(plan, self.judge.meter))

    def noise(self, sample: Sample, expected: Feed, actual: Feed) -> float:
        """In any one sample, as shares of each part's signal in these, added up."""
        return float(self.judge.meter(sample, expected, actual).shares(self._signals).sum())
