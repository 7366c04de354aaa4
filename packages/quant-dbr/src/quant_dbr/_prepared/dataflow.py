"""What becomes of each convolution's output in the example run.

This only decides what is worth trying to fuse. A run in which things go otherwise is still right.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._structure import tensors
from .._watch.ops import writes_in_place
from .._watch.steps import Step, changes_nothing, step_of

_READ_STRIDES = {Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.data_ptr}


@dataclass(frozen=True)
class Chain:
    """The `steps` that alone use a convolution's output, and the next that alone uses theirs."""

    steps: tuple[str, ...] = ()
    consumer: str | None = None
    norm: str | None = None  # The path of the BatchNorm among the steps.


@dataclass(eq=False)
class _Value:
    tensor: Tensor  # Kept, so that no other tensor gets its id.
    uses: list["tuple[Step, _Value, str | None] | str | None"] = field(default_factory=list)


class Dataflow:
    """Follows tensors from op to op while the example runs.

    Attributes:
        needs_plain_layout: Whether the model's result depends on how its tensors lie in memory.
    """

    def __init__(self, model: nn.Module) -> None:
        self._norms = {
            id(module.running_mean): path
            for path, module in model.named_modules()
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
        }
        self._values: dict[int, _Value] = {}
        self._outputs: dict[str, list[_Value]] = {}
        self.needs_plain_layout = False

    def note(
        self, func: Any, args: Any, kwargs: Any, result: Any, conv: str | None, is_site: bool
    ) -> None:
        """One call. `conv` is its name, if it is a convolution that may become int8."""
        in_place = writes_in_place(func) or kwargs.get("inplace", False)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None and (func in _READ_STRIDES or (in_place and _is_reshaped(first))):
            self.needs_plain_layout = True
        if changes_nothing(func, kwargs) or not (in_place or any(True for _ in tensors(result))):
            return
        used = [self._values[id(x)] for x in tensors((args, kwargs)) if id(x) in self._values]
        alone = first is not None and len(used) == 1 and used[0].tensor is first
        step = step_of(func, args, kwargs, args[0].shape) if alone and not is_site else None
        if step is not None:
            norm = self._norms.get(id(args[1])) if step.name == "batch_norm" else None
            used[0].uses.append((step, self._track(result), norm))
            return
        for value in used:
            value.uses.append(conv if alone else None)
        if conv is not None and result.ndim > 2:
            self._outputs.setdefault(conv, []).append(self._track(result))

    def chains(self, output: Any) -> dict[str, Chain]:
        for x in tensors(output):
            if id(x) in self._values:
                self._values[id(x)].uses.append(None)
        found = {name: {_follow(v) for v in values} for name, values in self._outputs.items()}
        return {name: _common(chains) for name, chains in found.items()}

    def _track(self, tensor: Tensor) -> _Value:
        self._values[id(tensor)] = value = _Value(tensor)
        return value


def _is_reshaped(x: Tensor) -> bool:
    """A write to such a view would miss a channels-last tensor, of which it would be a copy."""
    base = x._base
    return (
        base is not None
        and base.ndim >= 4
        and x.shape[-2:] != base.shape[-2:]
        and x.ndim != base.ndim
    )


def _follow(value: _Value) -> Chain:
    steps: list[str] = []
    norm, activated = None, False
    while len(value.uses) == 1 and isinstance(use := value.uses[0], tuple) and not activated:
        step, value, path = use
        steps.append(step.name)
        norm, activated = norm or path, step.activation is not None
    consumer = value.uses[0] if len(value.uses) == 1 else None
    return Chain(tuple(steps), consumer if isinstance(consumer, str) else None, norm)


def _common(chains: set[Chain]) -> Chain:
    """What holds for every call of a shared layer."""
    if len(chains) == 1:
        return chains.pop()
    steps = min((chain.steps for chain in chains), key=len)
    return Chain(steps if all(chain.steps[: len(steps)] == steps for chain in chains) else ())
