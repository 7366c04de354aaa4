"""Where the loss is: each layer's int8 form, alone and among the others."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from .._data.fitting import Sample
from .._data.reservoir import within
from .._model.conversion import Conversion
from .._model.parallel import each
from .._model.sqnr import Meter
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._report.schema import Histogram
from .._runtime.engine import Feed, Net
from .._support.events import Events
from .judge import Judge, PartMeter

_FOR_ALL_LAYERS, _LEAST_SHARE = 4, 0.02
_FOR_ALL_BYTES = 2**23
_DEEP = 256  # Each layer takes a run of all those after it, so time grows with the square of this.
_BINS = 48
_MASKED = 1e30  # An attention mask, which would stretch a histogram to no purpose.


@dataclass
class LayerSensitivity:
    """What one layer's int8 form costs in accuracy.

    Attributes:
        macs: How many multiplications it makes, roughly.
        own: The layer's output in int8, from its float input.
        effect: The model's outputs when only this layer is int8.
    """

    macs: int
    outlines: list[Array]
    own: Meter = field(default_factory=Meter)
    effect: PartMeter | None = None

    def absorb(self, other: "LayerSensitivity") -> None:
        """Add what another sample showed."""
        self.outlines += other.outlines
        self.own.absorb(other.own)
        self.effect = self.effect and other.effect and self.effect + other.effect

    @property
    def effect_db(self) -> float:
        """The SQNR of the part that suffers most."""
        return self.effect.db if self.effect else math.inf

    @property
    def histogram(self) -> Histogram | None:
        """The histogram of its input."""
        values, weights = np.concatenate(self.outlines, 1)
        if not values.size:
            return None
        counts, edges = np.histogram(values, _BINS, weights=weights)
        return Histogram(low=float(edges[0]), high=float(edges[-1]), counts=[*map(int, counts)])


def layer_sensitivity(
    judge: Judge, int8: Net, names: Collection[str], samples: Sequence[Sample], events: Events
) -> dict[str, LayerSensitivity]:
    """Measure each layer with weights. Those with these `names` are tried as in `int8`.

    After the first few samples, only the layers that cause a real share of the error go on.
    """
    layers = judge.conversion.model.weighted
    first = within(samples[: _FOR_ALL_LAYERS if len(names) <= _DEEP else 1], _FOR_ALL_BYTES, 2)
    [totals, *others] = _measured(judge, int8, layers, names, events.over(first))
    _absorb(totals, others)
    shares = {name: x.effect.shares() for name, x in totals.items() if x.effect}
    enough = _LEAST_SHARE * np.sum([*shares.values()], 0)
    layers = [x for x in layers if x.name in shares and (shares[x.name] > enough).any()]
    _absorb(totals, _measured(judge, int8, layers, names, events.over(samples[len(first) :])))
    return totals


def _absorb(
    totals: Mapping[str, LayerSensitivity], more: Iterable[Mapping[str, LayerSensitivity]]
) -> None:
    for name, one in (pair for found in more for pair in found.items()):
        totals[name].absorb(one)


def _measured(
    judge: Judge,
    int8: Net,
    layers: Sequence[Layer],
    names: Collection[str],
    samples: Iterable[Sample],
) -> Iterator[dict[str, LayerSensitivity]]:
    model, floats = judge.conversion.model, judge.conversion.net
    cuts = {x.name: model.cut(x, after=True) for x in layers if x.name in names}
    needs = [(*x.inputs, *x.outputs, *cuts.get(x.name, ())) for x in layers]

    def alone(layer: Layer, blobs: Feed, expected: Feed, sample: Sample) -> LayerSensitivity:
        output = blobs[layer.outputs[0]]
        found = LayerSensitivity(_macs(layer, output), [_outline(layer, blobs)])
        if layer.name in cuts:
            results = model.run_alone(int8, layer, blobs, sample)
            found.own.add(output, results[0])
            if results[0].shape == output.shape:
                state = {blob: blobs[blob] for blob in cuts[layer.name]}
                state |= dict(zip(layer.outputs, results, strict=True))
                where = f"{sample.name}, after {model.describe(layer)}"
                outputs = floats.run(state, model.output_blobs, where)
                found.effect = judge.meter(sample, expected, outputs)
        return found

    def measure(sample: Sample) -> dict[str, LayerSensitivity]:
        expected = model.run(floats, sample)
        states = zip(layers, model.states(floats, sample, needs), strict=True)
        return {layer.name: alone(layer, blobs, expected, sample) for layer, blobs in states}

    return each(int8.engine, measure, samples)


def own_errors(
    conversion: Conversion, net: Net, names: Collection[str], samples: Sequence[Sample]
) -> dict[str, Meter]:
    """The error of each of these layers of the `unfused` model `net`, from its float input."""
    model = conversion.model
    layers = [layer for layer in model.graph if layer.name in names]

    def measure(sample: Sample) -> list[Meter]:
        states = model.states(conversion.net, sample, [(*x.inputs, x.outputs[0]) for x in layers])
        return [
            Meter().add(blobs[layer.outputs[0]], model.run_alone(net, layer, blobs, sample)[0])
            for layer, blobs in zip(layers, states, strict=True)
        ]

    return _totals([layer.name for layer in layers], each(net.engine, measure, samples))


def _totals(names: Iterable[str], by_sample: Iterable[Sequence[Meter]]) -> dict[str, Meter]:
    totals = {name: Meter() for name in names}
    for meters in by_sample:
        for total, meter in zip(totals.values(), meters, strict=True):
            total.absorb(meter)
    return totals


def accumulated_error(
    conversion: Conversion, int8: Net, samples: Sequence[Sample]
) -> dict[str, Meter]:
    """The error at the output of each layer with weights, in the `unfused` model `int8`."""
    model = conversion.model
    names = {layer.outputs[0]: layer.name for layer in model.weighted}

    def measure(sample: Sample) -> list[Meter]:
        walks = (
            x.walk(model.feed(sample), list(names), sample.name) for x in (conversion.net, int8)
        )
        return [Meter().add(exact, actual) for (_, exact), (_, actual) in zip(*walks, strict=True)]

    return _totals(names.values(), each(int8.engine, measure, samples))


def _macs(layer: Layer, output: Array) -> int:
    channels = w.outputs(layer) if layer.type in w.STATIC_INT8 else output.shape[-1]
    return 0 if layer.type == "Embed" else w.weight_count(layer) * (output.size // channels)


def _outline(layer: Layer, blobs: Feed) -> Array:
    """Counts of its input on fine bins, as rows of a value and its count."""
    values = blobs[layer.inputs[0]].ravel()
    if not -_MASKED < values.min() <= values.max() < _MASKED:
        values = values[np.abs(values) < _MASKED]
    if layer.type == "Embed" or not values.size:
        return np.zeros((2, 0))
    low, high = float(values.min()), float(values.max())
    bins = 16 * _BINS if low < high else 1
    counts = torch.histc(torch.from_numpy(values), bins, low, high).numpy()
    return np.stack([np.linspace(low, high, len(counts)), counts])
