"""Ranges chosen by what clipping and rounding each input does to the model's outputs.

The range of least error in the input itself clips rare large values, which may be the signal.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from quant_observers.algorithms import candidate_clips

from .._data.fitting import Sample
from .._measure.evaluator import Evaluator
from .._ncnn.graph import Array
from .._options import Effort
from .._runtime.engine import Feed
from .._support.events import Events
from .equalize import Shaping, Site


def search_ranges(
    evaluator: Evaluator,
    fit: Sequence[Sample],
    start: Mapping[Site, float],
    shaping: Shaping,
    effort: Effort,
    events: Events,
) -> dict[Site, float]:
    """For each site, the best clip between its greatest magnitude and its `start`."""
    model, net = evaluator.conversion.model, evaluator.conversion.net
    sites = [site for site in start if any(site.amax)]
    runs = effort.runs * (len(fit) + len(evaluator.samples))
    count = min(len(fit), max(4, runs // (effort.candidates * max(len(sites), 1))))
    weights = {site: _draw(site.amax, count) for site in sites}
    clips = {x: candidate_clips(max(x.amax), start[x], effort.candidates) for x in sites}
    candidates = {site: [site.qparams(float(x), shaping) for x in clips[site]] for site in sites}
    reads = {site: [layer.inputs[0] for layer in site.layers] for site in sites}
    cuts = {site: model.cut(site.layers[0]) for site in sites}

    def errors(site: Site, blobs: Feed, expected: Feed, sample: Sample) -> Array:
        x, [widest, *others] = blobs[site.blob], candidates[site]

        def error(changed: Array) -> float:
            if np.array_equal(changed, x):
                return 0
            feed = {blob: blobs[blob] for blob in cuts[site]} | dict.fromkeys(reads[site], changed)
            return evaluator.noise(sample, expected, net.run(feed, model.output_blobs, sample.name))

        # Rounding is measured once and scaled, which is steadier than a draw for each range.
        squares = np.array([np.mean(each.inv_scales(x) ** -2.0) for each in candidates[site]])
        clipping = [0, *(error(qparams.clipped(x)) for qparams in others)]
        return error(widest.rounded(x)) * squares / squares[0] + clipping  # type: ignore[no-any-return]

    def measure(index: int) -> dict[Site, Array]:
        sample, here = fit[index], [site for site in sites if index in weights[site]]
        expected = model.run(net, sample)
        states = model.states(net, sample, [(*cuts[site], site.blob) for site in here])
        return {
            site: weights[site][index] * errors(site, blobs, expected, sample)
            for site, blobs in zip(here, states, strict=True)
        }

    totals = {site: np.zeros(effort.candidates) for site in sites}
    drawn = sorted({index for site in sites for index in weights[site]})
    for found in events.count(net.engine.map(measure, drawn)):
        for site, error in found.items():
            totals[site] += error
    return {**start, **{site: float(clips[site][totals[site].argmin()]) for site in sites}}


def _draw(amax: Sequence[float], count: int) -> dict[int, float]:
    """Samples, and how many each stands for: those with the greatest values, and a few others."""
    order = np.argsort(amax, kind="stable")[::-1].tolist()
    top, rest = order[: count // 2], order[count // 2 :]
    others = [
        rest[int((i + 0.5) * len(rest) / (count - len(top)))] for i in range(count - len(top))
    ]
    return dict.fromkeys(top, 1.0) | dict.fromkeys(others, len(rest) / len(others))
