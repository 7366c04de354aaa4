"""The search's backend: values and measurements come from ncnn, and gradients from the mirror."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from quant_observers.search import Site, Split, State

from .._data.fitting import Sample
from .._data.reservoir import within
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import PartMeter
from .._model.parallel import each, observe
from .._ncnn.graph import Array
from .._support.events import Events
from .gradients import Differentiable
from .layers import NcnnSite
from .trials import rate_by_trials

T = TypeVar("T")
R = TypeVar("R")
_HESSIAN_BYTES = 2**29
_MEAN_BYTES, _LEAST_FOR_MEANS = 2**26, 16


class NcnnBackend:
    """The `Backend` for a calibrated `plan`. Its results do not depend on the number of jobs."""

    def __init__(
        self,
        plan: Plan,
        sites: Sequence[NcnnSite],
        fit: Sequence[Sample],
        evaluator: Evaluator,
        events: Events,
        thorough: bool,
    ) -> None:
        self._plan, self._fit, self._evaluator, self._events = plan, fit, evaluator, events
        self._engine = evaluator.conversion.net.engine
        self.sites, self.runs = sites, len(fit)
        self.hessian_bytes = min(
            _HESSIAN_BYTES, self._engine.allowance.share // (4 if thorough else 2)
        )

    def plan(self, state: State) -> Plan:
        """The plan for a state of the search."""
        plan = self._plan
        for site in self.sites:
            # Readers must share one object for it to be folded into their source.
            qparams = site.products[0].encoded(state.grids[site]) if site in state.grids else None
            for x in site.products:
                plan = plan.with_int8(
                    x.layer, x.int8(qparams, state.weights.get(x), state.biases.get(x))
                )
        return plan

    def observe(
        self, sites: Sequence[Site], see: Callable[[Site, Tensor, int], None], split: Split
    ) -> None:
        wanted, conversion = set(sites), self._evaluator.conversion
        by_blob = {site.blob: site for site in self.sites if site in wanted}

        def show(_: Sample, blob: str, values: Array) -> None:
            see(by_blob[blob], torch.from_numpy(values), 1)

        observe(
            conversion.model, conversion.net, self._events.over(self._samples(split)), by_blob, show
        )

    def rate_by_gradients(self, candidates: Mapping[Site, Any], split: Split) -> dict[Site, Tensor]:
        sites = {site.blob: site for site in self.sites if site in candidates}
        readers = {layer.name: blob for blob, site in sites.items() for layer in site.layers}
        model = Differentiable(self._evaluator, readers, self._fit[0])
        raters = {blob: site.rate(candidates[site]) for blob, site in sites.items()}

        def measure(sample: Sample) -> dict[Site, Tensor]:
            found: dict[Site, Tensor] = {}

            def watch(blob: str, x: Tensor) -> Callable[[Tensor], None]:
                rate = raters[blob](x[None], 1)
                return lambda gradient: found.update({sites[blob]: rate(gradient[None])})

            model.backward(sample, watch)
            return found

        totals = {site: torch.zeros(len(x), dtype=torch.float64) for site, x in candidates.items()}
        for found in self.map(measure, self._samples(split), model.extra_bytes):
            for site, errors in found.items():
                totals[site] += errors
        return totals

    def rate_by_trials(self, candidates: Mapping[Site, Any], split: Split) -> dict[Site, Tensor]:
        grids = {site: candidates[site] for site in self.sites if site in candidates}
        samples, end = self._samples(split), len(self._fit) if split == "fit" else None
        amax = {site: site.stats.amax[:end][-len(samples) :] for site in grids}
        errors = rate_by_trials(self._evaluator, samples, grids, amax, self._events)
        return {site: torch.from_numpy(x) for site, x in errors.items()}

    def measure(self, state: State, gives_up: Callable[[Tensor], bool]) -> Tensor | None:
        if (plan := self.plan(state)).int8.keys() != self._plan.int8.keys():
            return None  # Some layer's sums could overflow.
        meter = self._evaluator.judge.meter
        return _stacked(self._evaluator.compared(plan, meter, lambda x: gives_up(_stacked(x))))

    def map(self, work: Callable[[T], R], items: Sequence[T], extra_bytes: int) -> Iterable[R]:
        return each(self._engine, work, self._events.over(items), extra_bytes)

    def show(self, stage: str) -> None:
        self._events.stage(stage)

    def _samples(self, split: Split) -> Sequence[Sample]:
        if split == "few":
            return within(self._fit, _MEAN_BYTES, _LEAST_FOR_MEANS)
        return self._fit if split == "fit" else self._evaluator.samples


def _stacked(meters: Sequence[PartMeter]) -> Tensor:
    return torch.from_numpy(np.array([(x.signals, x.noises) for x in meters], np.float64))
