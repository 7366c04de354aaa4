"""The plan: for each weighted layer, its integers and scales, or why it stays float.

Scales here are ncnn's, ``q = round(x * scale)``: the reciprocals of the observers'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from quant_observers import QConfig, quantize

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .calibrate import only_observing
from .flow import never_negative
from .grids import INT8_PER_CHANNEL
from .headroom import INT32_LIMIT, winograd_safe_steps, worst_sums

# Where Winograd could overflow, a filter gives up half a bit at most before the layer gives up
# Winograd, which is about twice as fast on CPUs without dot-product instructions.
_MOST_WIDENING = 2**0.5
_LEAST_STEP = 1e-36  # Of the accumulator. ncnn needs it and its reciprocal in float32.


@dataclass(frozen=True)
class Int8Layer:
    """How a layer computes in int8.

    Attributes:
        weights: int8 ``[outputs, taps]``.
        weight_scales: float32 ``[outputs]``.
        narrowed: How many filters stop short of 127 so that Winograd cannot overflow.
        winograd_scales: If ncnn must be kept from using Winograd, the weight scales that would
            allow it.
    """

    weights: Array
    weight_scales: Array
    input_scale: float
    narrowed: int = 0
    winograd_scales: Array | None = None

    @property
    def winograd_off(self) -> bool:
        return self.winograd_scales is not None


@dataclass
class Plan:
    int8: dict[str, Int8Layer] = field(default_factory=dict)
    float_reasons: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, chosen: Int8Layer, unsigned: bool) -> None:
        if worst_sums(torch.from_numpy(chosen.weights), unsigned).max() > INT32_LIMIT:
            self.keep_float(name, "it sums so many products that int32 could overflow")
        else:
            self.int8[name] = chosen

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
        is_unsigned = layer.inputs[0] in unsigned
        chosen = _quantize(layer, input_steps[layer.name], is_unsigned, qconfig)
        plan.add(layer.name, chosen, is_unsigned)
    return plan


def _quantize(layer: Layer, input_step: float, unsigned: bool, qconfig: QConfig) -> Int8Layer:
    observer = only_observing(qconfig.weight())
    observer(torch.from_numpy(w.filters(layer)))
    return round_filters(layer, input_step, observer.calculate_qparams()[0], unsigned)


def round_filters(
    layer: Layer, input_step: float, steps: Tensor, unsigned: bool, *, exact: bool = False
) -> Int8Layer:
    """With these weight `steps`. Unless `exact`, they may be widened for Winograd's sake."""
    filters = torch.from_numpy(w.filters(layer))
    full = steps.clamp(min=_LEAST_STEP / input_step)
    safe = winograd_safe_steps(filters, full, unsigned) if w.may_use_winograd(layer) else full
    winograd_off = bool((safe > full * (1 if exact else _MOST_WIDENING)).any())
    steps = full if winograd_off else safe
    return Int8Layer(
        weights=quantize(filters, steps, INT8_PER_CHANNEL).numpy(),
        weight_scales=(1 / steps).numpy(),
        input_scale=float(np.float32(1 / input_step)),
        narrowed=int((steps > full).sum()),
        winograd_scales=(1 / safe).numpy() if winograd_off else None,
    )
