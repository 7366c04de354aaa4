"""The rounded inputs of a model, and the weights that multiply them.

A module pairs them by holding both, as ``input_quantizer`` and ``weight_quantizer``. One that
convolves also has the attributes of a torch.nn convolution.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize
from quant_observers.algorithms import InputQParams, PixelLevels
from quant_observers.search import Site

from .._trial import Trial
from .products import TorchProduct

# The weights of a module, each with its inputs.
_PAIRS = {
    "weight": ("input",),
    "in_proj_weight": ("query", "key", "value"),
    **{f"{name[0]}_proj_weight": (name,) for name in ("query", "key", "value")},
}
_CONV = ("stride", "padding", "dilation", "groups")


@dataclass(eq=False, kw_only=True)
class TorchSite(Site):
    """A tensor that one or several `quantizers` round alike."""

    quantizers: list[FakeQuantize]
    products: list[TorchProduct]

    def pixel_grid(self, steps: Tensor, blacks: Tensor) -> InputQParams | None:
        """A grid with whole zero points. A bias can take off the constant error that is left."""
        spec = self.quantizers[0].spec
        is_corrected = self.products and all(x.corrects_bias for x in self.products)
        if spec.bits != 8 or not (self.is_affine or self.may_shift) or not is_corrected:
            return None
        whole, scale = (blacks / steps).round(), float(steps.max())
        zero_points = spec.qmax - 255 - whole  # With 255 levels, black is one too light.
        if zero_points.min() < spec.qmin - 1 or zero_points.max() > spec.qmax:
            return None
        zero_points = zero_points.clamp(min=spec.qmin)  # If black is zero, white gives way instead.
        # A mean such as 127.5 puts every pixel halfway between two steps.
        off = whole - blacks / steps
        offset = (off / 2).float() if off.abs().max() > 0.49 else None
        zero = int(zero_points.max())
        factors, shifts = (scale / steps).float(), (zero_points - zero).float()
        return InputQParams(scale, zero, factors, spec.qmin, spec.qmax, shifts, offset)

    def apply(self, grid: InputQParams) -> None:
        """Give the quantizers this grid."""
        like, shape = self.quantizers[0].observed_scale, (-1, *[1] * (self.sizes or 0))
        tensors = grid.channel_scale, grid.channel_zero_point, grid.rounding_offset
        per_channel = [None if x is None else x.to(like).reshape(shape) for x in tensors]
        for quantizer in self.quantizers:
            quantizer.fit_input(grid.scale, grid.zero_point, *per_channel)


def _site(
    quantizers: list[FakeQuantize], products: list[TorchProduct], sizes: int | None
) -> TorchSite:
    first, spec, grid = quantizers[0], quantizers[0].spec, None
    has_one_scale = spec.axis is None and not first.per_token and not first.weight_only
    if has_one_scale and not spec.power_of_two and not getattr(first.observer, "masked", 0):
        scale, zero_point = first.calculate_qparams()
        grid = InputQParams(float(scale), int(zero_point), None, spec.qmin, spec.qmax)
    return TorchSite(
        quantizers=quantizers,
        products=products,
        grid=grid,
        sizes=sizes,
        is_affine=not spec.symmetric,
        # ncnn's is the one symmetric grid that can be given a zero point. With fewer bits it is
        # clipped there, at limits that all channels share.
        may_shift=spec.rounding == "half_away",
        may_scale=spec.bits == 8,
        levels=PixelLevels() if sizes == 2 else None,
    )


def identity(x: Tensor) -> tuple[Any, ...]:
    """A key that is equal for views of the same values, while one of them is alive."""
    return x.data_ptr(), x.shape, x.stride(), 0 if x.is_inference() else x._version


@contextmanager
def hooked(hooks: Mapping[FakeQuantize, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """A block in which each hook sees its quantizer's input, and may return another output."""

    def call(hook: Any, quantizer: nn.Module, args: tuple[Tensor], output: Tensor) -> Any:
        if not args[0].numel():
            return None
        with torch.autocast(args[0].device.type, enabled=False):
            return hook(args[0])

    with ExitStack() as stack:
        for quantizer, hook in hooks.items():
            stack.enter_context(quantizer.register_forward_hook(partial(call, hook)))
        yield


def find_sites(trial: Trial, batches: Sequence[Any]) -> list[TorchSite]:
    """The rounded inputs that these batches reach."""
    ours = [site.member for site in trial.sites if isinstance(site.member, FakeQuantize)]
    weights = _weights(trial, [x for x in ours if x.for_weight], batches)
    products = list(_products(trial.model, set(ours), weights))
    calls: dict[FakeQuantize, list[Any]] = {x: [] for x in ours if not x.for_weight}
    alive: list[Tensor] = []

    def see(quantizer: FakeQuantize, x: Tensor) -> None:
        calls[quantizer].append((number, identity(x)))
        alive.append(x)

    with hooked({quantizer: partial(see, quantizer) for quantizer in calls}):
        for number, batch in enumerate(batches):  # noqa: B007
            trial.run(batch)
            alive.clear()
    # ncnn rounds a tensor once for all its readers if they agree.
    joined: dict[tuple[Any, ...], list[FakeQuantize]] = {}
    for quantizer in filter(calls.get, calls):
        axes = {x.weight.ndim - 2 for x in products if quantizer in x.inputs}
        sizes = axes.pop() if len(axes) == 1 else None
        joined.setdefault((*calls[quantizer], type(quantizer), quantizer.spec, sizes), []).append(
            quantizer
        )
    sites = []
    for (*_, sizes), quantizers in joined.items():
        readers = [x for x in products if set(x.inputs) <= set(quantizers)]
        has_all = {quantizer for x in readers for quantizer in x.inputs} == set(quantizers)
        sites.append(_site(quantizers, readers if has_all else [], sizes))
    return sites


def _weights(
    trial: Trial, quantizers: Sequence[FakeQuantize], batches: Sequence[Any]
) -> dict[FakeQuantize, Tensor]:
    """The weights that are the same in every call."""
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
) -> Iterator[TorchProduct]:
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
                yield TorchProduct(module, quantizer, inputs, weight)
