"""Passes over the samples that fit integers and biases to what the layers are given."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quant_observers.algorithms import Hessian, bias_correction, gptq_round, patch_sums

from .._trial import Trial
from .grids import Grid
from .layers import Product, hooked

_MATRIX_BYTES, _PASS_BYTES = 2**27 * 3 // 2, 2**29  # For one layer, and for one pass over the data.
_WIDENINGS = (1, 1.03, 1.1)


@dataclass(frozen=True, eq=False)
class Fit:
    """The arguments of `FakeQuantize.fit_weight`."""

    rounded: tuple[Tensor, Tensor] | None = None
    channel_scale: Tensor | None = None
    bias: Tensor | None = None

    def apply(self, product: Product) -> None:
        product.quantizer.fit_weight(product.weight, self.rounded, self.channel_scale, self.bias)


def nearest(product: Product, grid: Grid | None) -> Fit:
    """With weights that undo the input's channel scales, unless each filter's own scale does."""
    if grid is None or grid.channel_scale is None or product.weight.shape[1] == 1:
        return Fit()
    factors = grid.channel_scale.reciprocal().view(
        product.groups, -1, *grid.channel_scale.shape[1:]
    )
    if product.groups > 1:
        factors = factors.repeat_interleave(len(product.weight) // product.groups, 0)
    return Fit(channel_scale=factors)


@dataclass(frozen=True)
class Fitter:
    trial: Trial
    batches: Sequence[Any]

    def gptq(self, fits: Mapping[Product, Fit]) -> dict[Product, Fit]:
        """Each of these layers by itself, on the input that it has in the float model."""
        found = dict(fits)
        for products in _passes([x for x in fits if x.has_patches]):
            hessians = {x: Hessian(x.filters.flatten(2), len(self.batches)) for x in products}
            self._observe(products, lambda p, x, h=hessians: h[p].update(p.patches(x)))  # type: ignore[misc]
            found |= {x: _rounded(x, fits[x], hessians.pop(x)) for x in products}
        return found

    def corrected_biases(
        self, fits: Mapping[Product, Fit], grids: Mapping[Product, Grid]
    ) -> dict[Product, Fit]:
        products = [x for x in fits if x.corrects_bias]
        totals: dict[Product, Any] = {}
        counts = dict.fromkeys(products, 0)

        def see(product: Product, x: Tensor) -> None:
            x, grid = x.float(), grids.get(product)
            # What is clipped off a few values must not be spread over all the others.
            both = (x, x) if grid is None else (grid.clipped(x), grid.rounded(x))
            (exact, count), (seen, _) = (patch_sums(product.patches(x)) for x in both)
            totals[product] = totals.get(product, 0) + torch.stack([exact, seen])
            counts[product] += count

        self._observe(products, see)
        found = dict(fits)
        for product, total in totals.items():
            product.quantizer.enable_fake_quant(True)
            weights = product.weight.float(), product.quantizer(product.weight.float())
            bias = bias_correction(*weights, *(total / counts[product]))
            found[product] = replace(fits[product], bias=bias)
        return found

    def _observe(self, products: Sequence[Product], see: Callable[[Product, Tensor], None]) -> None:
        def show(readers: Sequence[Product], x: Tensor) -> None:
            for product in readers:
                see(product, x)

        readers: dict[Any, list[Product]] = {}
        for product in products:
            readers.setdefault(product.inputs[0], []).append(product)
        self.trial.round(())
        with hooked({quantizer: partial(show, some) for quantizer, some in readers.items()}):
            for batch in self.batches if products else ():
                self.trial.run(batch)


def _rounded(product: Product, fit: Fit, hessian: Hessian) -> Fit:
    weight, quantizer = product.weight, copy.deepcopy(product.quantizer)
    quantizer.fit_weight(weight, channel_scale=fit.channel_scale)
    least, qmax, taps = quantizer.calculate_qparams()[0], quantizer.spec.qmax, None
    integers, scales = quantizer.integers(weight).reshape(len(weight), -1), least
    if fit.channel_scale is not None:
        taps = fit.channel_scale.reciprocal().expand(weight.shape)
        taps = taps[:: len(weight) // product.groups].reshape(product.groups, 1, -1)
    quantizer.clear_fit()
    is_open = torch.ones_like(least, dtype=torch.bool)
    for widening in _WIDENINGS:
        if not is_open.any() or not (found := gptq_round(hessian, least * widening, taps, qmax)):
            break
        # The observer may leave headroom, as for x86 without VNNI. The integers must keep that.
        quantizer.fit_weight(found[0].float().view(weight.shape))
        taken = is_open & (quantizer.observed_scale * qmax < qmax + 1.5)
        integers, scales = found[0].where(taken[:, None], integers), found[1].where(taken, scales)
        is_open &= ~taken
    return replace(fit, rounded=(integers, scales))


def _matrix_bytes(product: Product) -> int:
    return 4 * product.groups * product.weight[0].numel() ** 2


def _passes(products: Sequence[Product]) -> Iterator[list[Product]]:
    """As many at a time as have room. A layer with too many taps keeps its nearest integers."""
    group: list[Product] = []
    for product in (x for x in products if _matrix_bytes(x) <= _MATRIX_BYTES):
        if group and sum(map(_matrix_bytes, [*group, product])) > _PASS_BYTES:
            yield group
            group = []
        group.append(product)
    if group:
        yield group
