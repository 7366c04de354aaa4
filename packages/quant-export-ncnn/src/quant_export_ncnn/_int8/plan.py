"""The plan: for each weighted layer, its integers and scales, or why it stays float.

Scales here are ncnn's, ``q = round(x * scale)``: the reciprocals of the observers'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from quant_observers import QConfig, QuantSpec, quantize

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .flow import never_negative

INT8 = QuantSpec(rounding="half_away")
INT8_PER_CHANNEL = QuantSpec(axis=0, rounding="half_away")

_INT32_MAX = 2**31 - 1
WINOGRAD_LIMIT = _INT32_MAX // 576  # F(4,3) holds 576 times the sum in an int32.
_LEAST_STEP = 1e-36  # Of the accumulator. ncnn needs it and its reciprocal in float32.


@dataclass(frozen=True)
class Int8Layer:
    """How a layer computes in int8.

    Attributes:
        weights: int8 ``[outputs, taps]``.
        weight_scales: float32 ``[outputs]``.
        worst_sums: ``[outputs]``, the greatest magnitude that any input can give each accumulator.
        winograd: False where ncnn must be kept from using it.
    """

    weights: Array
    weight_scales: Array
    input_scale: float
    worst_sums: Array
    winograd: bool


@dataclass
class Plan:
    int8: dict[str, Int8Layer] = field(default_factory=dict)
    float_reasons: dict[str, str] = field(default_factory=dict)

    def keep_float(self, name: str, reason: str) -> None:
        self.int8.pop(name, None)
        self.float_reasons[name] = reason


def make_plan(
    graph: Graph, reasons: Mapping[str, str], input_steps: Mapping[str, float], qconfig: QConfig
) -> Plan:
    plan = Plan(float_reasons=dict(reasons))
    unsigned = never_negative(graph)
    for layer in graph:
        if layer.type not in w.STATIC_INT8 or layer.name in reasons:
            continue
        if layer.name not in input_steps:
            plan.keep_float(layer.name, "its input was zero on every calibration sample")
            continue
        chosen = _quantize(layer, input_steps[layer.name], layer.inputs[0] in unsigned, qconfig)
        plan.int8[layer.name] = chosen
        if chosen.worst_sums.max() > _INT32_MAX:
            plan.keep_float(layer.name, "it sums so many products that int32 could overflow")
    return plan


def _quantize(layer: Layer, input_step: float, unsigned: bool, qconfig: QConfig) -> Int8Layer:
    filters = torch.from_numpy(w.filters(layer))
    observer = qconfig.weight()
    observer(filters)
    steps = observer.calculate_qparams()[0].clamp(min=_LEAST_STEP / input_step)
    weights = quantize(filters, steps, INT8_PER_CHANNEL).numpy()
    sums = worst_sums(weights, unsigned)
    return Int8Layer(
        weights=weights,
        weight_scales=(1 / steps).numpy(),
        input_scale=float(np.float32(1 / input_step)),
        worst_sums=sums,
        winograd=not w.may_use_winograd(layer) or bool(sums.max() <= WINOGRAD_LIMIT),
    )


def worst_sums(weights: Array, unsigned: bool) -> Array:
    """The sums of the input that is saturated wherever that adds to them: a proof, not a sample."""
    positive = weights.clip(min=0).sum(1, dtype=np.int64)
    negative = -weights.clip(max=0).sum(1, dtype=np.int64)
    sums: Array = np.maximum(positive, negative) if unsigned else positive + negative
    return INT8.qmax * sums
