"""Running a calibrated model with some of its quantizers on, and comparing what it returns."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import SqnrMeter

from ._batches import tensors, to_device
from ._calling import Caller
from ._errors import CalibrationError
from ._kept import copied
from ._loop import Forward, devices_of
from ._sites import Site, Sites

RAW_OUTPUTS = (
    "Pass forward=lambda model, batch: ... that returns float tensors, such as the logits."
)


class IncomparableError(CalibrationError):
    """The model's outputs cannot say how much it has lost."""


class Trial:
    """A calibrated model, to be run with any of its quantizers on.

    Attributes:
        sites: Those that round.
    """

    def __init__(self, model: nn.Module, sites: Sites, forward: Forward | None) -> None:
        self.model, self._forward, self._all = model, forward, [x for x in sites if x.quantizer]
        self.sites = [site for site in self._all if site.member.fake_quant_enabled]
        self._caller, self._devices = Caller(model), devices_of(model)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Eval mode, no gradients and no observing; each module's own state comes back after."""
        modes = [(module, module.training) for module in self.model.modules()]
        observing = [bool(site.member.observer_enabled) for site in self._all]
        try:
            self.model.eval()
            for site in self._all:
                site.member.enable_observer(False)
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            self.round(self.sites)
            for site, enabled in zip(self._all, observing, strict=True):
                site.member.enable_observer(enabled)
            for module, training in modes:  # Parents come first.
                if module.training != training:
                    module.train(training)
                    module.training = training

    def round(self, sites: Collection[Site]) -> None:
        names = {site.name for site in sites}
        for site in self.sites:
            site.member.enable_fake_quant(site.name in names)

    def run(self, batch: Any) -> list[Tensor]:
        """The float tensors that the model returns. It draws the same random numbers each time."""
        batch = to_device(copied(batch), self._devices[0])
        with torch.random.fork_rng(
            [x for x in self._devices if x.type == "cuda"], device_type="cuda"
        ):
            if self._forward:
                output = self._forward(self.model, batch)
            else:
                call = self._caller.arguments(batch)
                output = self.model(*call.args, **call.kwargs)
        floats = [x for x in tensors(output) if x.is_floating_point()]
        return [x for x in floats if x.ndim] or floats  # A loss beside the logits says less.

    def exact(self, batch: Any) -> list[Tensor]:
        self.round(())
        if not (outputs := self.run(batch)):
            raise IncomparableError(f"The model returns no float tensor to judge by. {RAW_OUTPUTS}")
        return [x.clone() for x in outputs]


class Comparison:
    """The SQNR of each output, so that large values cannot hide the errors of small ones."""

    def __init__(self) -> None:
        self.meters: list[SqnrMeter] = []

    def add(self, exact: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
        if [x.shape for x in exact] != [x.shape for x in actual]:
            raise IncomparableError(
                f"The shapes of the model's outputs change when it is quantized. {RAW_OUTPUTS}"
            )
        self.meters += [SqnrMeter() for _ in exact[len(self.meters) :]]
        for meter, wanted, got in zip(self.meters, exact, actual, strict=False):
            counts = is_value(wanted)
            meter.update(wanted.where(counts, 0), got.where(counts, 0))

    @property
    def db(self) -> float:
        """The SQNR of the worst output. One that is all zeros in float has no scale to judge by."""
        return min((meter.db for meter in self.meters if meter.signal), default=math.inf)


def is_value(output: Tensor) -> Tensor:
    """False for NaN, and where a logit is masked."""
    return output.abs() < torch.finfo(output.dtype).max / 2


def compared(trial: Trial, batches: Iterable[Any], exact: Iterable[list[Tensor]]) -> Comparison:
    """Compare the outputs with all quantizers on with the `exact` ones."""
    comparison = Comparison()
    for batch, wanted in zip(batches, exact, strict=True):
        trial.round(trial.sites)
        comparison.add(wanted, trial.run(batch))
    return comparison
