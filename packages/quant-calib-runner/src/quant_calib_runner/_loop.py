"""One process's pass over its batches."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ._batches import is_blank, sample_count, to_device
from ._calling import FIX, Caller, likely_inputs
from ._checkpoint import Checkpoint
from ._errors import CalibrationError, listed, warn
from ._kept import Kept
from ._report import Progress
from ._sites import Sites, only_observing
from ._tally import Tally
from ._watch import Watch

Forward = Callable[[Any, Any], object]


def devices_of(model: nn.Module) -> list[torch.device]:
    """The devices that the model is on. Batches go to the first."""
    devices = dict.fromkeys(t.device for t in chain(model.parameters(), model.buffers()))
    return [device for device in devices if device.type != "meta"] or [torch.device("cpu")]


class Loop:
    def __init__(
        self, model: nn.Module, sites: Sites, forward: Forward | None, kept: Kept | None
    ) -> None:
        self._kept = kept
        self._model, self._sites, self._forward = model, sites, forward
        self._caller, self._watch, self._devices = Caller(model), Watch(sites), devices_of(model)
        self._warned = False

    def run(
        self,
        batches: Iterator[tuple[int, Any]],
        checkpoint: Checkpoint | None,
        listeners: Sequence[Callable[[Progress], object]],
    ) -> Tally:
        with only_observing(self._model, self._sites), self._watch.attached():
            tally = checkpoint.resume(batches) if checkpoint else Tally()
            self._watch.hook_new_sites()
            self._watch.reached.update(tally.reached)
            whole = True  # Whether the statistics hold whole batches only.
            try:
                waiting_since = self._now()
                for number, batch in batches:
                    whole = False
                    if checkpoint:
                        checkpoint.note(batch)
                    if self._kept:
                        self._kept.add(batch)
                    moved = to_device(batch, self._devices[0])
                    started = self._now()
                    samples = self._step(moved, number, tally)
                    tally.count(samples, started - waiting_since, self._now() - started)
                    whole = True
                    if checkpoint and checkpoint.is_due:
                        checkpoint.save(tally)
                    for listener in listeners:
                        listener(tally.progress)
                    waiting_since = self._now()
            finally:
                if checkpoint and whole:
                    checkpoint.save(tally)
        return tally

    def _step(self, batch: Any, number: int, tally: Tally) -> int:
        """Run the model, and return the number of samples."""
        call = None if self._forward else self._caller.arguments(batch)
        inputs = call.inputs if call else likely_inputs(batch)
        if call and call.unused and not self._warned:
            self._warned = True
            warn(f"The model has no argument for {listed(call.unused)} of the batches. {FIX}")
        tally.blank = tally.blank and is_blank(inputs)
        samples, where = sample_count(inputs), f"batch {number} (counting from 0)"
        try:
            with self._watch.batch(where, samples):
                if call:
                    output = self._model(*call.args, **call.kwargs)
                elif self._forward:
                    output = self._forward(self._model, batch)
        except CalibrationError:
            raise
        except Exception as error:
            how = f", as model({call.spelled}). If that is wrong: {FIX}" if call else "."
            error.add_note(f"This happened in calibrating on {where}{how}")
            raise
        self._watch.check_output(output, where)
        self._sites.refresh()
        self._watch.reached.update(self._watch.hook_new_sites())  # Made by being reached.
        tally.reached = sorted(self._watch.reached)
        return samples

    def _now(self) -> float:
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        return time.perf_counter()
