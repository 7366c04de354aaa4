"""Ranges chosen by what clipping and rounding each input does to the model's outputs.

The range of least error in the input itself clips rare large values, which may be the signal.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .._measure.evaluator import Bench
from .._ncnn.graph import Array
from .equalize import Shaping, Site

_LEAST_SPAN = 1.8  # Between the widest range that is tried and the narrowest.


def search_ranges(
    bench: Bench, start: Mapping[Site, float], shaping: Shaping, candidates: int, runs: int
) -> dict[Site, float]:
    """Try so many `candidates` from the extremes down to `start`, in about so many `runs`."""
    sites, model, net = [site for site in start if any(site.peaks)], bench.model, bench.floats
    count = min(len(bench.fitting), max(4, runs // (candidates * max(len(sites), 1))))
    weights = {site: _draw(site.peaks, count) for site in sites}
    reaches = {}
    for site in sites:
        peak = max(site.peaks)
        reaches[site] = np.geomspace(peak, min(start[site], peak / _LEAST_SPAN), candidates)
    grids = {site: [site.grid(float(x), shaping) for x in reaches[site]] for site in sites}

    reads = {site: [layer.inputs[0] for layer in site.layers] for site in sites}
    cuts = {site: model.cut(site.layers[0]) for site in sites}

    def measure(index: int) -> dict[Site, Array]:
        sample, here = bench.fitting[index], [site for site in sites if index in weights[site]]
        needed = [blob for site in here for blob in (*cuts[site], *reads[site])]
        blobs = model.trace(net, sample, [*needed, *model.output_blobs])

        def error(site: Site, changed: Array) -> float:
            if np.array_equal(changed, blobs[reads[site][0]]):
                return 0
            feed = {blob: blobs[blob] for blob in cuts[site]} | dict.fromkeys(reads[site], changed)
            return bench.noise(blobs, net.run(feed, model.output_blobs, sample.name))

        errors = {}
        for site in here:
            # Rounding is measured once and scaled, which is steadier than a draw for each range.
            x, [widest, *others] = blobs[reads[site][0]], grids[site]
            steps = np.array([np.mean(grid.factors(x) ** -2.0) for grid in grids[site]])
            clipping = [0, *(error(site, grid.clipped(x)) for grid in others)]
            rounding = error(site, widest.rounded(x)) * steps / steps[0]
            errors[site] = weights[site][index] * (rounding + clipping)
        return errors

    totals = {site: np.zeros(candidates) for site in sites}
    drawn = sorted({index for site in sites for index in weights[site]})
    for errors in bench.events.count(bench.map(measure, drawn)):
        for site, error in errors.items():
            totals[site] += error
    return {**start, **{site: float(reaches[site][totals[site].argmin()]) for site in sites}}


def _draw(peaks: Sequence[float], count: int) -> dict[int, float]:
    """Samples, and how many each stands for: those with the greatest values, and a few others."""
    order = np.argsort(peaks, kind="stable")[::-1].tolist()
    top, rest = order[: count // 2], order[count // 2 :]
    others = [
        rest[int((i + 0.5) * len(rest) / (count - len(top)))] for i in range(count - len(top))
    ]
    return dict.fromkeys(top, 1.0) | dict.fromkeys(others, len(rest) / len(others))
