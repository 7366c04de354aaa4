"""Passes over the samples that fit integers and biases to what the layers are given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from .._data.fitting import Sample
from .._int8.lower import unfused
from .._int8.nearest import round_to_nearest
from .._int8.plan import Int8Layer, Plan
from .._int8.qparams import ActivationQParams
from .._model.conversion import Conversion
from .._model.device import Device
from .._model.parallel import each, observe
from .._ncnn.graph import Array, Graph, Layer, up_to
from .._support.events import Events
from .equalize import Site, find_sites
from .gptq import correct_bias, gptq_round
from .hessian import Hessian, Mean, matrix_bytes

_MATRIX_BYTES, _PASS_BYTES = 2**27 * 3 // 2, 2**29  # For one layer, and for one pass over the data.
_MATRIX_COPIES = 3  # While it is factored.
_TWIN = "int8_"  # Starts the names of an int8 model that shares a graph with the float one.


@dataclass(frozen=True)
class Fitter:
    """Attributes:
    layers: Those with static scales.
        most_widening: As in the plan.
    """

    conversion: Conversion
    layers: Sequence[Layer]
    samples: Sequence[Sample]
    device: Device
    events: Events
    most_widening: float

    def sites(self) -> list[Site]:
        """With what they held."""
        found = find_sites(self.conversion.model.graph, {layer.name for layer in self.layers})
        sites = {site.blob: site for site in found}
        model, net = self.conversion.model, self.conversion.net
        observe(model, net, self.samples, sites, lambda _, blob, x: sites[blob].observe(x))
        return found

    def gptq(self, qparams: Mapping[str, ActivationQParams]) -> dict[str, Int8Layer]:
        """Each of these layers by itself, on the input that it has in the float model."""
        layers = [layer for layer in self.layers if layer.name in qparams]
        # As for a signed input, which a zero point would make of any.
        nearest = partial(round_to_nearest, most_widening=self.most_widening)
        int8 = {layer.name: nearest(layer, qparams[layer.name]) for layer in layers}
        room = min(_PASS_BYTES, self.conversion.net.engine.budget.share // 2)
        for some in _passes(layers, room):
            int8 |= self.device.run(partial(self._gptq_pass, some, int8))
        return int8

    def _gptq_pass(
        self, layers: Sequence[Layer], nearest: Mapping[str, Int8Layer], device: torch.device
    ) -> dict[str, Int8Layer]:
        hessians = {layer.name: Hessian(layer, len(self.samples), device) for layer in layers}
        self._observe(layers, lambda layer, x: hessians[layer.name].update(x))

        def fitted(layer: Layer) -> tuple[str, Int8Layer]:
            return layer.name, gptq_round(layer, nearest[layer.name], hessians.pop(layer.name))

        room = _MATRIX_COPIES * max(map(matrix_bytes, layers))
        return dict(self.events.count(each(self.conversion.net.engine, fitted, layers, room)))

    def corrected_biases(self, int8: Mapping[str, Int8Layer]) -> dict[str, Int8Layer]:
        means = {layer.name: (Mean(layer), Mean(layer)) for layer in self.layers}

        def see(layer: Layer, x: Array) -> None:
            (exact, seen), qparams = means[layer.name], int8[layer.name].qparams
            # What is clipped off a few values must not be spread over all the others.
            exact.update(qparams.clipped(x))
            seen.update(qparams.rounded(x))

        self._observe(self.layers, see)
        return {x.name: correct_bias(x, int8[x.name], means[x.name]) for x in self.layers}

    def sequentially(self, plan: Plan, with_gptq: bool) -> Plan:
        """Each bias, and `with_gptq` each filter, to what the int8 layers before it give."""
        for layer in self.events.count(self.layers):
            refit = with_gptq and matrix_bytes(layer) <= _MATRIX_BYTES
            plan = plan.with_int8(layer, self.device.run(partial(self._refit, layer, plan, refit)))
        return plan

    def _refit(self, layer: Layer, plan: Plan, with_gptq: bool, device: torch.device) -> Int8Layer:
        chosen, means = plan.int8[layer.name], (Mean(layer), Mean(layer))
        hessian = Hessian(layer, len(self.samples), device) if with_gptq else None
        for exact, seen in self._both_inputs(layer, plan):
            means[0].update(exact)
            means[1].update(seen)
            if hessian:
                hessian.update(seen, exact)
        return correct_bias(layer, gptq_round(layer, chosen, hessian) if hessian else chosen, means)

    def _both_inputs(self, layer: Layer, plan: Plan) -> Iterator[tuple[Array, Array]]:
        """For each sample, the layer's clipped float input, and its rounded int8 one."""
        model, engine = self.conversion.model, self.conversion.net.engine
        blob, qparams = layer.inputs[0], plan.int8[layer.name].qparams

        def run(sample: Sample) -> tuple[Array, Array]:
            feed = model.feed(sample)
            feed = {**feed, **{_TWIN + name: x for name, x in feed.items()}}
            blobs = net.run(feed, [blob, _TWIN + blob], sample.name)
            return qparams.clipped(blobs[blob]), qparams.rounded(blobs[_TWIN + blob])

        twin = (x.renamed(_TWIN) for x in up_to(unfused(model.graph, plan), blob))
        with model.load_variant(
            engine, Graph([*up_to(model.graph, blob), *twin]), "a trial"
        ) as net:
            yield from engine.map(run, self.samples)

    def _observe(self, layers: Sequence[Layer], see: Callable[[Layer, Array], None]) -> None:
        """Show `see` each of these layers with its float input."""
        model, names = self.conversion.model, {layer.name for layer in layers}
        readers = {site.blob: site.layers for site in find_sites(model.graph, names)}

        def show(_: Sample, blob: str, values: Array) -> None:
            for layer in readers[blob]:
                see(layer, values)

        observe(model, self.conversion.net, self.samples, readers, show)


def _passes(layers: Sequence[Layer], room: int) -> Iterator[list[Layer]]:
    """As many at a time as have `room`. A layer with too many taps keeps its nearest integers."""
    group: list[Layer] = []
    for layer in (x for x in layers if matrix_bytes(x) <= _MATRIX_BYTES):
        if group and sum(map(matrix_bytes, [*group, layer])) > room:
            yield group
            group = []
        group.append(layer)
    if group:
        yield group
