"""The float ncnn model, with the proof that it computes what the user's model does."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._ncnn.files import write_graph
from .._ncnn.graph import Array, Graph
from .._ncnn.ports import Shape, common_shape, format_shape
from .._runtime.engine import Feed, Runtime
from .float_model import FloatModel

CHECKED_SAMPLES = 4
# float32 rounding alone leaves about 100 dB, and a wrong layer far less than 40.
_LEAST_SQNR_DB = 40.0
# ONNX Runtime's sigmoid errs by about 1e-7, which is all that an empty heat map holds.
_NEGLIGIBLE = 1e-6
_MOST_TRIES = 64  # To find a sample on which an output is not negligible.


@dataclass(frozen=True, kw_only=True)
class Truth:
    """What the float model is held to, and what to say if it differs."""

    title: str
    outputs: Sequence[str]
    run: Callable[[Sample], Sequence[Array]]
    unload: Callable[[], None]
    blame: str
    advice: str


class Conversion:
    """A converted model, loaded beside its truth.

    Attributes:
        input_shapes: What the ncnn model takes, with None where an axis stayed dynamic.
        checked: How many samples have been compared.
        worst_sqnr_db: The least SQNR of any output on any of them.
        unproven: The outputs that were too close to zero on all of them to tell anything.
        output_shapes: As the truth gave them, with None where they varied.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: FloatModel,
        truth: Truth,
        input_shapes: Sequence[Shape],
        samples: Sequence[Sample],
    ) -> None:
        self.model, self.truth, self.input_shapes = model, truth, input_shapes
        self.net = model.load(runtime)
        self.checked = 0
        self.unproven = set(truth.outputs)
        self.worst_sqnr_db = math.inf
        self.output_shapes: dict[str, Shape] = {}
        self._sizes: set[object] = set()
        self._check(samples, last=True)

    def checking(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Check each new size, since ncnn does not refuse one that the model cannot take."""
        for sample in samples:
            needs_proof = self.unproven and self.checked < _MOST_TRIES
            if needs_proof or sample.shapes not in self._sizes:
                self._check([sample])
            yield sample

    def reweigh(self, graph: Graph, samples: Sequence[Sample], blame: str, advice: str) -> None:
        """Take other weights, which must compute the same."""
        self.net.unload()
        self.model = replace(self.model, graph=graph, param=write_graph(graph, self.model.param))
        self.net = self.model.load(self.net.runtime)
        self.truth = replace(self.truth, blame=blame, advice=advice)
        self._check(samples[:CHECKED_SAMPLES])

    def _check(self, samples: Sequence[Sample], last: bool = False) -> None:
        """If these are likely the `last`, the truth makes room for the float model."""
        model, wanted = self.model, [self.truth.run(sample) for sample in samples]
        if last:
            self.truth.unload()
        runs = self.net.runtime.map(lambda x: model.trace(self.net, x, model.output_blobs), samples)
        for results in zip(samples, wanted, list(runs), strict=True):
            self._compare(*results)

    def _compare(self, sample: Sample, wanted: Sequence[Array], blobs: Feed) -> None:
        from .sqnr import Meter  # As late as can be, since torch may still be loading.

        model = self.model
        for name, port, expected in zip(self.truth.outputs, model.outputs, wanted, strict=True):
            if not np.isfinite(expected).all():
                model.blame_non_finite(self.net, sample, port.blob)
            actual = port.from_ncnn(blobs[port.blob], expected.shape)
            if actual.shape != expected.shape:
                shapes = f"{format_shape(actual.shape)} for {format_shape(expected.shape)}"
                raise self._mismatch(name, sample, f"has the shape {shapes}")
            meter = Meter()
            meter.add(expected, actual)
            if meter.db >= _LEAST_SQNR_DB:
                self.worst_sqnr_db = min(self.worst_sqnr_db, meter.db)
                if meter.signal:
                    self.unproven.discard(name)
            elif not np.allclose(actual, expected, rtol=0, atol=_NEGLIGIBLE):
                raise self._mismatch(name, sample, f"has an SQNR of only {meter.db:.1f} dB")
            known = self.output_shapes.get(port.blob, expected.shape)
            self.output_shapes[port.blob] = common_shape(known, expected.shape)
        self._sizes.add(sample.shapes)
        self.checked += 1

    def _mismatch(self, output: str, sample: Sample, finding: str) -> QuantizeError:
        truth = self.truth
        return QuantizeError(
            f"{truth.blame}: on {sample.name}, the float output {output!r} {finding} against "
            f"{truth.title}. {truth.advice}"
        )
