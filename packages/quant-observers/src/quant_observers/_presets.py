"""A config for each runtime."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from ._fake_quantize import FakeQuantize
from ._histogram import HistogramObserver, Method
from ._minmax import MinMaxObserver, MovingAverageMinMaxObserver, PerChannelMinMaxObserver
from ._protocols import Observer
from ._spec import QuantSpec

# The grids of activations and of weights.
_TARGETS = {
    "ncnn": (QuantSpec(rounding="half_away"), QuantSpec(axis=0, rounding="half_away")),
    "x86": (QuantSpec(symmetric=False, signed=False), QuantSpec(axis=0)),
}
_METHODS = (*get_args(Method), "moving_average")


@dataclass(frozen=True, kw_only=True)
class Preset:
    activation_spec: QuantSpec
    weight_spec: QuantSpec
    method: Method | Literal["moving_average"]
    percentile: float
    learnable: bool

    def activation(self) -> FakeQuantize:
        spec = self.activation_spec
        observer: Observer
        if self.method == "max":
            observer = MinMaxObserver(spec)
        elif self.method == "moving_average":
            observer = MovingAverageMinMaxObserver(spec)
        else:
            observer = HistogramObserver(spec, method=self.method, percentile=self.percentile)
        return FakeQuantize(observer, learnable=self.learnable)

    def weight(self) -> FakeQuantize:
        observer = PerChannelMinMaxObserver(self.weight_spec, ignore_masks=False)
        return FakeQuantize(observer, learnable=self.learnable, for_weight=True)


def get_qconfig(
    target: str,
    *,
    method: Method | Literal["moving_average"] = "mse",
    percentile: float = 99.99,
    activation_bits: int = 8,
    weight_bits: int = 8,
    learnable: bool = False,
) -> Preset:
    """Return the `QConfig` for a runtime. Weights are expected with their output channels first.

    Args:
        target: ``"ncnn"`` has symmetric int8 activations and rounds halves away from zero.
            ``"x86"`` has affine uint8 activations. Both have symmetric weights, per channel.
        method: How the range of an activation is chosen. ``"mse"``, ``"percentile"`` and ``"kl"``
            keep a histogram, and ``"max"`` only the extremes. ``"moving_average"`` is for ranges
            that go on being observed in training.
        percentile: For ``method="percentile"``.
        activation_bits: 2 to 8.
        weight_bits: 2 to 8.
        learnable: Whether training adjusts the scales by gradient (LSQ).
    """
    if target not in _TARGETS:
        raise ValueError(f"There is no preset for {target!r}. Choose from {sorted(_TARGETS)}.")
    if method not in _METHODS:
        raise ValueError(f"method={method!r} must be one of {_METHODS}")
    activation, weight = _TARGETS[target]
    preset = Preset(
        activation_spec=replace(activation, bits=activation_bits),
        weight_spec=replace(weight, bits=weight_bits),
        method=method,
        percentile=percentile,
        learnable=learnable,
    )
    preset.activation()  # So that a bad option is refused here, and not in some layer.
    return preset
