"""Passes over the samples that fit integers and biases to what the layers are given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from .._data.fitting import Sample
from .._data.reservoir import within
from .._int8.nearest import round_to_nearest
from .._int8.plan import Int8Layer
from .._int8.qparams import ActivationQParams
from .._model.conversion import Conversion
from .._model.device import Device
from .._model.parallel import each, observe
from .._ncnn.graph import Array, Layer
from .._support.events import Events
from .equalize import Site, find_sites
from .gptq import correct_bias, gptq_round
from .hessian import Hessian, Mean, matrix_bytes

_MATRIX_BYTES, _PASS_BYTES = 2**27 * 3 // 2, 2**29  # For one layer, and for one pass over the data.
_MATRIX_COPIES = 3  # While it is factored.
_MEAN_BYTES, _LEAST_FOR_MEANS = 2**26, 16


@dataclass(frozen=True)
class Fitter:
    """Attributes:
    layers: Those with static scales.
        most_widening: As in the plan.
        thorough: As for `Hessian`, which then takes twice the room.
    """

    conversion: Conversion
    layers: Sequence[Layer]
    samples: Sequence[Sample]
    device: Device
    events: Events
    most_widening: float
    thorough: bool = False
    _hessians: dict[tuple[str, torch.device], Hessian] = field(default_factory=dict)

    def sites(self) -> list[Site]:
        """With what they held. The same pass fills the first Hessians."""
        return self.device.run(self._sites)

    def _sites(self, device: torch.device) -> list[Site]:
        self._hessians.clear()
        first = next(_passes(self.layers, self._room), [])
        hessians = {x.name: self._hessian(x, device) for x in first}

        def see(site: Site, x: Array) -> None:
            site.observe(x)
            for layer in (layer for layer in site.layers if layer.name in hessians):
                hessians[layer.name].update(x)

        found = self._observe(self.layers, self.samples, see)
        self._hessians.update({(name, device): x for name, x in hessians.items()})
        return found

    def _hessian(self, layer: Layer, device: torch.device) -> Hessian:
        return Hessian(layer, len(self.samples), device, self.thorough)

    @cached_property
    def _room(self) -> int:
        return min(_PASS_BYTES, self.conversion.net.engine.budget.share // (2 + 2 * self.thorough))

    def gptq(self, qparams: Mapping[str, ActivationQParams]) -> dict[str, Int8Layer]:
        """Each of these layers by itself, on the input that it has in the float model."""
        layers = [layer for layer in self.layers if layer.name in qparams]
        # As for a signed input, which a zero point would make of any.
        nearest = partial(round_to_nearest, most_widening=self.most_widening)
        int8 = {layer.name: nearest(layer, qparams[layer.name]) for layer in layers}
        keeps = len([*_passes(self.layers, self._room)]) == 1  # For the next channel scales.
        for some in _passes(layers, self._room):
            int8 |= self.device.run(partial(self._gptq_pass, some, int8))
            if not keeps:
                self._hessians.clear()
        return int8

    def _gptq_pass(
        self, layers: Sequence[Layer], nearest: Mapping[str, Int8Layer], device: torch.device
    ) -> dict[str, Int8Layer]:
        hessians = self._hessians

        def see(site: Site, x: Array) -> None:
            for layer in site.layers:
                hessians[layer.name, device].update(x)

        if new := [layer for layer in layers if (layer.name, device) not in hessians]:
            hessians |= {(x.name, device): self._hessian(x, device) for x in new}
            self._observe(new, self.samples, see)

        def fitted(layer: Layer) -> tuple[str, Int8Layer]:
            return layer.name, gptq_round(layer, nearest[layer.name], hessians[layer.name, device])

        room = (_MATRIX_COPIES + 2 * self.thorough) * max(map(matrix_bytes, layers))
        return dict(each(self.conversion.net.engine, fitted, self.events.over(layers), room))

    def corrected_biases(self, int8: Mapping[str, Int8Layer]) -> dict[str, Int8Layer]:
        means = {layer.name: (Mean(layer), Mean(layer)) for layer in self.layers}

        def see(site: Site, x: Array) -> None:
            for layer in site.layers:
                (exact, seen), qparams = means[layer.name], int8[layer.name].qparams
                # What is clipped off a few values must not be spread over all the others.
                exact.update(qparams.clipped(x))
                seen.update(qparams.rounded(x))

        self._observe(self.layers, within(self.samples, _MEAN_BYTES, _LEAST_FOR_MEANS), see)
        return {x.name: correct_bias(x, int8[x.name], means[x.name]) for x in self.layers}

    def _observe(
        self, layers: Sequence[Layer], samples: Sequence[Sample], see: Callable[[Site, Array], None]
    ) -> list[Site]:
        """Show `see` each site of these layers with its float values."""
        model, net = self.conversion.model, self.conversion.net
        sites = {x.blob: x for x in find_sites(model.graph, {layer.name for layer in layers})}
        observe(model, net, self.events.over(samples), sites, lambda _, k, x: see(sites[k], x))
        return list(sites.values())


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
