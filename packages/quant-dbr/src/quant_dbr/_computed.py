"""Weights that a layer computes from other tensors, as under weight norm or pruning."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm, remove_spectral_norm
from torch.nn.utils.weight_norm import WeightNorm, remove_weight_norm

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)


def _hooked(layer: nn.Module) -> dict[str, Any]:
    """What removes each of torch's older hooks, by the name of the tensor that it computes."""
    found: dict[str, Any] = {}
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            found[hook._tensor_name] = prune.remove
        elif isinstance(hook, WeightNorm):
            found[hook.name] = remove_weight_norm
        elif isinstance(hook, SpectralNorm):
            found[hook.name] = remove_spectral_norm
    return found


def computed_names(layer: nn.Module) -> list[str]:
    """The names of the tensors that `fold` can turn into parameters."""
    if not isinstance(layer, _LAYERS):
        return []
    return [*_hooked(layer), *(layer._modules.get("parametrizations") or ())]  # type: ignore[misc]


def stock_class(layer: nn.Module) -> type[nn.Module]:
    is_wrapped = parametrize.is_parametrized(layer) and isinstance(layer, _LAYERS)
    return type(layer).__bases__[0] if is_wrapped else type(layer)


def fold(layer: Any) -> None:
    """Make each a parameter, with the value that it has in eval mode."""
    for name, remove in _hooked(layer).items():
        if remove is prune.remove:  # It would write to a parameter that other layers may share.
            original = layer.get_parameter(f"{name}_orig")
            setattr(layer, f"{name}_orig", nn.Parameter(original.detach().clone()))
        remove(layer, name)
    for key, hook in list(layer._load_state_dict_pre_hooks.items()):  # torch leaves this behind.
        if type(getattr(hook, "hook", hook)).__name__ == "SpectralNormLoadStateDictPreHook":
            del layer._load_state_dict_pre_hooks[key]
    if parametrize.is_parametrized(layer):
        layer.parametrizations.eval()
        with torch.no_grad():
            values: dict[str, Tensor] = {x: getattr(layer, x) for x in layer.parametrizations}
        # torch's own removal takes the properties off a class that the model's copies share.
        layer.__class__ = stock_class(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value.detach().clone()))
