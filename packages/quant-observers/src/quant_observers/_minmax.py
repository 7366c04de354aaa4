"""Observers that keep the extremes of what they see."""

from typing import Any

import torch
from torch import Tensor, nn

from ._errors import NonFiniteError, NotObservedError, ObserverError
from ._spec import QuantSpec, qparams_from_amax


class RangeObserver(nn.Module):
    """Tracks the least and greatest value. Both buffers are empty until values arrive."""

    min_val: Tensor
    max_val: Tensor

    def __init__(self, spec: QuantSpec, *, per_channel: bool) -> None:
        super().__init__()
        if per_channel != (spec.axis is not None):
            needed = "an axis, such as QuantSpec(axis=0)" if per_channel else "axis=None"
            raise ValueError(f"{type(self).__name__} needs a spec with {needed}; got {spec}")
        self.spec = spec
        self.register_buffer("min_val", torch.empty(0))
        self.register_buffer("max_val", torch.empty(0))

    def forward(self, x: Tensor) -> Tensor:
        """Record `x`, which may have any shape and dtype, and return it unchanged."""
        if x.numel():
            # Buffers made under inference mode could not be used in training later.
            with torch.inference_mode(False):
                self._observe(x.detach().float())
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Return ``(scale, zero_point)``, each of shape ``[1]`` or ``[channels]``."""
        if not self.max_val.numel():
            raise NotObservedError(
                f"{type(self).__name__} has seen no values. Call it on data that reaches it "
                "before asking for a scale."
            )
        return qparams_from_amax(self._choose_amax(), self.spec)

    def extra_repr(self) -> str:
        return str(self.spec)

    def _choose_amax(self) -> Tensor:
        return self._greatest_magnitude()

    def _greatest_magnitude(self) -> Tensor:
        return torch.maximum(self.max_val.abs(), self.min_val.abs()).float()

    def _observe(self, x: Tensor) -> None:
        if self.spec.axis is None:
            low, high = (extreme.reshape(1) for extreme in x.aminmax())
        else:
            rows = x.movedim(self.spec.axis, 0).reshape(x.shape[self.spec.axis], -1)
            low, high = rows.amin(1), rows.amax(1)
        if not torch.cat([low, high]).isfinite().all():
            raise NonFiniteError(
                f"{type(self).__name__} was given NaN or infinity, which no scale can represent. "
                "Check the data and the layer that made it."
            )
        if self.max_val.numel():
            if len(high) != len(self.max_val):
                raise ObserverError(
                    f"{type(self).__name__} was given {len(high)} channels on axis "
                    f"{self.spec.axis} after {len(self.max_val)}. Use one observer per tensor."
                )
            low = torch.minimum(low, self.min_val.to(low.device))
            high = torch.maximum(high, self.max_val.to(high.device))
        self.min_val, self.max_val = low, high

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # The extremes take their length from the data, so a fresh observer must grow to fit.
        for name in ("min_val", "max_val"):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class MinMaxObserver(RangeObserver):
    """One scale that clips nothing."""

    def __init__(self, spec: QuantSpec | None = None) -> None:
        super().__init__(spec or QuantSpec(), per_channel=False)


class PerChannelMinMaxObserver(RangeObserver):
    """One scale that clips nothing for each index of `spec.axis` (0 by default)."""

    def __init__(self, spec: QuantSpec | None = None) -> None:
        super().__init__(spec or QuantSpec(axis=0), per_channel=True)
