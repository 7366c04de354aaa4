"""A detector's few layers that cost little in float and much in int8, such as box decoding."""

from collections.abc import Mapping

import numpy as np

from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import decibels
from .._measure.sensitivity import LayerSensitivity
from .._ncnn.weighted import weight_count

REASON = "int8 would cost much accuracy there, for little size"
_MOST_FLOAT_WEIGHTS, _MOST_FLOAT_MACS = 0.1, 1 / 3
_ENOUGH_DB = 40  # A score then moves by about a hundredth of itself.
_LEAST_GAIN_DB = 1.0


def float_sensitive_layers(
    evaluator: Evaluator, plan: Plan, layers: Mapping[str, LayerSensitivity]
) -> Plan:
    """Leave such layers float, as long as nine tenths of the weights stay int8."""
    model = evaluator.conversion.model
    sizes = {x.name: (weight_count(x), layers[x.name].macs) for x in model.weighted}
    weights, macs = (
        share * sum(x[i] for x in sizes.values()) - sum(sizes[x][i] for x in plan.float_reasons)
        for i, share in enumerate((_MOST_FLOAT_WEIGHTS, _MOST_FLOAT_MACS))
    )
    # The errors of different layers are nearly independent, so they add up.
    noises = {x: effect.shares() for x in plan.names if (effect := layers[x].effect)}
    left, chosen = np.sum([*noises.values()], 0), []
    room = np.array([weights, macs])

    def worth(name: str) -> float:
        """The error that it adds, most of all to the worst parts, for the room that it takes."""
        return float(noises[name] @ left / (sizes[name] / room).sum())

    while decibels(max(left.max(), 0)) < _ENOUGH_DB:
        # A layer that makes up less than a hundredth of the error is not worth its speed.
        fitting = (x for x in noises if x not in chosen and (sizes[x] <= room).all())
        if not (useful := [x for x in fitting if (noises[x] > left.max() / 100).any()]):
            break
        chosen.append(name := max(useful, key=worth))
        room, left = room - sizes[name], left - noises[name]
    if not chosen:
        return plan
    mixed = plan.with_float(REASON, *chosen)
    gain = evaluator.measure(mixed).db - evaluator.measure(plan).db
    return mixed if gain >= _LEAST_GAIN_DB else plan
