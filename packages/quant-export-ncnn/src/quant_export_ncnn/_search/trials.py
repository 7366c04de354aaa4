"""What each range of an input costs, found by running ncnn, for a model without gradients."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from quant_observers.algorithms import InputQParams

from .._data.fitting import Sample
from .._measure.evaluator import Evaluator
from .._ncnn.graph import Array
from .._runtime.engine import Feed
from .._support.events import Events
from .layers import NcnnSite

_RUNS = 42  # For each sample.


def rate_by_trials(
    evaluator: Evaluator,
    samples: Sequence[Sample],
    candidates: Mapping[NcnnSite, Sequence[InputQParams]],
    amax: Mapping[NcnnSite, Sequence[float]],
    events: Events,
) -> dict[NcnnSite, Array]:
    """The squared error that each grid adds to the outputs. Each site's widest grid is first.

    `amax` has the greatest magnitude of each site in each sample.
    """
    model, net, sites = evaluator.conversion.model, evaluator.conversion.net, list(candidates)
    runs = _RUNS * len(samples)
    count = min(len(samples), max(4, runs // sum(map(len, candidates.values()))))
    weights = {site: _draw(amax[site], count) for site in sites}
    reads = {site: [layer.inputs[0] for layer in site.layers] for site in sites}
    cuts = {site: model.cut(site.layers[0]) for site in sites}

    def errors(site: NcnnSite, blobs: Feed, expected: Feed, sample: Sample) -> Array:
        x, [widest, *others] = blobs[site.blob], candidates[site]

        def error(changed: Array) -> float:
            if np.array_equal(changed, x):
                return 0
            feed = {blob: blobs[blob] for blob in cuts[site]} | dict.fromkeys(reads[site], changed)
            return evaluator.noise(sample, expected, net.run(feed, model.output_blobs, sample.name))

        # Rounding is measured once and scaled, which is steadier than a draw for each range.
        squares = np.array([float(grid.steps.square().mean()) for grid in candidates[site]])
        values, sizes = torch.tensor(x), site.sizes or 0
        clipping = [0, *(error(grid.clipped(values, sizes).numpy()) for grid in others)]
        return error(widest.rounded(values, sizes).numpy()) * squares / squares[0] + clipping  # type: ignore[no-any-return]

    def measure(index: int) -> dict[NcnnSite, Array]:
        sample, here = samples[index], [site for site in sites if index in weights[site]]
        expected = model.run(net, sample)
        states = model.states(net, sample, [(*cuts[site], site.blob) for site in here])
        return {
            site: weights[site][index] * errors(site, blobs, expected, sample)
            for site, blobs in zip(here, states, strict=True)
        }

    totals = {site: np.zeros(len(candidates[site])) for site in sites}
    drawn = sorted({index for site in sites for index in weights[site]})
    for found in net.engine.map(measure, events.over(drawn)):
        for site, error in found.items():
            totals[site] += error
    return totals


def _draw(amax: Sequence[float], count: int) -> dict[int, float]:
    """Samples, and how many each stands for: those with the greatest values, and a few others."""
    order = np.argsort(amax, kind="stable")[::-1].tolist()
    top, rest = order[: count // 2], order[count // 2 :]
    others = [
        rest[int((i + 0.5) * len(rest) / (count - len(top)))] for i in range(count - len(top))
    ]
    return dict.fromkeys(top, 1.0) | dict.fromkeys(others, len(rest) / len(others))
