"""The float ncnn model, with the proof that it computes what the user's model does."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from .._data.conditions import first_unmet, require_met
from .._data.extremes import Extremes
from .._data.fitting import Sample
from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import Shape, common_shape, format_shape
from .._runtime.engine import Feed, Net, WorkerPool
from .float_model import FloatModel
from .parts import Parts

_LARGE_BYTES = 2**25
CHECKED_SAMPLES = 4
# Most correct conversions reach far more in every part, as `nox -s zoo` shows.
_LEAST_SQNR_DB = 60.0
# Down to this, a model passes whose own result changes nearly as much when its input is nudged by
# as little as float32 rounds.
_LEAST_UNSTABLE_DB, _NUDGE, _NEARLY = 40.0, 1e-6, 100
# ONNX Runtime's sigmoid errs by about 1e-7, which is all that an empty heat map holds. And a small
# channel may be the difference of values as large as the others in its branch.
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 1e-6, 1e-5
_HELD_BYTES = 2**27  # Of the reference's outputs, before they are compared.
_MOST_TRIES = 64  # To find a sample on which an output is not negligible.


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The user's model, which the float one is held to, and what to say if they differ.

    Attributes:
        advice: Given the sample on which they do.
        inputs: Their names.
        fixed: By position, the one value of each input that was taken for a constant.
        output_shapes: With None for each dynamic axis, where those are known.
    """

    title: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Callable[[Sample], Sequence[Array]]
    unload: Callable[[], None]
    blame: str
    advice: Callable[[Sample], str]
    fixed: Mapping[int, Array] = field(default_factory=dict)
    output_shapes: Sequence[Shape] = ()


class FloatCheck:
    """Compares each part of each output, with dirty memory, and raises where one differs.

    Attributes:
        checked: How many samples have been compared.
        worst_sqnr_db: The least SQNR of any part on any of them.
        unproven: The outputs that were too close to zero on all of them to tell anything.
        output_shapes: As the reference gave them, with None where they varied.
        extremes: Of the samples that it has watched, those with the most extreme values.
    """

    def __init__(
        self,
        model: FloatModel,
        net: Net,
        reference: Reference,
        samples: Sequence[Sample],
        first: Sequence[Array],
    ) -> None:
        """`first` is what the reference gave on the first of the samples."""
        self._model, self._net, self.reference = model, net, reference
        self.checked, self.worst_sqnr_db = 0, math.inf
        self.unproven = set(reference.outputs)
        blobs = (port.blob for port in model.outputs)
        self.output_shapes = dict(zip(blobs, reference.output_shapes, strict=False))
        self.extremes = Extremes()
        self._names: set[str] = set()
        self._sizes: set[object] = set()
        wanted = [first]
        at_once = max(_HELD_BYTES // max(sum(x.nbytes for x in wanted[0]), 1), 1)
        samples, later = samples[:at_once], samples[at_once:]
        wanted += map(reference.run, samples[1:])
        reference.unload()  # To make room. It is seldom needed again.
        self._live_share = model.live_bytes / samples[0].nbytes
        net.engine.allowance.count_activations(
            int(self._live_share * max(x.nbytes for x in samples))
        )
        runs = list(net.engine.map(lambda x: model.run(net, x, dirty=True), samples))
        expected = list(map(self._as_in_ncnn, samples, wanted, runs))
        alike = [y for x, y in zip(samples, expected, strict=True) if x.shapes == samples[0].shapes]
        self.parts = Parts(model, net, samples[0], alike)
        for results in zip(samples, expected, runs, strict=True):
            self._compare(*results)
        del wanted, runs, expected, alike
        for sample in later:
            self._check(sample)
        reference.unload()

    def watching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Check each new size as it comes, and at the end the samples with extreme values."""
        for sample in samples:
            require_met(self._model.conditions, sample, self.reference.inputs)
            needs_proof = self.unproven and self.checked < _MOST_TRIES
            if needs_proof or self._size_of(sample) not in self._sizes:
                self._check(sample)
            self.extremes.see(sample)
            yield sample
        for sample in self.extremes:
            if sample.name not in self._names:
                self._check(sample)

    def expected(self, sample: Sample, like: Feed) -> Feed:
        """The outputs of the user's own model, as blobs in the shapes of those that are `like`."""
        return self._as_in_ncnn(sample, self.reference.run(sample), like)

    def blame_non_finite(self, sample: Sample, blob: str) -> NoReturn:
        """Raise for a blob that is not finite. The user's model is run before it is blamed."""
        self._check(sample)
        self._model.blame_non_finite(self._net, sample, blob)

    def _size_of(self, sample: Sample) -> object:
        """A decoder's samples have every length, so one of each order of size is checked."""
        decoder = self._model.decoder
        return tuple(x.bit_length() for x in decoder.lengths(sample)) if decoder else sample.shapes

    def _check(self, sample: Sample) -> None:
        self._net.engine.allowance.count_activations(int(self._live_share * sample.nbytes))
        wanted = self.reference.run(sample)
        actual = self._model.run(self._net, sample, dirty=True)
        self._compare(sample, self._as_in_ncnn(sample, wanted, actual), actual)

    def _as_in_ncnn(self, sample: Sample, wanted: Sequence[Array], actual: Feed) -> Feed:
        """The reference's outputs by blob, in the shapes of the `actual` ones."""
        model, blobs = self._model, {}
        for name, port, expected in zip(self.reference.outputs, model.outputs, wanted, strict=True):
            if not np.isfinite(expected).all():
                model.blame_non_finite(self._net, sample, port.blob)
            shape = port.from_ncnn(actual[port.blob], expected.shape).shape
            if shape != expected.shape:
                shapes = f"{format_shape(shape)} for {format_shape(expected.shape)}"
                raise self._mismatch(sample, f"{name!r} has the shape {shapes}")
            blobs[port.blob] = port.to_ncnn(expected).reshape(actual[port.blob].shape)
            known = self.output_shapes.get(port.blob, shape)
            self.output_shapes[port.blob] = common_shape(known, shape)
        return blobs

    def _compare(self, sample: Sample, expected: Feed, actual: Feed) -> None:
        for name, port in zip(self.reference.outputs, self._model.outputs, strict=True):
            blob, parts = port.blob, self.parts.of[port.blob]
            with np.errstate(all="ignore"):
                signals, noises, counts = (
                    self.parts.energies(sample, blob, x)
                    for x in (expected[blob], actual[blob] - expected[blob], _ones(actual[blob]))
                )
                figures = np.nan_to_num(10 * np.log10(signals / noises), nan=-200, neginf=-200)
            branches = [part.branch for part in parts]
            power = np.bincount(branches, signals) / np.maximum(np.bincount(branches, counts), 1)
            floors = counts * np.maximum(_NEGLIGIBLE**2, _NEGLIGIBLE_SHARE**2 * power[branches])
            for index, figure in enumerate(figures.tolist()):
                if figure < _LEAST_SQNR_DB and noises[index] <= floors[index]:
                    continue
                if figure < _LEAST_SQNR_DB and not (
                    figure >= _LEAST_UNSTABLE_DB
                    and noises[index] <= _NEARLY * self._instability(sample, expected, blob)[index]
                ):
                    where = f", in its part {parts[index].name}," if parts[index].name else ""
                    finding = f"{name!r}{where} has an SQNR of only {figure:.1f} dB"
                    raise self._mismatch(sample, finding)
                self.worst_sqnr_db = min(self.worst_sqnr_db, figure)
                self.unproven.discard(name)
        self._sizes.add(self._size_of(sample))
        self._names.add(sample.name)
        self.checked += 1

    def _instability(self, sample: Sample, expected: Feed, blob: str) -> Array:
        """The noise in each part that nudging the input gives the reference itself."""
        random = np.random.default_rng(0)
        nudged = tuple(
            x * (1 + _NUDGE * random.standard_normal(x.shape, "f")) if x.dtype.kind == "f" else x
            for x in sample.arrays
        )
        wanted = self.reference.run(replace(sample, arrays=nudged))
        moved = self._as_in_ncnn(sample, wanted, expected)
        return self.parts.energies(sample, blob, moved[blob] - expected[blob])

    def _mismatch(self, sample: Sample, finding: str) -> QuantizeError:
        reference = self.reference
        return QuantizeError(
            f"{reference.blame}: on {sample.name}, the float output {finding} against "
            f"{reference.title}. {reference.advice(sample)}"
        )


def _ones(like: Array) -> Array:
    return np.broadcast_to(np.float32(1), like.shape)


@dataclass(frozen=True)
class Conversion:
    """A converted model, loaded and checked.

    Attributes:
        input_shapes: What the ncnn model takes, with None where an axis stayed dynamic.
        baseline: The user's float model, where `model` has rounded weights or clips of its own.
    """

    model: FloatModel
    net: Net
    input_shapes: Sequence[Shape]
    check: FloatCheck
    baseline: "Conversion | None" = None

    @property
    def floats(self) -> "Conversion":
        """What the int8 model is compared with."""
        return self.baseline or self

    def make_room(self) -> None:
        """Free a large float model before a second copy is loaded, to be timed or to judge by."""
        if self.model.param.with_suffix(".bin").stat().st_size > _LARGE_BYTES:
            self.net.unload()
            self.net.engine.trim()

    def named(self, outputs: Feed) -> dict[str, Array]:
        """The outputs with the names and shapes that they have in the user's model."""
        pairs = zip(self.check.reference.outputs, self.model.outputs, strict=True)
        shapes = self.check.output_shapes
        return {name: port.from_ncnn(outputs[port.blob], shapes[port.blob]) for name, port in pairs}


def prove(
    engine: WorkerPool,
    model: FloatModel,
    reference: Reference,
    input_shapes: Sequence[Shape],
    samples: Sequence[Sample],
) -> Conversion:
    """Load the written `model`, and raise unless it computes what the `reference` does."""
    first = reference.run(samples[0])  # It refuses a sample on which ncnn might crash.
    for sample in samples:
        if first_unmet(model.conditions, sample.arrays):
            reference.run(sample)  # If that fails too, the sample is at fault.
            require_met(model.conditions, sample, reference.inputs)
    model = model.measured(net := model.load(engine), samples[0])
    return Conversion(model, net, input_shapes, FloatCheck(model, net, reference, samples, first))
