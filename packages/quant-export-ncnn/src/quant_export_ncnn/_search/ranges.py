"""Ranges chosen by what clipping and rounding each input does to the model's outputs.

The range of least error in the input itself clips rare large values, which may be the signal.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from quant_observers.algorithms import best_clip, candidate_clips, grid_errors

from .._data.fitting import Sample
from .._int8.qparams import ActivationQParams
from .._measure.evaluator import Evaluator
from .._model.parallel import each
from .._ncnn.graph import Array
from .._runtime.engine import Feed
from .._support.events import Events
from .equalize import Shaping, Site
from .gradients import Differentiable, NoGradientError

_CANDIDATES = 8
# Without gradients, each range of each input takes runs of its own: so many for each sample.
_TRIED_CANDIDATES, _RUNS = 4, 32
_Candidates = Mapping[Site, Sequence[ActivationQParams]]


def search_ranges(
    evaluator: Evaluator,
    fit: Sequence[Sample],
    start: Mapping[Site, float],
    shapings: Sequence[Shaping],
    events: Events,
) -> list[dict[Site, float]]:
    """For each shaping and site, the best clip, which is seldom narrower than its `start`."""

    def best(
        rate: Callable[..., dict[Site, Array]], count: int, shapings: Sequence[Shaping]
    ) -> list[dict[Site, float]]:
        clips = {x: candidate_clips(max(x.amax), start[x], count) for x in start if any(x.amax)}
        candidates = {
            site: [site.qparams(clip, shaping) for shaping in shapings for clip in clips[site]]
            for site in clips
        }
        errors = rate(evaluator, fit, candidates, events)
        rated = {site: x.reshape(-1, count) for site, x in errors.items() if 0 < x.max() < np.inf}
        return [
            dict(start)
            | {
                site: best_clip(clips[site], x[row].tolist(), site.amax)
                for site, x in rated.items()
                if x[row].any()
            }
            for row in range(len(shapings))
        ]

    try:
        return best(_by_gradients, _CANDIDATES, shapings)
    except NoGradientError:
        return best(_by_trials, _TRIED_CANDIDATES, shapings[:1]) * len(shapings)


def _by_gradients(
    evaluator: Evaluator, fit: Sequence[Sample], candidates: _Candidates, events: Events
) -> dict[Site, Array]:
    sites = {site.blob: site for site in candidates}
    model = Differentiable(evaluator, {x.name: k for k in sites for x in sites[k].layers}, fit[0])
    grids = {
        site: [
            torch.tensor(np.stack(np.broadcast_arrays(*x)), dtype=torch.float32)
            for x in zip(*(qparams.grid for qparams in some), strict=True)
        ]
        for site, some in candidates.items()
    }

    def measure(sample: Sample) -> dict[Site, Array]:
        found = {}

        def watch(blob: str, x: Tensor) -> Callable[[Tensor], None]:
            site = sites[blob]
            rate = grid_errors(site.by_channel(x[None]), *grids[site])
            return lambda grad: found.update({site: rate(site.by_channel(grad[None])).numpy()})

        model.backward(sample, watch)
        return found

    totals = {site: np.zeros(len(some)) for site, some in candidates.items()}
    engine = evaluator.conversion.net.engine
    for found in each(engine, measure, events.over(fit), model.extra_bytes):
        for site, errors in found.items():
            totals[site] += errors
    return totals


def _by_trials(
    evaluator: Evaluator, fit: Sequence[Sample], candidates: _Candidates, events: Events
) -> dict[Site, Array]:
    model, net, sites = evaluator.conversion.model, evaluator.conversion.net, list(candidates)
    runs = _RUNS * (len(fit) + len(evaluator.samples))
    count = min(len(fit), max(4, runs // (_TRIED_CANDIDATES * max(len(sites), 1))))
    weights = {site: _draw(site.amax, count) for site in sites}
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

    totals = {site: np.zeros(_TRIED_CANDIDATES) for site in sites}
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
