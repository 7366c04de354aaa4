"""A convolution and the BatchNorm after it, quantized as the one layer that will be deployed."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from quant_observers import QConfig

from . import _conv
from ._compat import positional_norm, without_relu
from ._conv import ConvLayer
from ._layer import recast, required_qconfig
from ._steady import Steady

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Keys of other layouts: the older flat one, and that of the float Sequential(conv, bn).
_RENAMED = {
    **{"gamma": "bn.weight", "beta": "bn.bias", "0.weight": "weight", "0.bias": "bias"},
    **{name: f"bn.{name}" for name in _STATISTICS},
    **{f"1.{name}": f"bn.{name}" for name in ("weight", "bias", *_STATISTICS)},
}
_LEAST_FACTOR = 1e-18  # Dividing a gradient by less could overflow.


class FoldingLayer(ConvLayer):
    """Takes the convolution's arguments, and by keyword the BatchNorm's and `freeze_bn`.

    Attributes:
        bn: The BatchNorm.
        freeze_bn: Whether it uses its running statistics, and leaves them alone, in training too.
    """

    bn: nn.modules.batchnorm._BatchNorm
    freeze_bn = False

    def __init__(
        self,
        *args: Any,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze_bn: bool = False,
        qconfig: QConfig | None = None,
        **kwargs: Any,
    ) -> None:
        args, older = positional_norm(args, "Transpose" in self._float_class().__name__)
        eps, momentum = older.get("eps", eps), older.get("momentum", momentum)
        super().__init__(*args, qconfig=older.get("qconfig", qconfig), **kwargs)
        like: dict[str, Any] = {"device": self.weight.device, "dtype": self.weight.dtype}
        norm = _NORMS[len(self.kernel_size) - 1]
        self._set_bn(norm(self.out_channels, eps, momentum, affine, track_running_stats, **like))
        if older.get("freeze_bn", freeze_bn):
            self.freeze_bn_stats()

    @classmethod
    def from_float(cls, module: nn.Module, qconfig: QConfig | None = None) -> Self:
        """Build it from ``Sequential(conv, bn)``, whose parameters and statistics it shares.

        A BatchNorm in eval mode beside a convolution in training mode counts as frozen.
        """
        if without_relu(module) is not None:
            return super().from_float(module, qconfig)
        if not isinstance(module, nn.Sequential) or len(module) != 2:
            raise TypeError(
                f"{cls.__name__}.from_float needs a Sequential of a convolution and its "
                f"BatchNorm, and nothing else; got {module!r}"
            )
        conv, bn = module
        layer = super().from_float(conv, required_qconfig(qconfig, module, conv))
        layer._set_bn(recast(bn, type(bn)))
        layer.freeze_bn = conv.training and not bn.training
        return layer

    def fold(self) -> ConvLayer:
        """The plain quantized layer that computes what this one does in eval mode.

        It has new parameters, and the very same quantizers.
        """
        if nn.utils.parametrize.is_parametrized(self):
            raise TypeError(
                f"{type(self).__name__} cannot fold with its parametrizations. Call "
                "torch.nn.utils.parametrize.remove_parametrizations on it first."
            )
        plain: Any = next(c for c in type(self).__mro__ if not issubclass(c, FoldingLayer))
        layer: ConvLayer = recast(self, plain)
        del layer.bn
        for name in ("freeze_bn", "_steady"):
            vars(layer).pop(name, None)
        with torch.no_grad():
            filters, bias = self._folded()
        trains = self.weight.requires_grad
        layer.weight = nn.Parameter(self._swap_channels(filters).contiguous(), trains)
        layer.bias = nn.Parameter(bias, trains)
        layer._follow_weights()
        return layer

    @staticmethod
    def transform(layer: "FoldingLayer") -> ConvLayer:
        """``layer.fold()``."""
        return layer.fold()

    def reset_running_stats(self) -> None:
        self.bn.reset_running_stats()

    def reset_bn_parameters(self) -> None:
        """The statistics, gamma and beta, as in a new BatchNorm."""
        self.bn.reset_parameters()

    def to_float(self) -> nn.Module:
        """The plain torch.nn convolution, with the BatchNorm folded into new parameters."""
        return self.fold().to_float()

    def freeze_bn_stats(self) -> Self:
        """Use the running statistics in training too, and stop updating them."""
        self.freeze_bn = True
        self.bn.eval()
        return self

    def update_bn_stats(self) -> Self:
        """Undo `freeze_bn_stats`."""
        self.freeze_bn = False
        self.bn.train(self.training)
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_bn:
            self.bn.eval()
        return self

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """Convolve and normalize. `output_size` is for transposed convolutions."""
        if self.freeze_bn or not self.bn.training:
            filters, folded_bias = self._folded()
            bias = self._corrected(folded_bias, filters)
            return self._convolve(input, self._quantized("weight", filters), bias, output_size)
        y: Tensor = self.bn(self._convolve(input, self._unfolded(), self.bias, output_size))
        return y

    def _set_bn(self, bn: nn.Module) -> None:
        norm = _NORMS[len(self.kernel_size) - 1]
        if type(bn) not in (norm, nn.SyncBatchNorm):
            raise TypeError(
                f"{type(self).__name__} folds a torch.nn.{norm.__name__}; got {type(bn).__name__}."
            )
        if not bn.track_running_stats:
            raise ValueError(
                f"{type(self).__name__} cannot fold with track_running_stats=False: there would "
                "be no statistics to deploy. Use the plain layer and a separate BatchNorm."
            )
        if bn.num_features != self.out_channels:
            raise ValueError(
                f"The BatchNorm has num_features={bn.num_features}, but the convolution has "
                f"out_channels={self.out_channels}. Give the pair that belongs together."
            )
        self.add_module("bn", bn)
        self._steady = Steady()

    def _deployed_weights(self) -> dict[str, Tensor]:
        return {"weight": self._folded()[0]}

    def _factor(self) -> Tensor:
        """What the BatchNorm multiplies each output channel by, in float32 at least."""
        variance: Any = self.bn.running_var
        factor: Tensor = variance.to(torch.promote_types(variance.dtype, torch.float32))
        factor = (factor + self.bn.eps).rsqrt()
        return factor if self.bn.weight is None else factor * self.bn.weight

    def _folded(self) -> tuple[Tensor, Tensor]:
        """The filters and bias of the one convolution that also does the BatchNorm's work."""
        filters, factor = self._filters(), self._factor()
        mean: Any = self.bn.running_mean
        bias = (-mean if self.bias is None else self.bias - mean) * factor
        if self.bn.bias is not None:
            bias = bias + self.bn.bias
        return (filters * _per_filter(factor, filters)).to(filters.dtype), bias.to(filters.dtype)

    def _unfolded(self) -> Tensor:
        """Filters that were rounded in their folded form, for a BatchNorm on batch statistics."""
        filters = self._filters()
        # A constant: gamma learns through the BatchNorm, and not through the rounding.
        factor = _per_filter(self._steady.hold(self._factor().detach()), filters)
        folded = filters * factor
        rounded = self._quantized("weight", folded)
        if rounded is folded:  # Quantization is off.
            return filters
        # Where gamma is 0 there is nothing to divide by, nor any rounding error to deploy. The
        # float filter gives gamma the gradient with which it can leave 0.
        vanished = factor.abs() < _LEAST_FACTOR
        restored = rounded * factor.reciprocal().masked_fill(vanished, 0)
        if not vanished.is_cpu or torch.compiler.is_compiling() or vanished.any():
            restored = restored.addcmul(filters, vanished.to(factor.dtype))
        return restored.to(filters.dtype)

    def _migrate(self, state_dict: dict[str, Any], prefix: str) -> bool:
        keys = ((prefix + old, prefix + new) for old, new in _RENAMED.items())
        renames = [(old, new) for old, new in keys if old in state_dict and new not in state_dict]
        for old, new in renames:
            state_dict[new] = state_dict.pop(old)
        return bool(renames)


def freeze_bn_stats(model: nn.Module) -> None:
    """Freeze the statistics of every BatchNorm in `model`, folded or not. It suits `apply`."""
    for module in model.modules():
        if isinstance(module, FoldingLayer):
            module.freeze_bn_stats()
        for child in _separate_norms(module):
            if _stay_frozen not in child._forward_pre_hooks.values():
                child.register_forward_pre_hook(_stay_frozen)


def update_bn_stats(model: nn.Module) -> None:
    """Undo `freeze_bn_stats`."""
    for module in model.modules():
        if isinstance(module, FoldingLayer):
            module.update_bn_stats()
        for child in _separate_norms(module):
            for key, hook in list(child._forward_pre_hooks.items()):
                if hook is _stay_frozen:
                    del child._forward_pre_hooks[key]
                    child.train(module.training)


def _separate_norms(parent: nn.Module) -> list[nn.Module]:
    children = () if isinstance(parent, FoldingLayer) else parent.children()
    return [child for child in children if isinstance(child, nn.modules.batchnorm._BatchNorm)]


def _stay_frozen(norm: nn.Module, args: object) -> None:
    """A hook, since `train()` would undo `eval()`."""
    if norm.training:
        norm.training = False


def _per_filter(values: Tensor, filters: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (filters.ndim - 1))


class ConvBn1d(FoldingLayer, _conv.Conv1d):
    """`Conv1d` and the `nn.BatchNorm1d` after it."""


class ConvBn2d(FoldingLayer, _conv.Conv2d):
    """`Conv2d` and the `nn.BatchNorm2d` after it."""


class ConvBn3d(FoldingLayer, _conv.Conv3d):
    """`Conv3d` and the `nn.BatchNorm3d` after it."""


class ConvTransposeBn1d(FoldingLayer, _conv.ConvTranspose1d):
    """`ConvTranspose1d` and the `nn.BatchNorm1d` after it."""


class ConvTransposeBn2d(FoldingLayer, _conv.ConvTranspose2d):
    """`ConvTranspose2d` and the `nn.BatchNorm2d` after it."""


class ConvTransposeBn3d(FoldingLayer, _conv.ConvTranspose3d):
    """`ConvTranspose3d` and the `nn.BatchNorm3d` after it."""
