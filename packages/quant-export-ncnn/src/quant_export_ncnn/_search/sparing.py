"""A detector's few layers that cost little in float and much in int8, such as box decoding."""

from collections.abc import Mapping

import numpy as np

from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import decibels
from .._measure.sensitivity import LayerSensitivity
from .._ncnn.weighted import weight_count
from .budget import by_harm_for_cost

REASON = "int8 would cost much accuracy there, for little size"
_MOST_FLOAT_WEIGHTS, _MOST_FLOAT_MACS = 0.1, 1 / 3
_ENOUGH_DB = 40  # A score then moves by about a hundredth of itself.
_LEAST_GAIN_DB = 1.0


def spare(evaluator: Evaluator, plan: Plan, layers: Mapping[str, LayerSensitivity]) -> Plan:
    """Leave them float, as long as nine tenths of the weights stay int8."""
    model = evaluator.conversion.model
    sizes = {x.name: (weight_count(x), layers[x.name].macs) for x in model.weighted}
    weights, macs = (
        share * sum(x[i] for x in sizes.values()) - sum(sizes[x][i] for x in plan.float_reasons)
        for i, share in enumerate((_MOST_FLOAT_WEIGHTS, _MOST_FLOAT_MACS))
    )
    # The errors of different layers are nearly independent, so they add up.
    noises = {x: effect.shares() for x in plan.names if (effect := layers[x].effect)}
    left, chosen = np.sum([*noises.values()], 0), []
    for name in (x for x in by_harm_for_cost(model, plan, layers) if x in noises):
        if decibels(max(left.max(), 0)) > _ENOUGH_DB:
            break
        # A layer that makes up less than a hundredth of the error is not worth its speed.
        matters = (noises[name] > left.max() / 100).any()
        if matters and sizes[name][0] <= weights and sizes[name][1] <= macs:
            weights, macs = weights - sizes[name][0], macs - sizes[name][1]
            left = left - noises[name]
            chosen.append(name)
    if not chosen:
        return plan
    spared = plan.with_float(REASON, *chosen)
    gain = evaluator.measure(spared).db - evaluator.measure(plan).db
    return spared if gain >= _LEAST_GAIN_DB else plan
