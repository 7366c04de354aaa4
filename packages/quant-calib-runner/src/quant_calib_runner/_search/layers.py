"""The rounded inputs of a model, and the weights that multiply them.

A module pairs them by holding both, as ``input_quantizer`` and ``weight_quantizer``. One that
convolves also has the attributes of a torch.nn convolution.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quant_observers import FakeQuantize
from quant_observers.algorithms import ChannelStats, PixelLevels, patches

from .._kept import count_of
from .._trial import Trial

# The weights of a module, each with its inputs.
_PAIRS = {
    "weight": ("input",),
    "in_proj_weight": ("query", "key", "value"),
    **{f"{name[0]}_proj_weight": (name,) for name in ("query", "key", "value")},
}
_CONV = ("stride", "padding", "dilation", "groups")


@dataclass(eq=False)
class Product:
    """A layer's `weight`, with its output channels first, and the quantizers of what it meets."""

    module: Any
    quantizer: FakeQuantize
    inputs: list[FakeQuantize]
    weight: Tensor

    @property
    def groups(self) -> int:
        return int(self.module.groups) if self.weight.ndim > 2 else 1

    @property
    def filters(self) -> Tensor:
        """``[groups, outputs per group, channels per group, kernel]``."""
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

        if isinstance(conv.padding, str):
            gaps = zip(each(conv.dilation), kernel, strict=True)
            totals = [gap * (size - 1) * (conv.padding == "same") for gap, size in gaps]
        else:
            totals = [2 * size for size in each(conv.padding)]
        sides = [(total + side) // 2 for total in reversed(totals) for side in (0, 1)]
        x = x if x.ndim == self.weight.ndim else x[None]
        x = functional.pad(x, sides, "constant" if mode == "zeros" else mode)
        return patches(x, self.groups, kernel, each(conv.stride), each(conv.dilation))


@dataclass(eq=False)
class Input:
    """A tensor that one or several quantizers round alike.

    Attributes:
        after: How many axes follow its channels, or None if it is not known which those are.
        products: Those that read it.
    """

    quantizers: list[FakeQuantize]
    after: int | None
    stats: ChannelStats
    products: list[Product] = field(default_factory=list)
    levels: PixelLevels = field(default_factory=PixelLevels)

    def along_channels(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (self.after or 0))

    @property
    def is_static(self) -> bool:
        """Whether it has one scale, which is free to choose."""
        first = self.quantizers[0]
        is_own = getattr(first, "per_token", False) or getattr(first, "weight_only", False)
        is_plain = first.spec.axis is None and not first.spec.power_of_two
        is_masked = bool(getattr(first.observer, "masked", 0))
        return is_plain and not is_own and not is_masked and any(self.stats.amax)


def by_channel(x: Tensor, after: int | None, samples: int) -> Tensor:
    """``[samples, channels, values]``. A tensor whose first axis is another counts as one."""
    x = x[..., None] if after is None else x.movedim(-1 - after, -1)
    rows = samples if x.ndim > 1 and len(x) == samples else 1
    return x.reshape(rows, -1, x.shape[-1]).mT


def identity(x: Tensor) -> tuple[Any, ...]:
    """Equal for views of the same values, while one of them is alive."""
    return x.data_ptr(), x.shape, x.stride(), 0 if x.is_inference() else x._version


@contextmanager
def hooked(hooks: Mapping[FakeQuantize, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """Each is given its quantizer's input, and may return another output for it."""

    def call(hook: Any, quantizer: nn.Module, args: tuple[Tensor], output: Tensor) -> Any:
        if not args[0].numel():
            return None
        with torch.autocast(args[0].device.type, enabled=False):
            return hook(args[0])

    with ExitStack() as stack:
        for quantizer, hook in hooks.items():
            stack.enter_context(quantizer.register_forward_hook(partial(call, hook)))
        yield


def find_inputs(trial: Trial, batches: Sequence[Any]) -> list[Input]:
    """With what they held in the float model."""
    ours = [site.member for site in trial.sites if isinstance(site.member, FakeQuantize)]
    weights = _weights(trial, [x for x in ours if x.for_weight], batches)
    products = list(_products(trial.model, set(ours), weights))
    inputs = {}
    for quantizer in (x for x in ours if not x.for_weight):
        axes = {x.weight.ndim - 2 for x in products if quantizer in x.inputs}
        inputs[quantizer] = Input(
            [quantizer], axes.pop() if len(axes) == 1 else None, ChannelStats()
        )
    calls: dict[FakeQuantize, list[Any]] = {quantizer: [] for quantizer in inputs}
    alive: list[Tensor] = []

    def see(quantizer: FakeQuantize, x: Tensor) -> None:
        site = inputs[quantizer]
        site.stats.update(values := by_channel(x, site.after, samples))
        if site.after == 2:
            site.levels.update(values)
        calls[quantizer].append((number, identity(x)))
        alive.append(x)

    with hooked({quantizer: partial(see, quantizer) for quantizer in inputs}):
        for number, batch in enumerate(batches):  # noqa: B007
            samples = count_of(batch)
            trial.run(batch)
            alive.clear()
    # ncnn rounds a tensor once for all its readers if they agree.
    joined: dict[Any, Input] = {}
    for quantizer, found in ((q, x) for q, x in inputs.items() if calls[q]):
        key = (*calls[quantizer], type(quantizer), quantizer.spec, found.after)
        if (first := joined.setdefault(key, found)) is not found:
            first.quantizers.append(quantizer)
    for found in joined.values():
        found.products = [x for x in products if set(x.inputs) <= set(found.quantizers)]
        if {q for x in found.products for q in x.inputs} != set(found.quantizers):
            found.products = []
    return list(joined.values())


def _weights(
    trial: Trial, quantizers: Sequence[FakeQuantize], batches: Sequence[Any]
) -> dict[FakeQuantize, Tensor]:
    """Those that are the same in every call."""
    found: dict[FakeQuantize, Tensor] = {}
    varying = set()

    def see(quantizer: FakeQuantize, weight: Tensor) -> None:
        first = found.setdefault(quantizer, weight.detach())
        if identity(first) != identity(weight) and not torch.equal(first, weight):
            varying.add(quantizer)

    trial.round(())
    with hooked({quantizer: partial(see, quantizer) for quantizer in quantizers}):
        for number, batch in enumerate(batches):
            if number < 2 or len(found) < len(quantizers):
                trial.run(batch)
    return {quantizer: x for quantizer, x in found.items() if quantizer not in varying}


def _products(
    model: nn.Module, rounding: set[FakeQuantize], weights: Mapping[FakeQuantize, Tensor]
) -> Iterator[Product]:
    for module in model.modules():
        for name, input_names in _PAIRS.items():
            members: list[Any] = [
                module._modules.get(f"{x}_quantizer") for x in (name, *input_names)
            ]
            quantizer, *inputs = members
            if quantizer not in weights or not rounding.issuperset(inputs):
                continue
            spec, weight = quantizer.spec, weights[quantizer]
            is_free = spec.axis == 0 and spec.symmetric and spec.signed and not spec.power_of_two
            if is_free and (weight.ndim == 2 or all(hasattr(module, x) for x in _CONV)):
                yield Product(module, quantizer, inputs, weight)
