"""The plan: for each weighted layer, its integers and scales, or why it stays float.

Scales here are ncnn's, ``q = round(x * scale)``: the reciprocals of the observers'.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from quant_observers import get_qconfig, quantize

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.qspec import INT8_PER_CHANNEL
from .._scales.calibrate import only_observing
from .flow import never_negative
from .headroom import INT32_LIMIT, WINOGRAD_LIMIT, winograd_safe_steps, worst_sums
from .qparams import InputGrid

# Where Winograd could overflow, a filter gives up half a bit at most before the layer gives up
# Winograd, which is about twice as fast on CPUs without dot-product instructions.
_MOST_WIDENING = 2**0.5
ALWAYS_ZERO = "its input was zero on every calibration sample"
_LEAST_STEP = 1e-36  # Of the accumulator. ncnn needs it and its reciprocal in float32.


@dataclass(frozen=True)
class Int8Layer:
    """How a layer computes in int8.

    Attributes:
        weights: int8 ``[outputs, taps]``, for an input that has the grid's gain.
        weight_scales: float32 ``[outputs]``.
        bias: One to use in place of the layer's own.
        narrowed: How many filters stop short of 127 so that Winograd cannot overflow.
        winograd_off: Whether it still could, so that ncnn must be kept from using it.
    """

    weights: Array
    weight_scales: Array
    grid: InputGrid
    bias: Array | None = None
    narrowed: int = 0
    winograd_off: bool = False

    @property
    def input_scale(self) -> float:
        return self.grid.scale

    def filters(self, layer: Layer) -> Array:
        """What the integers stand for in the float `layer`."""
        filters: Array = self.weights / self.weight_scales[:, None]
        return filters if self.grid.gain is None else filters * self.grid.tap_gains(layer)


@dataclass
class Plan:
    """Attributes:
    dynamic: The layers that find their input's scale as they run, in their int8 form.
    """

    int8: dict[str, Int8Layer] = field(default_factory=dict)
    float_reasons: dict[str, str] = field(default_factory=dict)
    dynamic: dict[str, Layer] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Of all int8 layers."""
        return [*self.int8, *self.dynamic]

    def add(self, layer: Layer, chosen: Int8Layer, unsigned: bool) -> None:
        """With the proof that no sum overflows. If `unsigned`, the float input is not negative."""
        most = worst_sums(
            torch.from_numpy(chosen.weights), unsigned and not chosen.grid.is_shifted
        ).max()
        if most > INT32_LIMIT:
            self.keep_float(layer.name, "it sums so many products that int32 could overflow")
        else:
            off = w.may_use_winograd(layer) and bool(most > WINOGRAD_LIMIT)
            self.int8[layer.name] = replace(chosen, winograd_off=off)

    def keep_float(self, name: str, reason: str) -> None:
        self.int8.pop(name, None)
        self.dynamic.pop(name, None)
        self.float_reasons[name] = reason

    def copy(self) -> "Plan":
        return Plan(dict(self.int8), dict(self.float_reasons), dict(self.dynamic))

    def without(self, names: list[str], reason: str) -> "Plan":
        plan = self.copy()
        for name in names:
            plan.keep_float(name, reason)
        return plan


def make_plan(graph: Graph, reasons: Mapping[str, str], input_steps: Mapping[str, float]) -> Plan:
    plan = Plan(float_reasons=dict(reasons))
    unsigned = never_negative(graph)
    for layer in graph:
        if layer.type not in w.STATIC_INT8 or layer.name in reasons:
            continue
        if layer.name not in input_steps:
            plan.keep_float(layer.name, ALWAYS_ZERO)
            continue
        is_unsigned = layer.inputs[0] in unsigned
        grid = InputGrid(float(np.float32(1 / input_steps[layer.name])))
        plan.add(layer, round_filters(layer, grid, is_unsigned), is_unsigned)
    return plan


def round_filters(
    layer: Layer, grid: InputGrid, unsigned: bool, steps: Tensor | None = None
) -> Int8Layer:
    """Each weight to the nearest of the given `steps`, or of steps that span its filter."""
    rows = w.filters(layer)
    filters = torch.from_numpy(rows if grid.gain is None else rows / grid.tap_gains(layer))
    may_widen = steps is None and w.may_use_winograd(layer)
    if steps is None:
        observer = only_observing(get_qconfig("ncnn").weight())
        observer(filters)
        steps = observer.calculate_qparams()[0]
    steps = full = steps.clamp(min=_LEAST_STEP * grid.scale)
    if may_widen:
        safe = winograd_safe_steps(filters, full, unsigned and not grid.is_shifted)
        steps = full if (safe > full * _MOST_WIDENING).any() else safe
    return Int8Layer(
        weights=quantize(filters, steps, INT8_PER_CHANNEL).numpy(),
        weight_scales=(1 / steps).numpy(),
        grid=grid,
        narrowed=int((steps > full).sum()),
    )


def with_scales(layer: Layer, input_scale: float, weight_scales: Array) -> Int8Layer:
    """With another tool's scales, one for each filter."""
    grid = InputGrid(float(np.float32(input_scale)))
    steps = torch.from_numpy(1 / weight_scales.astype(np.float32))
    return round_filters(layer, grid, unsigned=False, steps=steps)


def rescaled(scales: Array, peaks: Array, filters: Array) -> Array:
    """For `filters`, the scales that give the integers which `scales` give multiples of them.

    `peaks` are the greatest magnitudes in those multiples. A folded BatchNorm makes such pairs.
    """
    own = np.abs(filters).max(1)
    with np.errstate(all="ignore"):
        moved = (scales * (peaks / own)).astype(np.float32)
    return np.where((moved > 0) & (moved < 1 / _LEAST_STEP), moved, np.float32(1))
