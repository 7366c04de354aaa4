"""The members that a config or a quantizer may have beyond its protocol, with their defaults."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

from torch import nn

from ._protocols import Observer, QConfig


def _members(traits: Any, owner: object) -> dict[str, Any]:
    return {x.name: getattr(owner, x.name, x.default) for x in fields(traits)}


def _always_rounded(op: nn.Module | str) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class QConfigTraits:
    """What a `QConfig` may say of its runtime, as attributes of these names.

    Attributes:
        per_token: Whether the inputs of matrix products get a scale per token.
        dynamic: Whether such a model needs no calibration.
        weight_only: Whether activations stay float.
        float_reason: Why the runtime leaves a layer, or the function of a name, float; or None.
    """

    per_token: bool = False
    dynamic: bool = False
    weight_only: bool = False
    float_reason: Callable[[nn.Module | str], str | None] = _always_rounded

    @classmethod
    def of(cls, qconfig: QConfig | None) -> Self:
        return cls(**_members(cls, qconfig))


@dataclass(frozen=True, kw_only=True)
class QuantizerTraits:
    """What a `Quantizer` may say of itself, as attributes of these names. `FakeQuantize` has all.

    Attributes:
        for_weight: Whether it rounds a weight, and so needs no calibration.
        per_token: Whether it finds a scale for each token as the model runs.
        weight_only: Whether it leaves an input float for a layer with rounded weights.
    """

    for_weight: bool = False
    per_token: bool = False
    weight_only: bool = False

    @classmethod
    def of(cls, quantizer: Observer) -> Self:
        return cls(**_members(cls, quantizer))
