"""A config for each runtime."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from ._fake_quantize import FakeQuantize
from ._histogram import HistogramObserver, Method
from ._minmax import MinMaxObserver, MovingAverageMinMaxObserver, PerChannelMinMaxObserver
from ._pairs import PairSumObserver
from ._protocols import Observer
from ._spec import QuantSpec

# The grids of activations and of weights.
_X86 = (QuantSpec(symmetric=False, signed=False), QuantSpec(axis=0))
_TARGETS = {
    "ncnn": (QuantSpec(rounding="half_away"), QuantSpec(axis=0, rounding="half_away")),
    "x86": _X86,
    "x86_vnni": _X86,
}
_METHODS = (*get_args(Method), "moving_average")


@dataclass(frozen=True, kw_only=True)
class Preset:
    activation_spec: QuantSpec
    weight_spec: QuantSpec
    method: Method | Literal["moving_average"]
    percentile: float
    learnable: bool
    per_token: bool
    pair_sums: bool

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
        kind = PairSumObserver if self.pair_sums else PerChannelMinMaxObserver
        observer = kind(self.weight_spec, ignore_masks=False)
        return FakeQuantize(observer, learnable=self.learnable, for_weight=True)


def get_qconfig(
    target: str,
    *,
    method: Method | Literal["moving_average"] = "mse",
    percentile: float = 99.99,
    activation_bits: int = 8,
    weight_bits: int = 8,
    learnable: bool = False,
    per_token: bool | None = None,
) -> Preset:
    """Return the `QConfig` for a runtime. Weights are expected with their output channels first.

    Args:
        target: ``"ncnn"`` has symmetric int8 activations and rounds halves away from zero.
            ``"x86"`` has affine uint8 activations, and leaves the weights the headroom that CPUs
            without VNNI need; ``"x86_vnni"`` does not. All have symmetric weights, per channel.
        method: How the range of an activation is chosen. ``"mse"``, ``"percentile"`` and ``"kl"``
            keep a histogram, and ``"max"`` only the extremes. ``"moving_average"`` is for ranges
            that go on being observed in training.
        percentile: For ``method="percentile"``.
        activation_bits: 2 to 8.
        weight_bits: 2 to 8.
        learnable: Whether training adjusts the scales by gradient (LSQ).
        per_token: Whether quant-dbr rounds the inputs of matrix products with a scale per token,
            found as the model runs. By default it does for x86, and not for ncnn.
    """
    if target not in _TARGETS:
        raise ValueError(f"There is no preset for {target!r}. Choose from {sorted(_TARGETS)}.")
    if method not in _METHODS:
        raise ValueError(f"method={method!r} must be one of {_METHODS}")
    if per_token not in (None, True, False):
        raise ValueError(f"per_token={per_token!r} must be True, False or None")
    activation, weight = _TARGETS[target]
    preset = Preset(
        activation_spec=replace(activation, bits=activation_bits),
        weight_spec=replace(weight, bits=weight_bits),
        method=method,
        percentile=percentile,
        learnable=learnable,
        per_token=target != "ncnn" if per_token is None else per_token,
        pair_sums=target == "x86" and weight_bits == 8,
    )
    preset.activation()  # So that a bad option is refused here, and not in some layer.
    return preset
