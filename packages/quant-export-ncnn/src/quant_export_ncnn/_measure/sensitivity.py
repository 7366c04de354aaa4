"""Where the loss and the time are: each layer's int8 form, alone and among the others."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from .._data.fitting import Sample
from .._model.float_model import FloatModel
from .._model.sqnr import Meter, one_torch_thread
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._report.schema import Histogram
from .._runtime.engine import Feed, Net

_BINS, _WHOLE_ROUNDS = 48, 5
_MASKED = 1e30  # An attention mask, which would stretch a histogram to no purpose.


@dataclass
class Profile:
    """Attributes:
    own: The layer's output in int8, from its float input.
    effects: By output blob, the model's when only this layer is int8.
    accumulated: The layer's output in the int8 model.
    products: How many multiplications it makes, roughly.
    """

    own: Meter = field(default_factory=Meter)
    effects: dict[str, Meter] = field(default_factory=dict)
    accumulated: Meter = field(default_factory=Meter)
    histogram: Histogram | None = None
    products: int = 0
    float_ms: float | None = None
    int8_ms: float | None = None

    def absorb(self, other: "Profile") -> None:
        """Add what another sample showed."""
        self.products = self.products or other.products
        self.own.absorb(other.own)
        for blob, meter in other.effects.items():
            self.effects.setdefault(blob, Meter()).absorb(meter)

    @property
    def effect_db(self) -> float:
        """On the output that suffers most."""
        figures = [meter.db for meter in self.effects.values() if meter.signal]
        return min((-math.inf if math.isnan(x) else x for x in figures), default=math.inf)


class Profiler:
    """Attributes:
    layers: By name, for every layer with weights.
    """

    def __init__(self, model: FloatModel, net: Net, samples: Sequence[Sample]) -> None:
        self._model, self._net, self._runtime, self._samples = model, net, net.runtime, samples
        self._timed = net.runtime.load_ncnn(model.param, "the float model")  # As users load it.
        self._weighted = [layer for layer in model.graph if layer.name in model.origins]
        self.layers = {layer.name: Profile() for layer in self._weighted}

    def alone(self, int8: Net, names: Collection[str]) -> None:
        """Each of the layers with these `names`, as it is in the `unfused` model `int8`."""
        model, layers = self._model, self._weighted
        cuts = {x.name: model.cut(x, after=True) for x in layers if x.name in names}
        wanted = [b for x in layers for b in (*x.inputs, *x.outputs, *cuts.get(x.name, ()))]
        drawn: dict[str, list[Array]] = {layer.name: [] for layer in layers}

        def measure(sample: Sample) -> list[tuple[Profile, Array]]:
            blobs = model.trace(self._net, sample, [*wanted, *model.output_blobs])
            return [
                (self._effects(x, blobs, cuts.get(x.name), int8, sample), _outline(x, blobs))
                for x in layers
            ]

        with one_torch_thread():
            for found in self._runtime.map(measure, self._samples):
                for layer, (profile, outline) in zip(layers, found, strict=True):
                    self.layers[layer.name].absorb(profile)
                    drawn[layer.name].append(outline)
        for name, outlines in drawn.items():
            self.layers[name].histogram = _histogram(outlines)

    def _effects(
        self, layer: Layer, blobs: Feed, cut: Sequence[str] | None, int8: Net, sample: Sample
    ) -> Profile:
        model, profile = self._model, Profile(products=_products(layer, blobs[layer.outputs[0]]))
        if cut is None:
            return profile
        results = model.run_alone(int8, layer, blobs, sample)
        if _update(profile.own, blobs[layer.outputs[0]], results[0]):
            state = {blob: blobs[blob] for blob in cut}
            state |= dict(zip(layer.outputs, results, strict=True))
            where = f"{sample.name}, after {model.describe(layer)}"
            for blob, y in self._net.run(state, model.output_blobs, where).items():
                _update(profile.effects.setdefault(blob, Meter()), blobs[blob], y)
        return profile

    def time(self, int8: Net, names: Collection[str], rounds: int) -> None:
        """Each layer alone, in float and, for those `names`, in `int8`."""
        inputs = [blob for layer in self._weighted for blob in layer.inputs]
        blobs = self._model.trace(self._net, self._samples[0], inputs)
        self._net.unload()  # To make room for the one that is timed.
        self._runtime.trim(spare_first=True)
        for layer, profile in zip(self._weighted, self.layers.values(), strict=True):
            nets = [self._timed, int8][: 1 + (layer.name in names)]
            feed = {blob: blobs[blob] for blob in layer.inputs}
            times = [1000 * x for x in self._runtime.time(nets, feed, layer.outputs, rounds)]
            profile.float_ms, profile.int8_ms = times[0], times[1] if len(nets) > 1 else None

    def time_whole(self, int8: Net) -> list[float]:
        """The seconds that the float model and this one take."""
        feed, outputs = self._model.feed(self._samples[0]), self._model.output_blobs
        return self._runtime.time([self._timed, int8], feed, outputs, _WHOLE_ROUNDS)

    def together(self, int8: Net) -> None:
        """The error that has accumulated at each layer of the `unfused` model `int8`."""
        model, blobs = self._model, [layer.outputs[0] for layer in self._weighted]

        def measure(sample: Sample) -> list[Meter]:
            exact, actual = (model.trace(net, sample, blobs) for net in (self._net, int8))
            meters = [Meter() for _ in blobs]
            for meter, blob in zip(meters, blobs, strict=True):
                _update(meter, exact[blob], actual[blob])
            return meters

        with one_torch_thread():
            for meters in self._runtime.map(measure, self._samples):
                for profile, meter in zip(self.layers.values(), meters, strict=True):
                    profile.accumulated.absorb(meter)


def _update(meter: Meter, expected: Array, actual: Array) -> bool:
    """Whether the shapes agree. If not, everything counts as lost."""
    fits = actual.shape == expected.shape
    meter.add(expected, actual if fits else np.zeros_like(expected))
    return fits


def _products(layer: Layer, output: Array) -> int:
    weights = sum(x.size for role, x in layer.arrays.items() if role.startswith("weight"))
    channels = layer.integer(0) if layer.type in w.STATIC_INT8 else output.shape[-1]
    return 0 if layer.type == "Embed" else weights * (output.size // channels)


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


def _histogram(outlines: list[Array]) -> Histogram | None:
    values, weights = np.concatenate([np.zeros((2, 0)), *outlines], 1)
    if not values.size:
        return None
    counts, edges = np.histogram(values, _BINS, weights=weights)
    return Histogram(low=float(edges[0]), high=float(edges[-1]), counts=[int(x) for x in counts])
