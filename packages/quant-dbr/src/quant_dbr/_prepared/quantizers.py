"""The quantizers of layers and of functional sites."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import quant_qat_modules as qat
from quant_observers import FakeQuantize, MinMaxObserver, QConfig, QConfigTraits, QuantSpec

from .._per_token import token_steps


class PerTokenQuantize(FakeQuantize):
    """Rounds each token by its own range. Its extremes only tell that it was reached."""

    per_token = True

    def __init__(self, bits: int, needs_no_data: bool = False) -> None:
        super().__init__(MinMaxObserver(QuantSpec(bits=bits)))
        if needs_no_data:
            self.fit_input(1.0, 0)

    def forward(self, x: Tensor) -> Tensor:
        if self.observer_enabled and not torch.compiler.is_compiling():
            self.observer(x.detach())
        if not self.fake_quant_enabled or not x.numel():
            return x
        steps, scales = token_steps(x, self.spec.qmax)
        rounded = (steps * scales).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


@dataclass(frozen=True)
class _PerToken:
    base: QConfig

    def activation(self) -> PerTokenQuantize:
        bits = getattr(made_by(self.base)[0], "spec", QuantSpec()).bits
        return PerTokenQuantize(bits, QConfigTraits.of(self.base).dynamic)

    def weight(self) -> Any:
        return self.base.weight()


def for_products(qconfig: QConfig) -> QConfig:
    """The config as it applies to an op that multiplies matrices."""
    return _PerToken(qconfig) if QConfigTraits.of(qconfig).per_token else qconfig


def made_by(qconfig: QConfig, channels: int = 1) -> tuple[nn.Module, nn.Module]:
    """An input's and a weight's quantizer, checked and set up just as a layer's are."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        layer: Any = qat.Linear(1, channels, qconfig=qconfig, device="cpu")
    return layer.input_quantizer, layer.weight_quantizer


def quantizers_of(module: nn.Module) -> dict[str, Any]:
    """The quantizers of a layer or site, by the name of what they round."""
    members = {**vars(module), **module._modules}.items()
    return {n.removesuffix("_quantizer"): q for n, q in members if n.endswith("_quantizer")}
