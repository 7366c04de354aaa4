"""The modules whose work the kernel of the convolution before them does."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._watch.steps import Step, activation_step, norm_step
from .layers import Int8Conv2d
from .pending import Pending, Work, as_tensor, resolved
from .weight import Constants


class FoldedNorm(Constants):
    """What is left of a BatchNorm: ``x * factor + shift``."""

    factor: Tensor
    shift: Tensor

    @classmethod
    def take_over(cls, norm: Any) -> None:
        step = norm_step(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps)
        norm._parameters.clear()
        norm._buffers.clear()
        norm.__class__, norm.cache = cls, {}
        norm.register_buffer("factor", step.factor)
        norm.register_buffer("shift", step.shift)

    def step(self, work: Work) -> Step | None:
        if Step not in self.cache:
            self.cache[Step] = Step("batch_norm", self.factor, self.shift)
        return self.cache[Step] if work.job.shape[1] == self.num_features else None

    def forward(self, input: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if type(input) is Pending and (y := input.then(self.step(input.work))) is not None:
                return y
            shift, factor = (x.view(-1, *[1] * (input.ndim - 2)) for x in (self.shift, self.factor))
            return torch.addcmul(shift, resolved(input), factor).to(input.dtype)


class _Fusing:
    """The stock module would get the same result, by a much longer way."""

    def step(self: Any, work: Work) -> Step:
        limits = (self.min_val, self.max_val) if self._step == "hardtanh" else ()
        return activation_step(self._step, limits, self.inplace)

    def forward(self, input: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if type(input) is Pending and (y := input.then(self.step(input.work))) is not None:
                return y
        return super().forward(input)  # type: ignore[misc,no-any-return]


class FusedReLU(_Fusing, nn.ReLU):
    _step = "relu"


class FusedReLU6(_Fusing, nn.ReLU6):
    _step = "hardtanh"


class FusedHardswish(_Fusing, nn.Hardswish):
    _step = "hardswish"


class FusedSiLU(_Fusing, nn.SiLU):
    _step = "silu"


_FUSING: dict[type, type[nn.Module]] = {
    kind.__bases__[1]: kind for kind in (FusedReLU, FusedReLU6, FusedHardswish, FusedSiLU)
}
_STEPS = {FoldedNorm, *_FUSING.values()}
_OURS = {Int8Conv2d, *_STEPS}
_SEQUENCE = "_quant_sequence"
_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)


def speed_up(module: nn.Module) -> None:
    """Let a stock activation or sequence be fused."""
    module.__class__ = _FUSING.get(type(module), type(module))
    if type(module).forward is nn.Sequential.forward and "forward" not in vars(module):
        vars(module).update({"forward": functools.partial(_run_sequence, module), _SEQUENCE: True})


def _run_sequence(sequence: nn.Module, input: Any) -> Any:
    """`nn.Sequential.forward`, without the calls and tensors that no hook would see.

    They would take a third of the time of a network like MobileNet.
    """
    return as_tensor(_run(sequence, input, any(_GLOBAL_HOOKS)))


def _run(sequence: Any, x: Any, is_watched: bool) -> Any:
    for module in sequence._modules.values():
        kind = type(module)
        if not (is_watched or module._forward_hooks or module._forward_pre_hooks):
            if kind is Int8Conv2d:
                x = module.start(x)
                continue
            if kind in _STEPS and type(x) is Work:
                with torch._C.DisableTorchFunction():
                    if x.take(module.step(x)):
                        continue
            elif _is_all_ours(module):
                x = _run(module, x, is_watched)
                continue
        x = module(as_tensor(x))
    return x


def _is_all_ours(module: Any) -> bool:
    return _SEQUENCE in module.__dict__ and _OURS.issuperset(map(type, module._modules.values()))
