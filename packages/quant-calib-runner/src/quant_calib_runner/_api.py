"""`calibrate`, and its three steps."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch import nn

from ._choose import DEFAULT_PERCENTILE, Choice, Method, Unreached
from ._collect import Options, collect
from ._errors import warn
from ._loop import Forward
from ._report import CalibrationReport, Progress, QuantizerRange
from ._sites import Sites, unwrap


def calibrate(
    model: nn.Module,
    data: Iterable[Any],
    *,
    num_batches: int | None = None,
    method: Method | None = None,
    percentile: float = DEFAULT_PERCENTILE,
    forward: Forward | None = None,
    unreached: Unreached = "error",
    reset: bool = True,
    callback: Callable[[Progress], object] | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: "bool | dist.ProcessGroup" = True,
    shard: bool | None = None,
) -> CalibrationReport:
    """Set the scales of the model's quantizers from `data`, in place.

    This is `collect_stats`, `compute_amax` and `disable_calibration`, and the arguments are theirs.
    Unlike `collect_stats`, it forgets earlier statistics unless ``reset=False``.
    """
    sites = Sites(model)
    choice = Choice(sites, method, percentile, unreached)
    options = Options(
        num_batches=num_batches,
        forward=forward,
        reset=reset,
        callback=callback,
        progress=progress,
        checkpoint=checkpoint,
        distributed=distributed,
        shard=shard,
    )
    if reset and any(site.awaits_scale and not site.for_weight for site in sites):
        warn(
            "calibrate() starts afresh, and drops statistics that were collected or loaded but "
            "never used. Pass reset=False to add to them."
        )
    tally = collect(unwrap(model), sites, data, options)
    ranges = choice.apply({site.name for site in sites} - set(tally.reached) if reset else ())
    disable_calibration(model)
    return CalibrationReport(**asdict(tally.progress), ranges=ranges)


def collect_stats(
    model: nn.Module,
    data: Iterable[Any],
    *,
    num_batches: int | None = None,
    forward: Forward | None = None,
    reset: bool = False,
    callback: Callable[[Progress], object] | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: "bool | dist.ProcessGroup" = True,
    shard: bool | None = None,
) -> Progress:
    """Run the model on `data` in eval mode, with its observers on and quantization off.

    Each module's mode and switches are put back afterwards. After an exception, so are the
    statistics.

    Args:
        model: Any module that holds quantizers or observers.
        data: An iterable of batches: tensors, ``(input, label)`` pairs, dicts, dataclasses, or
            nestings of these. They are moved to the model's device.
        num_batches: Use exactly this many, counted over all processes. By default, all.
        forward: ``forward(model, batch)`` runs one batch, where the default call is not right.
        reset: Forget earlier statistics first.
        callback: Called with the `Progress` after each batch.
        progress: Show a bar, on a terminal or in a notebook.
        checkpoint: A file that the run is saved to every minute. If it exists, the run goes on
            from there. It is removed when the run is complete.
        distributed: Whether to work with the other processes of an initialised torch.distributed
            job, which must then all make this call; or the group to work with.
        shard: True if every process has the same data, to be split; False if each has its own
            part. By default, the processes compare their data.
    """
    options = Options(
        num_batches=num_batches,
        forward=forward,
        reset=reset,
        callback=callback,
        progress=progress,
        checkpoint=checkpoint,
        distributed=distributed,
        shard=shard,
    )
    return collect(unwrap(model), Sites(model), data, options).progress


def compute_amax(
    model: nn.Module,
    method: Method | None = None,
    *,
    percentile: float = DEFAULT_PERCENTILE,
    unreached: Unreached = "error",
) -> dict[str, QuantizerRange]:
    """Set the scales from the collected statistics, and return them by name. It needs no data.

    After an exception, no scale has changed.

    Args:
        model: Any module that holds quantizers or observers.
        method: The method for every histogram from now on. By default, each keeps its own.
        percentile: For ``method="percentile"``.
        unreached: Whether a quantizer that saw no data is an error, or is switched off.
    """
    return Choice(Sites(model), method, percentile, unreached).apply()


def disable_calibration(model: nn.Module) -> None:
    """Switch observing off, so that later data leaves the scales alone.

    A quantizer that is `for_weight` needs no calibration, and goes on following its weight.
    """
    for site in Sites(model):
        if site.quantizer is not None and not site.for_weight:
            site.quantizer.enable_observer(False)
