"""The protocols that join the packages, and a preset for each target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

from torch import Tensor

from ._histogram import HistogramObserver
from ._minmax import PerChannelMinMaxObserver
from ._spec import QuantSpec


@runtime_checkable
class Observer(Protocol):
    """Anything that is called on tensors and then gives ``(scale, zero_point)``."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def calculate_qparams(self) -> tuple[Tensor, Tensor]: ...


@runtime_checkable
class QConfig(Protocol):
    """How to quantize a layer: ``activation()`` and ``weight()`` each make a new observer."""

    # Read-only, so that methods, frozen dataclasses and named tuples all fit.
    @property
    def activation(self) -> Callable[[], Observer]: ...

    @property
    def weight(self) -> Callable[[], Observer]: ...


@dataclass(frozen=True, kw_only=True)
class _Preset:
    activation: Callable[[], Observer]
    weight: Callable[[], Observer]


_PRESETS = {
    "ncnn": _Preset(
        activation=partial(HistogramObserver, QuantSpec(rounding="half_away")),
        weight=partial(PerChannelMinMaxObserver, QuantSpec(axis=0, rounding="half_away")),
    ),
}


def get_qconfig(target: str) -> QConfig:
    """Return the config for a runtime. Weights are expected with their output channels first."""
    if target not in _PRESETS:
        raise ValueError(f"There is no preset for {target!r}. Choose from {sorted(_PRESETS)}.")
    return _PRESETS[target]
