"""What all quantized layers share. Each is this class in front of its torch.nn class."""

import copy
import warnings
from contextlib import suppress
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from quant_observers import FakeQuantize, NonFiniteError, QConfig, QConfigTraits

from ._compat import Kept, adopt_fake_quant, apply_relu, positional_qconfig, without_relu
from ._quantizers import check_qconfig, input_quantizer, weight_quantizer
from ._settings import default_qconfig

ModuleT = TypeVar("ModuleT", bound=nn.Module)
SUFFIX = "_quantizer"


class QuantLayer(nn.Module):
    """Takes the arguments of the float layer, and `qconfig`.

    Each quantized input and weight ``name`` has its quantizer in the attribute ``name_quantizer``.
    """

    _version = 2  # Version 1 is a float layer's state dict, or a folding layer's flat one.
    _in_fast_path = False  # Whether nn.TransformerEncoderLayer may use its weights directly.
    _config = Kept(None)
    corrects_bias = False  # Whether it adds its weight quantizer's `bias_correction`.

    def __init__(self, *args: Any, qconfig: QConfig | None = None, **kwargs: Any) -> None:
        args, qconfig = positional_qconfig(args, qconfig)
        super().__init__(*args, **kwargs)
        self._attach(default_qconfig() if qconfig is None else qconfig)

    @property
    def qconfig(self) -> QConfig | None:
        """The config that made the quantizers. Setting it does not change them."""
        return self._config.qconfig

    @qconfig.setter
    def qconfig(self, qconfig: QConfig | None) -> None:
        self._config = Kept(qconfig)

    @qconfig.deleter
    def qconfig(self) -> None:
        vars(self).pop("qconfig", None)  # That of the float layer.
        self._config = Kept(None)

    @property
    def weight_fake_quant(self) -> Any:
        """torch.ao's name for `weight_quantizer`."""
        return self.weight_quantizer

    @classmethod
    def from_float(cls, module: nn.Module, qconfig: QConfig | None = None) -> Self:
        """The quantized form of `module`, which is unchanged but shares its parameters with it.

        `qconfig` falls back on ``module.qconfig``.
        """
        if (rest := without_relu(module)) is not None:
            layer = cls.from_float(rest, required_qconfig(qconfig, *module.modules()))
            layer.register_forward_hook(apply_relu)
            return layer
        cls._check_float(module)
        layer = recast(module, cls)
        layer._attach(required_qconfig(qconfig, module))
        return layer

    def to_float(self) -> nn.Module:
        """The plain torch.nn layer, with the same parameters: shared, and not rounded."""
        layer = recast(self, self._float_class())
        for name in self._quantizer_names():
            delattr(layer, name)
        vars(layer).pop("_config", None)
        for hooks in (layer._forward_pre_hooks, layer._load_state_dict_post_hooks):
            for key, hook in list(hooks.items()):
                if hook in (_bar_fast_path, _after_loading):
                    del hooks[key]
        return layer

    @classmethod
    def _float_class(cls) -> type[nn.Module]:
        return next(x for x in cls.__mro__ if x.__module__.startswith("torch.nn.modules."))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not mode:
            self._follow_weights()
        return self

    def _inputs(self) -> list[str]:
        return ["input"]

    def _weights(self) -> dict[str, Tensor]:
        """The weights by name, each with its output channels first."""
        return {"weight": self.weight}  # type: ignore[dict-item]

    def _deployed_weights(self) -> dict[str, Tensor]:
        return self._weights()

    def _quantized(self, name: str, x: Tensor) -> Tensor:
        quantizer = getattr(self, name + SUFFIX)
        if x.is_nested:  # As nn.TransformerEncoder makes of a padded batch.
            rows = x.unbind()
            parts = quantizer(torch.cat(rows)).split([len(row) for row in rows])
            return torch.nested.as_nested_tensor(list(parts), layout=x.layout)
        return quantizer(x)  # type: ignore[no-any-return]

    def _corrected(self, bias: Tensor | None, like: Tensor) -> Tensor | None:
        quantizer: Any = self.weight_quantizer
        correction: Tensor | None = getattr(quantizer, "bias_correction", None)
        if correction is None or not quantizer.fake_quant_enabled:
            return bias
        return (correction if bias is None else bias + correction).to(like.dtype)

    def _attach(self, qconfig: QConfig) -> None:
        """Turn what is so far a float layer into a quantized one."""
        check_qconfig(qconfig)
        self._config = Kept(qconfig)
        weights = self._weights()
        device = next((weight.device for weight in weights.values()), None)
        for name in self._inputs():
            setattr(self, name + SUFFIX, input_quantizer(qconfig, device))
        for name, weight in weights.items():
            setattr(self, name + SUFFIX, weight_quantizer(qconfig, weight))
        for name in self._quantizer_names():
            if isinstance(quantizer := getattr(self, name), nn.Module):
                quantizer.train(self.training)
        if reason := QConfigTraits.of(qconfig).float_reason(self):
            self._stay_float(reason, has_weights=bool(weights))
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]
        if self._in_fast_path:
            self.register_forward_pre_hook(_bar_fast_path)

    def _stay_float(self, reason: str, has_weights: bool) -> None:
        for name in self._quantizer_names():
            getattr(self, name).enable_fake_quant(False)
        if has_weights:
            warnings.warn(
                f"{type(self).__name__} stays float, with its quantizers switched off: {reason}. "
                "Pass another runtime's config, or get_qconfig('ncnn', every_layer=True).",
                stacklevel=4,
            )

    @classmethod
    def _check_float(cls, module: nn.Module) -> None:
        expected = cls._float_class()
        kind = type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module)
        kind = nn.Linear if kind is NonDynamicallyQuantizableLinear else kind
        if kind is expected:
            return
        if isinstance(module, QuantLayer):
            fix = " Call to_float() on it first."
        elif isinstance(module, expected):
            fix = (
                " Its own code would be lost. Run a lazy layer once, or "
                "derive your class from the quantized one."
            )
        else:
            fix = ""
        raise TypeError(
            f"{cls.__name__}.from_float needs a torch.nn.{expected.__name__}; got "
            f"{kind.__module__}.{kind.__name__}.{fix}"
        )

    def _quantizer_names(self) -> list[str]:
        return [name for name in (*self._modules, *vars(self)) if name.endswith(SUFFIX)]

    def _follow_weights(self) -> None:
        """An export runs no observers, so the last optimizer step must reach the scales before."""
        with torch.no_grad():
            for name, weight in self._deployed_weights().items():
                quantizer = getattr(self, name + SUFFIX)
                if isinstance(quantizer, FakeQuantize) and not weight.is_meta:
                    with suppress(NonFiniteError):  # Not set yet, or the next call will raise.
                        quantizer.follow(weight)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        migrated = self._migrate(state_dict, prefix)
        if not migrated and (version := local_metadata.get("version", 1)) > self._version:
            name = prefix.rstrip(".") or type(self).__name__
            raise ValueError(
                f"The state of {name!r} has version {version}, and this quant-qat-modules reads "
                f"up to {self._version}. Upgrade it."
            )
        adopt_fake_quant(state_dict, prefix, self._modules.get("weight_quantizer"))
        quantizers = {f"{prefix}{name}.": getattr(self, name) for name in self._quantizer_names()}
        if not any(key.startswith(tuple(quantizers)) for key in state_dict):
            # A float checkpoint: the quantizers keep what they have. Only some missing is an error.
            for start, quantizer in quantizers.items():
                if isinstance(quantizer, nn.Module):
                    state_dict.update(quantizer.state_dict(prefix=start))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _migrate(self, state_dict: dict[str, Any], prefix: str) -> bool:
        """Rename the keys of an older layout in place, and say whether there were any."""
        return False


def recast(module: nn.Module, kind: type[ModuleT]) -> ModuleT:
    """A module of another class with the same attributes. Changing either leaves the other."""
    if parametrize.is_parametrized(module):  # Its class holds the properties that compute weights.
        members = {k: x for k, x in vars(type(module)).items() if k != "__module__"}
        kind = type(f"Parametrized{kind.__name__}", (kind,), members)
    twin = kind.__new__(kind)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    vars(twin).pop("_compiled_call_impl", None)  # It would run the module that it was made for.
    return twin


def required_qconfig(qconfig: QConfig | None, *modules: nn.Module) -> QConfig:
    for found in (qconfig, *(getattr(module, "qconfig", None) for module in modules)):
        if found is not None:
            return found
    raise ValueError(
        f"from_float needs a config for this {type(modules[0]).__name__}. Pass qconfig=, such as "
        "quant_observers.get_qconfig('ncnn'), or set module.qconfig."
    )


def _after_loading(layer: QuantLayer, incompatible_keys: object) -> None:
    if not layer.training:
        layer._follow_weights()


def _bar_fast_path(layer: nn.Module, args: object) -> None:
    """nn.TransformerEncoderLayer skips its children in inference, unless one of them has a hook."""
