"""A config for each runtime."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from torch import nn

from ._fake_quantize import FakeQuantize
from ._histogram import HistogramObserver, Method
from ._minmax import MinMaxObserver, MovingAverageMinMaxObserver, PerChannelMinMaxObserver
from ._pairs import PairSumObserver
from ._protocols import Observer
from ._spec import QuantSpec
from ._weight_only import FloatInput

# The grids of activations and of weights.
_X86 = (QuantSpec(symmetric=False, signed=False), QuantSpec(axis=0))
_TARGETS = {
    "ncnn": (QuantSpec(rounding="half_away"), QuantSpec(axis=0, rounding="half_away")),
    "x86": _X86,
    "x86_vnni": _X86,
}
_NCNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear, nn.MultiheadAttention)
_NCNN_FUNCTIONS = {"linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"}
_METHODS = (*get_args(Method), "moving_average")


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The `QConfig` that `get_qconfig` returns."""

    activation_spec: QuantSpec
    weight_spec: QuantSpec
    method: Method | Literal["moving_average"]
    percentile: float
    learnable: bool
    per_token: bool
    pair_sums: bool
    every_layer: bool
    weight_only: bool = False

    def activation(self) -> FakeQuantize:
        if self.weight_only:
            return FloatInput()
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

    def float_reason(self, op: nn.Module | str) -> str | None:
        """Why the target leaves this layer, or the function of this name, float; or None."""
        if self.every_layer or op in _NCNN_FUNCTIONS or isinstance(op, _NCNN_LAYERS):
            return None
        if not isinstance(op, nn.ConvTranspose1d | nn.ConvTranspose2d):
            return "ncnn has no int8 form of it with fixed scales"
        is_plain = len(set(op.stride)) == 1 and set(op.dilation) == {1}
        return None if is_plain else "ncnn has no int8 form of it with dilation or unequal strides"


def get_qconfig(
    target: str,
    *,
    method: Method | Literal["moving_average"] = "mse",
    percentile: float = 99.99,
    activation_bits: int | None = 8,
    weight_bits: int = 8,
    learnable: bool = False,
    per_token: bool | None = None,
    every_layer: bool = False,
) -> Preset:
    """Return the `QConfig` for a runtime. Weights are expected with their output channels first.

    Args:
        target: ``"ncnn"`` has symmetric int8 activations and rounds halves away from zero,
            and leaves float the layers that ncnn does.
            ``"x86"`` has affine uint8 activations, and leaves the weights the headroom that CPUs
            without VNNI need; ``"x86_vnni"`` does not. All have symmetric weights, per channel.
        method: How the range of an activation is chosen. ``"mse"``, ``"percentile"`` and ``"kl"``
            keep a histogram, and ``"max"`` only the extremes. ``"moving_average"`` is for ranges
            that go on being observed in training.
        percentile: For ``method="percentile"``.
        activation_bits: 2 to 8. With None, activations stay float and only weights are rounded.
        weight_bits: 2 to 8.
        learnable: Whether training adjusts the scales by gradient (LSQ).
        per_token: Whether quant-dbr rounds the inputs of matrix products with a scale per token,
            found as the model runs. By default it does for x86, and not for ncnn.
        every_layer: Also round the layers that the target would leave float.
    """
    if target not in _TARGETS:
        raise ValueError(f"There is no preset for {target!r}. Choose from {sorted(_TARGETS)}.")
    if method not in _METHODS:
        raise ValueError(f"method={method!r} must be one of {_METHODS}")
    if per_token not in (None, True, False):
        raise ValueError(f"per_token={per_token!r} must be True, False or None")
    if (weight_only := activation_bits is None) and (target == "ncnn" or per_token):
        raise ValueError(
            "activation_bits=None leaves the activations float, which suits neither 'ncnn' nor "
            "per_token=True. Use get_qconfig('x86', activation_bits=None)."
        )
    activation, weight = _TARGETS[target]
    preset = Preset(
        activation_spec=replace(activation, bits=8 if activation_bits is None else activation_bits),
        weight_spec=replace(weight, bits=weight_bits),
        method=method,
        percentile=percentile,
        learnable=learnable,
        per_token=(target != "ncnn" and not weight_only) if per_token is None else per_token,
        every_layer=every_layer or target != "ncnn",
        pair_sums=target == "x86" and weight_bits == 8 and not weight_only,
        weight_only=weight_only,
    )
    preset.activation()  # So that a bad option is refused here, and not in some layer.
    return preset
