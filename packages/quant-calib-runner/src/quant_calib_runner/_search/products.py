"""A module's weight as the search sees it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from quant_observers import FakeQuantize
from quant_observers.algorithms import Hessian, InputQParams, gptq_round, patches

_SCALE_RATIOS = (1, 1.03, 1.1)


class WeightFit(NamedTuple):
    """The arguments of `FakeQuantize.fit_weight` that say how the weight is rounded."""

    rounded: tuple[Tensor, Tensor] | None = None
    channel_scale: Tensor | None = None


@dataclass(eq=False)
class TorchProduct:
    """The `Product` of a `weight`, with its output channels first, and its `inputs`' quantizers."""

    module: Any
    quantizer: FakeQuantize
    inputs: list[FakeQuantize]
    weight: Tensor

    @property
    def groups(self) -> int:
        return int(self.module.groups) if self.weight.ndim > 2 else 1

    @property
    def filters(self) -> Tensor:
        shape = self.weight.shape
        return self.weight.float().reshape(self.groups, shape[0] // self.groups, shape[1], -1)

    @property
    def has_patches(self) -> bool:
        return not getattr(self.module, "transposed", False)

    @property
    def corrects_bias(self) -> bool:
        return self.has_patches and getattr(self.module, "corrects_bias", False)

    def patches(self, x: Tensor) -> Tensor:
        x, conv = x.float(), self.module
        if self.weight.ndim == 2:
            return patches(x.reshape(-1, x.shape[-1]))
        kernel, mode = self.weight.shape[2:], getattr(conv, "padding_mode", "zeros")

        def each(value: Any) -> list[int]:
            values = list(value) if isinstance(value, Sequence) else [value]
            return values * (len(kernel) // len(values))

        if conv.padding == "same":
            totals = [
                gap * (size - 1) for gap, size in zip(each(conv.dilation), kernel, strict=True)
            ]
        else:
            totals = [2 * size for size in each(0 if conv.padding == "valid" else conv.padding)]
        sides = [(total + side) // 2 for total in reversed(totals) for side in (0, 1)]
        x = x if x.ndim == self.weight.ndim else x[None]
        x = functional.pad(x, sides, "constant" if mode == "zeros" else mode)
        return patches(x, self.groups, kernel, each(conv.stride), each(conv.dilation))

    def round_weights(self, grid: InputQParams | None, hessian: Hessian | None) -> WeightFit:
        factors = self._undoing(grid)
        return WeightFit(self._gptq(factors, hessian) if hessian else None, factors)

    def rounded_filters(self, weights: WeightFit | None) -> Tensor:
        quantizer = copy.deepcopy(self.quantizer)
        quantizer.fit_weight(self.weight, *weights or WeightFit())
        quantizer.enable_fake_quant(True)
        rounded: Tensor = quantizer(self.weight.float())
        return rounded

    def apply(self, weights: WeightFit | None, bias: Tensor | None) -> None:
        """Give the quantizer these integers and this correction."""
        rounded, channel_scale = weights or WeightFit()
        self.quantizer.fit_weight(self.weight, rounded, channel_scale, bias)

    def _undoing(self, grid: InputQParams | None) -> Tensor | None:
        """The factors that undo the input's channel scales, unless each filter's own scale does."""
        if grid is None or grid.channel_scale is None or self.weight.shape[1] == 1:
            return None
        factors = grid.channel_scale.to(self.weight.device).reciprocal()
        factors = factors.view(self.groups, -1, *[1] * (self.weight.ndim - 2))
        if self.groups > 1:
            factors = factors.repeat_interleave(len(self.weight) // self.groups, 0)
        return factors

    def _gptq(self, factors: Tensor | None, hessian: Hessian) -> tuple[Tensor, Tensor]:
        weight, quantizer = self.weight, copy.deepcopy(self.quantizer)
        quantizer.fit_weight(weight, channel_scale=factors)
        least, qmax, taps = quantizer.calculate_qparams()[0], quantizer.spec.qmax, None
        integers, scales = quantizer.integers(weight).reshape(len(weight), -1), least
        if factors is not None:
            taps = factors.reciprocal().expand(weight.shape)
            taps = taps[:: len(weight) // self.groups].reshape(self.groups, 1, -1)
        quantizer.clear_fit()
        is_open = torch.ones_like(least, dtype=torch.bool)
        for ratio in _SCALE_RATIOS:
            if not is_open.any() or not (found := gptq_round(hessian, least * ratio, taps, qmax)):
                break
            # The observer may leave headroom, as for x86 without VNNI. The integers must keep that.
            quantizer.fit_weight(found[0].float().view(weight.shape))
            taken = is_open & (quantizer.observed_scale * qmax < qmax + 1.5)
            integers, scales = (
                found[0].where(taken[:, None], integers),
                found[1].where(taken, scales),
            )
            is_open &= ~taken
        return integers, scales
