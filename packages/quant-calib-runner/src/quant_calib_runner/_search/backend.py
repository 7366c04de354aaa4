"""The search's backend for a PyTorch model, which works through hooks on its quantizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from quant_observers.search import NoGradientError, SearchStep, Site, Split, State, search

from .._errors import warn
from .._kept import count_of
from .._trial import Comparison, Trial
from .gradients import rate_grids
from .layers import find_sites, hooked
from .splits import split_batches

T = TypeVar("T")
R = TypeVar("R")
EffortName = Literal["fast", "default", "best"]
KEPT_SAMPLES, KEPT_BYTES = 128, 2**28


def search_model(
    trial: Trial,
    batches: Sequence[Any],
    effort: EffortName,
    free_ranges: bool,
    show: Callable[[str], None],
) -> list[SearchStep]:
    """Leave the model in the best state that is found, and return what was tried."""
    with trial.started():
        fit, validation = split_batches(trial, batches, KEPT_SAMPLES) if batches else ([], [])
        if not validation or not trial.sites:
            warn(
                "Nothing was searched. That needs quantizers that round, and two batches or more, "
                "so that one can be set aside."
            )
            return []
        backend = TorchBackend(trial, fit, validation, show)
        found = search(backend, free_ranges=free_ranges, thorough=effort == "best")
        backend.apply(found.state)
    return found.steps


class TorchBackend:
    """The `Backend` for a calibrated model. Measuring a state puts it into the quantizers."""

    hessian_bytes = 2**29

    def __init__(
        self, trial: Trial, fit: list[Any], validation: list[Any], show: Callable[[str], None]
    ) -> None:
        self._trial, self._fit, self._validation, self._show = trial, fit, validation, show
        self._exact = [trial.exact(batch) for batch in validation]
        self.sites, self.runs = find_sites(trial, fit), len(fit)
        self._applied = State({site: site.grid for site in self.sites if site.grid})
        self._signals: list[float] = []

    def apply(self, state: State) -> None:
        """Put what has changed into the quantizers."""
        old = self._applied
        for site in self.sites:
            if site in state.grids and state.grids[site] is not old.grids.get(site):
                site.apply(state.grids[site])
            for x in site.products:
                weights, bias = state.weights.get(x), state.biases.get(x)
                if weights is not old.weights.get(x) or bias is not old.biases.get(x):
                    x.apply(weights, bias)
        self._applied = state

    def observe(
        self, sites: Sequence[Site], see: Callable[[Site, Tensor, int], None], split: Split
    ) -> None:
        def show(site: Site, x: Tensor) -> None:
            see(site, x, count_of(batch))

        wanted = set(sites)
        self._trial.round(())
        with hooked({x.quantizers[0]: partial(show, x) for x in self.sites if x in wanted}):
            for batch in self._batches(split):
                self._trial.run(batch)

    def rate_by_gradients(self, candidates: Mapping[Site, Any], split: Split) -> dict[Site, Tensor]:
        grids = {site: candidates[site] for site in self.sites if site in candidates}
        why = "its outputs have no gradient"
        try:
            if errors := rate_grids(self._trial, self._batches(split), grids, self._signals):
                return dict(errors.items())
        except RuntimeError as error:
            why = str(error).partition("\n")[0]
        warn(
            "Only the min-max ranges were tried, since a search needs the model's backward pass: "
            f"{why}"
        )
        raise NoGradientError

    def rate_by_trials(self, candidates: Mapping[Site, Any], split: Split) -> dict[Site, Tensor]:
        """Nothing, since a module cannot be run from one of its layers on."""
        return {}

    def measure(self, state: State, gives_up: Callable[[Tensor], bool]) -> Tensor:
        self.apply(state)
        self._trial.round(self._trial.sites)
        rows, parts = [], max(map(len, self._exact))
        for batch, exact in zip(self._validation, self._exact, strict=True):
            rows += _errors(exact, self._trial.run(batch), count_of(batch))
        errors = torch.stack([functional.pad(x, (0, parts - x.shape[1])) for x in rows])
        self._signals = errors[:, 0].sum(0).tolist()
        return errors

    def map(self, work: Callable[[T], R], items: Sequence[T], extra_bytes: int) -> Iterable[R]:
        return map(work, items)

    def show(self, stage: str) -> None:
        self._show(stage)

    def _batches(self, split: Split) -> list[Any]:
        return self._validation if split == "validation" else self._fit


def _errors(exact: Sequence[Tensor], actual: Sequence[Tensor], samples: int) -> list[Tensor]:
    """The signal and the noise of each output: for each sample if that is a row, or for all."""
    rows: list[Any] = [...]
    if all(x.shape[:1] == (samples,) for x in (*exact, *actual)):
        rows = list(range(samples))
    found = []
    for row in rows:
        (comparison := Comparison()).add([x[row] for x in exact], [x[row] for x in actual])
        pairs = [(meter.signal, meter.noise) for meter in comparison.meters]
        found.append(torch.tensor(pairs, dtype=torch.float64, device="cpu").T)
    return found
