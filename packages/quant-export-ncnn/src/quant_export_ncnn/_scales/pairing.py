"""Finds the layer that a table's row was made for, from the row's weight scales alone.

Every tool gives a filter a scale that is in proportion to the inverse of its greatest weight. So a
row fits the one layer whose filters' sizes it follows, whatever the converter named that layer.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from .._int8.headroom import winograd_safe_scales
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.int8 import TABLE_ROLES, weight_rows
from .._ncnn.schema import QMAX

_SIX_BITS = 31 / QMAX  # What ncnn2table leaves the layers that may run with Winograd.
_EXACT = 0.005  # In logarithms. Weights in fp16 and scales of six decimals stay below this.
_LEAST_FILTERS = 3  # Fewer follow any layer's sizes, so their level must be a usual one too.


class Misfit(NamedTuple):
    """How far a row is from the scales that a layer would get, in logarithms.

    Attributes:
        spread: From filter to filter.
        level: Of the typical filter, from the nearer of 8 and 6 bits.
    """

    spread: float
    level: float

    @property
    def total(self) -> float:
        return round(self.spread + self.level / 100, 4)


def weight_matrices(layer: Layer) -> list[Array]:
    """The weights of each of the layer's rows in a table, with a row for each scale."""
    if layer.type in w.STATIC_INT8 and "weight" in layer.arrays:
        count = w.groups(layer) if layer.type == "ConvolutionDepthWise" else w.outputs(layer)
        return [layer.arrays["weight"].reshape(count, -1)]
    return [weight_rows(layer, role) for role in TABLE_ROLES.get(layer.type, ())]


def pair_rows(graph: Graph, rows: Mapping[str, Array]) -> dict[str, str]:
    """The name that each layer has in the table. `rows` has each name's first row."""
    layers = [(layer, len(found[0])) for layer in graph if (found := weight_matrices(layer))]
    ranked = []
    for position, (layer, count) in enumerate(layers):
        fitting = [(i, name) for i, name in enumerate(rows) if len(rows[name]) == count]
        expected = [scales for _, scales in _expected_scales(layer)] if fitting else []
        for line, name in fitting:
            misfit = min((_misfit(rows[name], x) for x in expected), key=lambda x: x.total)
            if misfit.spread < _EXACT and (count >= _LEAST_FILTERS or misfit.level < _EXACT):
                # Layers with equal weights are told apart by their order.
                ranked.append((misfit.total, position, line, layer.name, name))
    names: dict[str, str] = {}
    for *_, layer_name, name in sorted(ranked):
        if layer_name not in names and name not in names.values():
            names[layer_name] = name
    return names


def unseen_factors(layer: Layer, inv_scales: Array) -> Array:
    """The factor that we folded into each filter, and the tool that made this row had not."""
    candidates = _expected_scales(layer)
    return min(candidates, key=lambda pair: _misfit(inv_scales, pair[1]).total)[0]


def _expected_scales(layer: Layer) -> Iterator[tuple[Array, Array]]:
    """The rows that a tool may give the layer, each after the factors that it has not seen."""
    matrix = weight_matrices(layer)[0]
    filters = w.filters(layer) if layer.type in w.STATIC_INT8 else matrix
    steps = [np.abs(filters).max(1) / np.float32(QMAX)]
    if layer.type in w.STATIC_INT8 and w.may_use_winograd(layer):  # As in our own tables.
        given = torch.tensor(filters), torch.tensor(steps[0]).clamp(min=1e-30)
        steps += [winograd_safe_scales(*given, unsigned).numpy() for unsigned in (False, True)]
    unseen = [np.ones(len(filters), np.float32)]
    for factors in reversed(layer.folded_factors):
        unseen.append(unseen[-1] * np.where(factors, np.abs(factors), 1))
    for factors in unseen:
        for each in steps:
            with np.errstate(divide="ignore", over="ignore"):
                yield factors, 1 / (each / factors).reshape(len(matrix), -1).max(1)


def _misfit(inv_scales: Array, expected: Array) -> Misfit:
    with np.errstate(all="ignore"):
        ratios = np.log(inv_scales.astype(np.float64) / expected)
    # Tools give a filter of zeros, or one that is as good, any scale.
    ratios = ratios[np.isfinite(ratios) & (expected < 1e4 * expected.min())]
    if not ratios.size:
        return Misfit(np.inf, np.inf)
    typical = float(np.median(ratios))
    level = min(abs(typical), abs(typical - np.log(_SIX_BITS)))
    return Misfit(float(np.quantile(np.abs(ratios - typical), 0.75)), level)
