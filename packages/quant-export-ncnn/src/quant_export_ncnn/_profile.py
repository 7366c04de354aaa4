"""Where the loss and the time are: each layer's int8 form, alone and among the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from quant_observers import SqnrMeter

from ._data.fitting import Sample
from ._float_model import FloatModel
from ._ncnn import weighted as w
from ._ncnn.files import write_graph
from ._ncnn.graph import Array, Graph, Layer, side_by_side
from ._report import Histogram
from ._runtime.client import Net, Runtime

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

    own: SqnrMeter = field(default_factory=SqnrMeter)
    effects: dict[str, SqnrMeter] = field(default_factory=dict)
    accumulated: SqnrMeter = field(default_factory=SqnrMeter)
    histogram: Histogram | None = None
    products: int = 0
    float_ms: float | None = None
    int8_ms: float | None = None

    @property
    def effect_db(self) -> float:
        """On the output that suffers most."""
        figures = [meter.db for meter in self.effects.values() if meter.signal]
        return min((-math.inf if math.isnan(x) else x for x in figures), default=math.inf)


class Profiler:
    """Attributes:
    layers: By name, for every layer with weights.
    """

    def __init__(
        self, runtime: Runtime, model: FloatModel, samples: Sequence[Sample], folder: Path
    ) -> None:
        self._runtime, self._model, self._samples, self._folder = runtime, model, samples, folder
        self._weighted = [layer for layer in model.graph if layer.name in model.origins]
        self.layers = {layer.name: Profile() for layer in self._weighted}

    def alone(self, replacements: Replacements) -> None:
        """All but the accumulated error, which depends on the other layers."""
        model, runtime, layers = self._model, self._runtime, self._weighted
        if not layers:
            return
        whole = model.load(runtime)
        floats = self._load(side_by_side(layers, {}), "the float layers")
        ints = self._load(side_by_side(layers, replacements), "the int8 layers")
        cuts = {x.name: model.cut(x, after=True) for x in layers if x.name in replacements}
        wanted = [b for x in layers for b in (*x.inputs, *x.outputs, *cuts.get(x.name, ()))]
        drawn: dict[str, list[Array]] = {layer.name: [] for layer in layers}
        for sample in self._samples:
            blobs = model.trace(whole, sample, [*wanted, *model.output_blobs])
            for layer in layers:
                profile, where = self.layers[layer.name], f"{sample.name}, {model.describe(layer)}"
                own = layer.renamed(f"{layer.name}:")
                feed = dict(zip(own.inputs, (blobs[blob] for blob in layer.inputs), strict=True))
                if layer.type != "Embed":
                    drawn[layer.name].append(_outline(blobs[layer.inputs[0]]))
                if layer.name in replacements:
                    results = list(ints.run(feed, own.outputs, where).values())
                    if _update(profile.own, blobs[layer.outputs[0]], results[0]):
                        state = {blob: blobs[blob] for blob in cuts[layer.name]}
                        state |= dict(zip(layer.outputs, results, strict=True))
                        for blob, y in whole.run(state, model.output_blobs, where).items():
                            _update(profile.effects.setdefault(blob, SqnrMeter()), blobs[blob], y)
                if sample is self._samples[0]:
                    nets = [floats, ints][: 1 + (layer.name in replacements)]
                    times = [
                        1000 * x for x in runtime.time(nets, feed, own.outputs, _TIMING_ROUNDS)
                    ]
                    profile.float_ms, profile.int8_ms = (
                        times[0],
                        times[-1] if len(nets) > 1 else None,
                    )
                    profile.products = _products(layer, blobs[layer.outputs[0]])
        for name, outlines in drawn.items():
            self.layers[name].histogram = _histogram(outlines)
        for net in (whole, floats, ints):
            net.unload()

    def together(self, replacements: Replacements) -> None:
        model = self._model
        if not self._weighted:
            return
        graph = model.graph.with_replaced(replacements)
        whole, ints = model.load(self._runtime), self._load(graph, "the int8 model, unfused")
        blobs = [layer.outputs[0] for layer in self._weighted]
        for sample in self._samples:
            exact, actual = (model.trace(net, sample, blobs) for net in (whole, ints))
            for layer, blob in zip(self._weighted, blobs, strict=True):
                _update(self.layers[layer.name].accumulated, exact[blob], actual[blob])
        whole.unload()
        ints.unload()

    def _load(self, graph: Graph, title: str) -> Net:
        param = self._folder / f"{title.replace(' ', '-')}.param"
        return self._runtime.load_ncnn(write_graph(graph, param), title)


def _update(meter: SqnrMeter, expected: Array, actual: Array) -> bool:
    """Whether the shapes agree. If not, everything counts as lost."""
    fits = actual.shape == expected.shape
    meter.update(torch.tensor(expected), torch.tensor(actual if fits else np.zeros_like(expected)))
    return fits


def _products(layer: Layer, output: Array) -> int:
    weights = sum(x.size for role, x in layer.arrays.items() if role.startswith("weight"))
    channels = layer.integer(0) if layer.type in w.STATIC_INT8 else output.shape[-1]
    return 0 if layer.type == "Embed" else weights * (output.size // channels)


def _outline(x: Array) -> Array:
    """Counts on fine bins, as rows of a value and its count."""
    values = x[np.abs(x) < _MASKED]
    if not values.size:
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
