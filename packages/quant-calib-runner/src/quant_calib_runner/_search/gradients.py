"""The gradients of a model's outputs at its rounded inputs, which rate their grids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers.algorithms import InputQParams

from .._kept import count_of
from .._trial import Trial, is_value
from .layers import TorchSite, hooked, identity

_PROBES = 2  # Backward passes for each batch.


class _Errors:
    """What each of an input's grids would add to the outputs, in `total`."""

    def __init__(self, site: TorchSite, grids: Sequence[InputQParams]) -> None:
        self._rate = site.rate(grids)
        self.total = site.quantizers[0].observed_scale.new_zeros(len(grids))
        self._last: tuple[Any, Tensor, Tensor] | None = None

    def tap(self, anchor: Tensor, samples: int, x: Tensor) -> Tensor:
        """`x`, such that its gradient comes here. Readers of one tensor get one gradient."""
        if self._last is None or self._last[0] != identity(x):
            self._last = identity(x), x, (y := x + anchor)
            if y.requires_grad:
                y.register_hook(partial(self._add, self._rate(x, samples)))  # type: ignore[no-untyped-call]
        return self._last[2]

    def forget(self) -> None:
        self._last = None

    def _add(self, rate: Callable[[Tensor], Tensor], gradient: Tensor) -> None:
        self.total += rate(gradient)


def rate_grids(
    trial: Trial,
    batches: Sequence[Any],
    candidates: Mapping[TorchSite, Sequence[InputQParams]],
    signals: Sequence[float],
) -> dict[TorchSite, Tensor]:
    """The error of each grid, for each input that the outputs have a gradient for.

    `signals` has the energy of each output, against which its error counts.
    """
    errors = {site: _Errors(site, grids) for site, grids in candidates.items()}
    random, anchor = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)
    # cuDNN has no backward pass for a recurrent layer in eval mode.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in trial.model.modules())
    trial.round(())
    for batch in batches:
        taps = {site: partial(x.tap, anchor, count_of(batch)) for site, x in errors.items()}
        with (
            hooked({quantizer: taps[site] for site in taps for quantizer in site.quantizers}),
            _without_cudnn() if is_recurrent else nullcontext(),
            torch.enable_grad(),
        ):
            pairs = zip(trial.run(batch), signals, strict=False)
            outputs = {y: signal**-0.5 for y, signal in pairs if y.requires_grad and signal}
        for each in errors.values():
            each.forget()
        for probe in range(_PROBES if outputs else 0):
            signs = [
                (torch.randint(2, y.shape, generator=random).to(y) * 2 - 1)
                * is_value(y)
                * weight
                / max(outputs.values())
                for y, weight in outputs.items()
            ]
            more = probe < _PROBES - 1
            torch.autograd.grad([*outputs], anchor, signs, retain_graph=more, allow_unused=True)
    return {site: x.total.cpu() for site, x in errors.items() if x.total.any()}


@contextmanager
def _without_cudnn() -> Iterator[None]:
    # Not `cudnn.flags`, which raises once the user has set a `fp32_precision`.
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
