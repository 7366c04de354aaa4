"""The quantizers of layers and of functional sites."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import quant_qat_modules as qat
from quant_observers import FakeQuantize, MinMaxObserver, QConfig, QConfigTraits, QuantSpec

from .._per_token import token_steps

_OUTLYING = 50  # One channel in so many may be an outlier.
_MOST_NOISE = 10 ** (-15 / 10)  # Of the other channels' energy. Most layers have 20 to 40 dB.


class PerTokenQuantize(FakeQuantize):
    """Rounds each token by its own range. Its extremes only tell that it was reached.

    A few channels may be so large in every token that rounding drowns the others, as in front of
    GPT-2's last layer. Once calibration has shown that, the input stays float.

    Attributes:
        noise: The mean share of noise in those others, and the number of tokens that showed it.
    """

    per_token = True
    noise: Tensor

    def __init__(self, bits: int, needs_no_data: bool = False) -> None:
        super().__init__(MinMaxObserver(QuantSpec(bits=bits)))
        self._add_buffer("noise", 2)
        if needs_no_data:
            self.fit_input(1.0, 0)

    @property
    def _most_noise(self) -> float:
        """Fewer bits are noisier everywhere, and that is the user's choice."""
        return _MOST_NOISE * 4.0 ** (8 - self.spec.bits)

    @property
    def weight_only(self) -> bool:  # type: ignore[override]
        return bool(self.noise[0] > self._most_noise)

    def forward(self, x: Tensor) -> Tensor:
        if self.observer_enabled and not torch.compiler.is_compiling():
            self.observer(x.detach())
            # Training must not change what is simulated halfway.
            if x.numel() and not (self.training and torch.is_grad_enabled()):
                self._measure_noise(x.detach().float().reshape(-1, x.shape[-1]))
        if not self.fake_quant_enabled or not x.numel():
            return x
        steps, scales = token_steps(x, self.spec.qmax)
        is_drowned = self.noise[0].to(x.device) > self._most_noise
        rounded = x.detach().where(is_drowned, (steps * scales).to(x.dtype))
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def _measure_noise(self, tokens: Tensor) -> None:
        steps, scales = token_steps(tokens, self.spec.qmax)
        count = tokens.shape[1] - tokens.shape[1] // _OUTLYING
        others = tokens.square().topk(count, largest=False, sorted=False).values.sum(1)
        shares = ((steps * scales - tokens).square().sum(1) / others).nan_to_num(0).clamp(max=1)
        self.noise[1] += len(tokens)
        self.noise[0] += (
            (shares.mean().to(self.noise) - self.noise[0]) * len(tokens) / self.noise[1]
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if prefix + "observed_scale" in state_dict:  # Earlier releases always rounded.
            state_dict.setdefault(prefix + "noise", torch.zeros_like(self.noise))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "noise" not in self._buffers:
            self._add_buffer("noise", 2)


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
