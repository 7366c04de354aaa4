"""Passes over the samples that fit integers and biases to what the layers are given."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..algorithms import Hessian, bias_correction, patch_sums
from ._backend import Backend, Product, State
from ._site import Site

_MATRIX_BYTES = 2**27 * 3 // 2  # A layer with a greater Hessian keeps its nearest integers.
_MATRIX_COPIES = 3  # While it is factored.
_MOST_SUMMED = 2**21


class Fitter:
    """Fits each layer by itself, on the input that it has in the float model.

    Args:
        thorough: As for `Hessian`, which then takes twice the room.
    """

    def __init__(self, backend: Backend, thorough: bool) -> None:
        self._backend, self._thorough = backend, thorough
        self._site_of = {product: site for site in backend.sites for product in site.products}
        self._hessians: dict[Product, Hessian] = {}
        self.products = list(self._site_of)

    def observe_sites(self) -> None:
        """Fill each site's statistics. The same pass fills the first Hessians."""
        self._observe(next(self._passes(self.products), []), self._backend.sites)

    def gptq(self, state: State, products: Collection[Product]) -> State:
        """The state with new integers for these layers."""
        grids = {x: state.grids.get(self._site_of[x]) for x in products}

        def fit(product: Product) -> tuple[Product, Any]:
            return product, product.round_weights(grids[product], self._hessians.get(product))

        keeps = len([*self._passes(self.products)]) == 1  # For the next channel scales.
        found: dict[Product, Any] = {}
        for some in self._passes(products):
            self._observe([x for x in some if x not in self._hessians])
            room = (_MATRIX_COPIES + 2 * self._thorough) * max(map(_matrix_bytes, some))
            found.update(self._backend.map(fit, some, room))
            if not keeps:
                self._hessians.clear()
        found.update([fit(x) for x in products if x not in found])
        return replace(state, weights={**state.weights, **found})

    def correct_biases(self, state: State, products: Collection[Product]) -> State:
        """The state with the biases that keep the mean of each channel of these layers."""
        means = {x: (_MeanPatch(x), _MeanPatch(x)) for x in products if x.corrects_bias}

        def see(site: Site, x: Tensor, _: int) -> None:
            exact = seen = x.float()
            if grid := state.grids.get(site):
                seen = grid.rounded(exact, site.sizes or 0)
                # What is clipped off a few values must not be spread over all the others.
                exact = grid.clipped(exact, site.sizes or 0)
            for product in filter(means.__contains__, site.products):
                means[product][0].update(exact)
                means[product][1].update(seen)

        if not means:
            return state
        self._backend.observe(self._sites(means), see, "few")
        biases = dict(state.biases)
        for product, (exact, seen) in means.items():
            if exact.updates:
                rounded = product.rounded_filters(state.weights.get(product))
                biases[product] = bias_correction(
                    product.filters, rounded, exact.value(), seen.value()
                )
        return replace(state, biases=biases)

    def _sites(self, products: Collection[Product]) -> list[Site]:
        return list(dict.fromkeys(self._site_of[product] for product in products))

    def _observe(self, products: Sequence[Product], sites: Sequence[Site] = ()) -> None:
        """Fill the Hessians of these layers, and the statistics of these sites."""
        runs, observed = self._backend.runs, set(sites)
        new = {x: Hessian(x.filters.flatten(2), runs, self._thorough) for x in products}

        def see(site: Site, x: Tensor, samples: int) -> None:
            if site in observed:
                site.observe(x, samples)
            for product in filter(new.__contains__, site.products):
                new[product].update(product.patches(x))

        if sites or products:
            self._backend.observe(sites or self._sites(products), see, "fit")
        self._hessians |= new

    def _passes(self, products: Collection[Product]) -> Iterator[list[Product]]:
        """As many layers at a time as there is room for their Hessians."""
        group: list[Product] = []
        used = 0
        for product in products:
            if not product.has_patches or (size := _matrix_bytes(product)) > _MATRIX_BYTES:
                continue
            if group and used + size > self._backend.hessian_bytes:
                yield group
                group, used = [], 0
            group.append(product)
            used += size
        if group:
            yield group


def round_weights(backend: Backend, *, thorough: bool = False) -> Mapping[Product, Any]:
    """Each layer's `Product.round_weights`, with the Hessian of its float input and no search."""
    fitter = Fitter(backend, thorough)
    return fitter.gptq(State(), fitter.products).weights


def _matrix_bytes(product: Product) -> int:
    groups, _, channels, kernel = product.filters.shape
    return 4 * groups * (channels * kernel) ** 2


class _MeanPatch:
    """The mean of what each tap of a layer meets, as ``[groups, taps, 1]``."""

    def __init__(self, product: Product) -> None:
        self._product, self._count, self.updates = product, 0, 0
        self._total: Tensor | float = 0.0
        self._sum: Tensor | None = None
        self._summed = 0

    def update(self, x: Tensor) -> None:
        """Small inputs of one size are added up first, which is much faster."""
        if self._sum is not None and x.shape != self._sum.shape:
            self._flush()
        self._sum = x.clone() if self._sum is None else self._sum.add_(x)
        self._summed, self.updates = self._summed + 1, self.updates + 1
        if x.numel() >= _MOST_SUMMED:
            self._flush()

    def value(self) -> Tensor:
        self._flush()
        return torch.as_tensor(self._total / self._count)

    def _flush(self) -> None:
        if self._sum is not None:
            sums, count = patch_sums(self._product.patches(self._sum))
            self._total = self._total + sums
            self._count += count * self._summed
            self._sum, self._summed = None, 0
