"""The blobs that int8 layers read, what they held, and the qparams that suit that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from quant_observers.algorithms import ChannelStats, PixelLevels

from .._int8.qparams import ActivationQParams, shifted, symmetric
from .._int8.qspec import INT8
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer


@dataclass(frozen=True)
class Shaping:
    """Attributes:
    asymmetric: Whether a range that is mostly on one side of zero gets all 255 steps.
    cross_layer: Whether each channel that only depthwise layers read fills the grid.
    smoothquant: Whether other inputs are equalized as far as their weights can bear.
    pixels: Whether an input made of 8-bit pixels gets the grid that they are on already.
    pad_values: Whether a convolution may pad with a value other than zero.
    """

    asymmetric: bool = False
    cross_layer: bool = False
    smoothquant: bool = False
    pixels: bool = False
    pad_values: bool = True


@dataclass(eq=False)
class Site:
    """Attributes:
    levels: Of an input of the model, which may be an image.
    """

    blob: str
    layers: list[Layer] = field(default_factory=list)
    stats: ChannelStats = field(default_factory=ChannelStats)
    over_rows: bool = False
    has_channels: bool = True
    levels: PixelLevels | None = None

    @property
    def amax(self) -> list[float]:
        """The greatest magnitude in each sample."""
        return self.stats.amax

    def observe(self, x: Array) -> None:
        """One sample, with a batch axis."""
        channels = {w.input_channels(layer) for layer in self.layers}
        kinds = {layer.type == "InnerProduct" for layer in self.layers}
        self.over_rows = x.ndim == 3 and kinds == {True}
        axis = -1 if self.over_rows else 1
        self.has_channels &= channels == {x.shape[axis]} and (x.ndim != 3 or self.over_rows)
        self.stats.update(rows := self.by_channel(torch.from_numpy(x)))
        self.levels = self.levels if self.has_channels and x.ndim == 4 else None
        if self.levels:
            self.levels.update(rows)

    def by_channel(self, x: torch.Tensor) -> torch.Tensor:
        """One sample with a batch axis, as ``[1, channels, values]``."""
        x = x.movedim(-1 if self.over_rows else 1, 0)
        return x.reshape(1, len(x) if self.has_channels else 1, -1)

    def qparams(self, clip: float, shaping: Shaping) -> ActivationQParams:
        """One that clips nothing of a magnitude up to `clip`."""
        plain = symmetric(INT8.qmax / clip)
        if not self.has_channels or not any(self.amax):
            return plain
        if shaping.pixels and (on_levels := self._on_levels()):
            return on_levels
        may_pad = shaping.pad_values or not any(map(w.is_padded, self.layers))
        channels = w.input_channels(self.layers[0])
        found = self.stats.qparams(
            clip,
            [_grouped_filters(layer, channels) for layer in self.layers],
            asymmetric=shaping.asymmetric and may_pad,
            cross_layer=shaping.cross_layer,
            smoothquant=shaping.smoothquant,
        )
        if not found.zero_point and found.channel_scale is None:
            return plain
        factors = torch.ones(channels) if found.channel_scale is None else found.channel_scale
        return shifted(1 / found.scale, factors.numpy(), found.zero_point, self.over_rows)

    def _on_levels(self) -> ActivationQParams | None:
        [layer, *others] = self.layers
        if others or min(w.pads(layer)) < 0 or not (found := self.levels and self.levels.grid()):
            return None
        steps, blacks = (x.numpy() for x in found)
        inv_scale = float(np.float32(1 / steps.max()))
        zero_points = INT8.qmin - 1 - blacks / steps  # Black is one level too light.
        return ActivationQParams(
            inv_scale,
            (1 / steps / inv_scale).astype(np.float32),
            zero_points=zero_points.astype(np.float32),
        )


def _grouped_filters(layer: Layer, channels: int) -> torch.Tensor:
    groups = w.groups(layer)
    shape = (groups, w.outputs(layer) // groups, channels // groups, -1)
    return torch.tensor(w.filters(layer)).view(shape)


def find_sites(graph: Graph, names: Collection[str]) -> list[Site]:
    """For the layers with these names."""
    sites: dict[str, Site] = {}
    for layer in graph:
        if layer.name in names:
            blob = layer.inputs[0]
            while graph.producer[blob].type == "Split":
                blob = graph.producer[blob].inputs[0]
            levels = PixelLevels() if graph.producer[blob].type == "Input" else None
            sites.setdefault(blob, Site(blob, levels=levels)).layers.append(layer)
    return list(sites.values())


def qparams_by_layer(clips: Mapping[Site, float], shaping: Shaping) -> dict[str, ActivationQParams]:
    by_site = {site: site.qparams(clip, shaping) for site, clip in clips.items()}
    return {layer.name: qparams for site, qparams in by_site.items() for layer in site.layers}
