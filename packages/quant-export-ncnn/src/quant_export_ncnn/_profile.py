"""Where the loss and the time are: each layer's int8 form, alone and among the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ._data.fitting import Sample
from ._float_model import FloatModel
from ._meter import Meter, one_torch_thread
from ._ncnn import weighted as w
from ._ncnn.graph import Array, Graph, Layer, side_by_side
from ._report import Histogram
from ._runtime.client import Feed, Net

Replacements = Mapping[str, Sequence[Layer]]
_BINS, _TIMING_ROUNDS = 48, 5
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
        self._weighted = [layer for layer in model.graph if layer.name in model.origins]
        self.layers = {layer.name: Profile() for layer in self._weighted}

    def alone(self, replacements: Replacements) -> None:
        """All but the accumulated error, which depends on the other layers."""
        model, layers = self._model, self._weighted
        if not layers:
            return
        cuts = {x.name: model.cut(x, after=True) for x in layers if x.name in replacements}
        wanted = [b for x in layers for b in (*x.inputs, *x.outputs, *cuts.get(x.name, ()))]
        drawn: dict[str, list[Array]] = {layer.name: [] for layer in layers}
        inputs: dict[str, Array] = {}

        def measure(sample: Sample) -> list[tuple[Profile, Array]]:
            blobs = model.trace(self._net, sample, [*wanted, *model.output_blobs])
            if sample is self._samples[0]:
                inputs.update({blob: blobs[blob] for x in layers for blob in x.inputs})
            return [
                (self._effects(x, blobs, cuts.get(x.name), ints, sample), _outline(x, blobs))
                for x in layers
            ]

        with self._load(side_by_side(layers, replacements), "the int8 layers") as ints:
            with one_torch_thread():
                for found in self._runtime.map(measure, self._samples):
                    for layer, (profile, outline) in zip(layers, found, strict=True):
                        self.layers[layer.name].absorb(profile)
                        drawn[layer.name].append(outline)
            with self._load(side_by_side(layers, {}), "the float layers") as floats:
                for layer in layers:
                    self._time(layer, inputs, [floats, ints][: 1 + (layer.name in replacements)])
        for name, outlines in drawn.items():
            self.layers[name].histogram = _histogram(outlines)

    def _effects(
        self, layer: Layer, blobs: Feed, cut: Sequence[str] | None, ints: Net, sample: Sample
    ) -> Profile:
        model, profile = self._model, Profile(products=_products(layer, blobs[layer.outputs[0]]))
        if cut is None:
            return profile
        where = f"{sample.name}, {model.describe(layer)}"
        results = list(ints.run(*_on_its_own(layer, blobs), where).values())
        if _update(profile.own, blobs[layer.outputs[0]], results[0]):
            state = {blob: blobs[blob] for blob in cut}
            state |= dict(zip(layer.outputs, results, strict=True))
            for blob, y in self._net.run(state, model.output_blobs, where).items():
                _update(profile.effects.setdefault(blob, Meter()), blobs[blob], y)
        return profile

    def _time(self, layer: Layer, blobs: Feed, nets: Sequence[Net]) -> None:
        seconds = self._runtime.time(nets, *_on_its_own(layer, blobs), _TIMING_ROUNDS)
        profile = self.layers[layer.name]
        profile.float_ms = 1000 * seconds[0]
        profile.int8_ms = 1000 * seconds[1] if len(nets) > 1 else None

    def together(self, replacements: Replacements) -> None:
        model, blobs = self._model, [layer.outputs[0] for layer in self._weighted]
        if not blobs:
            return

        def measure(sample: Sample) -> list[Meter]:
            exact, actual = (model.trace(net, sample, blobs) for net in (self._net, ints))
            meters = [Meter() for _ in blobs]
            for meter, blob in zip(meters, blobs, strict=True):
                _update(meter, exact[blob], actual[blob])
            return meters

        graph = model.graph.with_replaced(replacements)
        with self._load(graph, "the unfused int8 model") as ints, one_torch_thread():
            for meters in self._runtime.map(measure, self._samples):
                for profile, meter in zip(self.layers.values(), meters, strict=True):
                    profile.accumulated.absorb(meter)

    def _load(self, graph: Graph, title: str) -> Net:
        return self._model.load_variant(self._runtime, graph, title)


def _on_its_own(layer: Layer, blobs: Feed) -> tuple[Feed, Sequence[str]]:
    """The layer's feed and outputs in a graph from `side_by_side`."""
    own = layer.renamed(f"{layer.name}:")
    return dict(zip(own.inputs, (blobs[blob] for blob in layer.inputs), strict=True)), own.outputs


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
