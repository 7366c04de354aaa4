"""The blobs that int8 layers read, what they held, and the qparams that suit that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from .._int8.qparams import ActivationQParams, symmetric
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.qspec import INT8

# A channel's extremes on few samples are too narrow for others, most of all where they are small.
_MARGIN, _FLOOR, _USUAL = 1.25, 1 / 64, 0.75
_POWERS = (0.25, 0.5, 0.75, 1)  # From leaving channels as they are to filling the grid with each.
_LEFT_OVER = 0.5  # Of the weights' rounding error, once they make up for each other.
_PIXEL_LEVELS = 256
_LEAST_BENEFIT = 1.15  # For less, a layer that applies it is not worth its time.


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
    extents: For each sample, how far each channel went below and above zero.
    power: The mean square of each channel, summed over the samples.
    levels: The values that each channel took, for an input of the model that has few.
    amax: The greatest magnitude in each sample.
    """

    blob: str
    layers: list[Layer] = field(default_factory=list)
    extents: list[Array] = field(default_factory=list)
    power: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    amax: list[float] = field(default_factory=list)
    over_rows: bool = False
    has_channels: bool = True
    levels: list[Array] | None = None

    def observe(self, x: Array) -> None:
        """One sample, with a batch axis."""
        channels = {w.input_channels(layer) for layer in self.layers}
        kinds = {layer.type == "InnerProduct" for layer in self.layers}
        self.over_rows = x.ndim == 3 and kinds == {True}
        axis = -1 if self.over_rows else 1
        self.has_channels &= channels == {x.shape[axis]} and (x.ndim != 3 or self.over_rows)
        rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis] if self.has_channels else 1, -1)
        self.extents.append(np.maximum([-rows.min(1), rows.max(1)], 0))
        self.power = self.power + np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
        if self.levels is not None:
            is_image = self.has_channels and x.ndim == 4 and len(rows) <= 4
            known = self.levels or [rows[0, :0]] * len(rows)
            merged = list(map(np.union1d, known, rows)) if is_image else []
            self.levels = merged if merged and max(map(len, merged)) <= _PIXEL_LEVELS else None
        self.amax.append(float(self.extents[-1].max()))

    def qparams(self, clip: float, shaping: Shaping) -> ActivationQParams:
        """One that clips nothing of a magnitude up to `clip`."""
        qmax, plain = INT8.qmax, symmetric(INT8.qmax / clip)
        if not self.has_channels or not any(self.amax):
            return plain
        if shaping.pixels and (on_levels := self._on_levels()):
            return on_levels
        most, usual = np.quantile(self.extents, [1, _USUAL], axis=0)
        flip = most[1].max() >= most[0].max()
        # A channel whose greatest value is far above its usual ones will have greater ones yet.
        bounds = most * _MARGIN * np.minimum(most / np.maximum(usual, 1e-30), 1 / _FLOOR)
        long, short = bounds[::-1] if flip else bounds
        zero_point = 0
        if shaping.asymmetric and (shaping.pad_values or not any(map(w.is_padded, self.layers))):
            other = min(clip, _MARGIN * float(most[int(not flip)].max()))
            # Dividing first keeps 1 exact.
            zero_point = int((clip - other) / (clip + other) * qmax)
            zero_point = zero_point if qmax + zero_point >= qmax * _LEAST_BENEFIT else 0
        inv_scale = float(np.float32((qmax + zero_point) / clip))
        needed = (
            np.maximum(long / (qmax + zero_point), short / max(qmax - zero_point, 0.5)) * inv_scale
        )
        full = 1 / np.where(most.any(0), np.minimum(needed + _FLOOR, 1), 1)
        is_depthwise = all(map(w.is_depthwise, self.layers))
        powers = (1,) * shaping.cross_layer if is_depthwise else _POWERS * shaping.smoothquant
        channel_scale: Array = np.ones_like(full)
        if powers:
            noises = [self._noise(full**power * inv_scale) for power in (0, *powers)]
            if min(noises) * _LEAST_BENEFIT**2 < noises[0]:
                channel_scale = full ** (0, *powers)[np.argmin(noises)]
        if not zero_point and channel_scale.max() == 1:
            return plain
        channel_scale = channel_scale.astype(np.float32) * np.float32(
            -1 if flip and zero_point else 1
        )
        return ActivationQParams(inv_scale, channel_scale, zero_point, self.over_rows)

    def _on_levels(self) -> ActivationQParams | None:
        """Other levels than a photo's own would add an error that is the same over flat areas."""
        [layer, *others] = self.layers
        if not self.levels or others or min(w.pads(layer)) < 0 or min(map(len, self.levels)) < 2:
            return None
        factors, zero_points = [], []
        for levels in self.levels:
            span = float(levels[-1] - levels[0])
            count = round(span / float(np.diff(levels).min()))
            steps = (levels - levels[0]) * count / span
            # With fewer levels, there may be others that the samples did not show.
            if count != _PIXEL_LEVELS - 1 or np.abs(steps - np.rint(steps)).max() > 0.01:
                return None
            factors.append(count / span)
            # Black is one level too light.
            zero_points.append(INT8.qmin - 1 - levels[0] * factors[-1])
        inv_scale = float(np.float32(min(factors)))
        channel_scale = np.array(factors, np.float32) / inv_scale
        return ActivationQParams(
            inv_scale, channel_scale, zero_points=np.array(zero_points, np.float32)
        )

    def _noise(self, factors: Array) -> float:
        """What rounding the input and the weights would add to the outputs, up to a constant."""
        total, power = 0.0, self.power / len(self.amax) * factors**2
        for layer in self.layers:
            groups = w.groups(layer)
            shape = (groups, w.outputs(layer) // groups, len(factors) // groups, -1)
            filters = w.filters(layer).reshape(shape) / factors.reshape(groups, 1, -1, 1)
            scales = np.abs(filters).max((2, 3)) / INT8.qmax
            by_weights = np.square(scales).sum(1) @ power.reshape(groups, -1).sum(1)
            total += np.square(filters).sum() + _LEFT_OVER * filters.shape[3] * by_weights
        return total


def find_sites(graph: Graph, names: Collection[str]) -> list[Site]:
    """For the layers with these names."""
    sites: dict[str, Site] = {}
    for layer in graph:
        if layer.name in names:
            blob = layer.inputs[0]
            while graph.producer[blob].type == "Split":
                blob = graph.producer[blob].inputs[0]
            levels: list[Array] | None = [] if graph.producer[blob].type == "Input" else None
            sites.setdefault(blob, Site(blob, levels=levels)).layers.append(layer)
    return list(sites.values())


def qparams_by_layer(clips: Mapping[Site, float], shaping: Shaping) -> dict[str, ActivationQParams]:
    by_site = {site: site.qparams(clip, shaping) for site, clip in clips.items()}
    return {layer.name: qparams for site, qparams in by_site.items() for layer in site.layers}
