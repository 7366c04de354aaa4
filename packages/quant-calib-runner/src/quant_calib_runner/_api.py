"""`calibrate`, and its three steps."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch import nn

from quant_observers.search import SearchStep

from ._choose import DEFAULT_PERCENTILE, Choice, Method, Unreached, as_fitted
from ._collect import Options, collect
from ._compat import Older, read
from ._errors import CalibrationError, warn
from ._improve import improve
from ._kept import Kept
from ._loop import Forward, devices_of
from ._peers import Peers
from ._report import CalibrationReport, Progress, QuantizerRange
from ._search.backend import KEPT_BYTES, KEPT_SAMPLES, EffortName
from ._sites import Sites, unwrap
from ._trial import Trial
from ._verdict import measure, warn_if_ruined


def calibrate(
    model: nn.Module,
    data: Iterable[Any],
    *older: Any,
    effort: EffortName = "fast",
    check: bool = True,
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
    **older_options: Any,
) -> CalibrationReport:
    """Set the scales of the model's quantizers from `data`, in place.

    This is `collect_stats`, `compute_amax` and `disable_calibration`, and the arguments are theirs.
    Unlike `collect_stats`, it forgets earlier statistics unless ``reset=False``.

    Args:
        effort: ``"fast"`` only sets the ranges. ``"default"`` goes on to search for better
            integers, zero points, channel scales, ranges and biases, and keeps what helps on
            samples set aside. All that goes into the quantizers; the float weights stay. ``"best"``
            has the command's thorough GPTQ, but not its rotation, which would change them.
        check: Run the first batch twice more, in float and quantized, and warn of a ruined result.
        older, older_options: NVIDIA's `logger`, `calib_iter` and `percentile`.
    """
    if effort not in ("fast", "default", "best"):
        raise CalibrationError(f"effort={effort!r} must be 'fast', 'default' or 'best'")
    names, own = ("logger", "calib_iter", "percentile"), Older(data, num_batches, callback, None)
    given = read("calibrate", names, older, older_options, own)
    sites, model = Sites(model), unwrap(model)
    choice = Choice(sites, method, given.percentile or percentile, unreached)
    options = Options(
        num_batches=given.num_batches,
        forward=forward,
        reset=reset,
        callback=given.callback,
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
    peers, search = Peers(distributed, devices_of(model)[0]), effort != "fast"
    kept = Kept(KEPT_SAMPLES, KEPT_BYTES) if search else Kept(1)
    tally = collect(model, sites, given.data, options, peers, kept if search or check else None)
    ranges = choice.apply({site.name for site in sites} - set(tally.reached) if reset else ())
    disable_calibration(model)
    trial, steps = Trial(model, sites, forward), tuple[SearchStep, ...]()
    if search:
        steps = improve(trial, sites, kept.batches, peers, effort, choice.method is None, progress)
        ranges = as_fitted(sites, ranges)
    figures = [step.sqnr_db for step in steps if step.kept]
    sqnr_db = figures[-1] if figures else measure(trial, kept.batches[:1])
    if check:
        warn_if_ruined(sqnr_db, bool(steps))
    return CalibrationReport(**asdict(tally.progress), ranges=ranges, sqnr_db=sqnr_db, steps=steps)


def collect_stats(
    model: nn.Module,
    data: Iterable[Any],
    *older: Any,
    num_batches: int | None = None,
    forward: Forward | None = None,
    reset: bool = False,
    callback: Callable[[Progress], object] | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: "bool | dist.ProcessGroup" = True,
    shard: bool | None = None,
    **older_options: Any,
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
        older, older_options: NVIDIA's `logger`, and after it the number of batches.
    """
    own = Older(data, num_batches, callback, None)
    given = read("collect_stats", ("logger", "num_batches"), older, older_options, own)
    options = Options(
        num_batches=given.num_batches,
        forward=forward,
        reset=reset,
        callback=given.callback,
        progress=progress,
        checkpoint=checkpoint,
        distributed=distributed,
        shard=shard,
    )
    sites, model = Sites(model), unwrap(model)
    return collect(
        model, sites, given.data, options, Peers(distributed, devices_of(model)[0])
    ).progress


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
        percentile: For ``method="percentile"``, which it implies.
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
