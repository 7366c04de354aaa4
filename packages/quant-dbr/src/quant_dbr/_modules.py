"""Copying a model, and changing what its modules are without changing which objects they are."""

import copy
from typing import Any

from torch import Tensor, nn

from ._errors import DbrError


def copied(model: nn.Module) -> nn.Module:
    # deepcopy refuses the results of earlier calls that a model in training has kept.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module._buffers.values())
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise DbrError(
            f"{type(model).__name__} cannot be copied: {error}. Pass inplace=True."
        ) from error


def become(module: nn.Module, other: nn.Module) -> None:
    """Turn `module` into `other`, for all who hold it and for the handles of its hooks."""
    state = dict(vars(other))
    for name, old in vars(module).items():
        if isinstance(old, dict) and isinstance(new := state.get(name), dict) and new is not old:
            old.clear()
            old.update(new)
            state[name] = old
    vars(module).clear()
    vars(module).update(state)
    module.__class__ = type(other)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile."""
    if not isinstance(model, nn.Module):
        raise DbrError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(path + ".")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the parameter with this full name, and its attribute."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
