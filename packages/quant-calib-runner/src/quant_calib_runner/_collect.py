"""Collecting statistics, from all processes: the order of the steps."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from ._bar import progress_bar
from ._checkpoint import Checkpoint
from ._errors import CalibrationError
from ._kept import Kept
from ._loop import Forward, Loop
from ._peers import Peers
from ._report import Progress
from ._sharding import require, take_shard
from ._sites import Site, Sites, undone_on_error
from ._statistics import check_mergeable, differences, layout, merge_across
from ._tally import Tally


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `collect_stats`."""

    num_batches: int | None
    forward: Forward | None
    reset: bool
    callback: Callable[[Progress], object] | None
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    distributed: "bool | dist.ProcessGroup"
    shard: bool | None

    def __post_init__(self) -> None:
        for name in ("forward", "callback"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise CalibrationError(f"{name}={value!r} must be a function, or None.")


def collect(
    model: nn.Module,
    sites: Sites,
    data: Iterable[Any],
    options: Options,
    peers: Peers,
    kept: Kept | None = None,
) -> Tally:
    if peers.count > 1:
        _check_agreement(sites, options, peers)
    shard = take_shard(data, options.num_batches, options.shard, peers)
    checkpoint = Checkpoint(options.checkpoint, sites, peers) if options.checkpoint else None

    def own_part() -> dict[str, Any]:
        # Earlier statistics are the same in every process, and must count once.
        if options.reset or peers.rank:
            for site in sites:
                site.reset()
        with progress_bar(shard.length, options.progress and not peers.rank) as show:
            listeners = [show, options.callback] if options.callback else [show]
            tally = Loop(model, sites, options.forward, kept).run(
                shard.batches, checkpoint, listeners
            )
        return {"tally": asdict(tally), "checksum": shard.checksum}

    with undone_on_error(sites):
        parts = peers.together(own_part)
        if len({part["checksum"] for part in parts}) > 1:
            raise CalibrationError(
                "The processes split the data as if each had the same batches, but they did not. "
                "Pass shard=False if each has its own part, or give all the same order."
            )
        tally = Tally.total([Tally.from_json(part["tally"]) for part in parts])
        require(options.num_batches, tally.progress.batches)
        if tally.blank:
            raise CalibrationError(
                f"All {tally.progress.samples} samples are zeros or black images, which say "
                "nothing about the ranges. Check how the data is loaded."
            )
        if peers.count > 1:
            sites.ask_for(tally.reached)
            _check_agreement(sites, options, peers)
            merge_across(sites, peers)
    if checkpoint:
        checkpoint.remove()
    return tally


def _check_agreement(sites: Sequence[Site], options: Options, peers: Peers) -> None:
    def own_setup() -> tuple[dict[str, str], str]:
        check_mergeable(sites)
        return layout(sites), f"num_batches={options.num_batches}, shard={options.shard}"

    setups = peers.together(own_setup)
    first_layout, first_options = setups[0]
    for rank, (own_layout, own_options) in enumerate(setups):
        if problems := differences(first_layout, own_layout):
            raise CalibrationError(
                f"Process {rank} has another model than process 0: {problems}. Build the same "
                "model in each, or pass distributed=False."
            )
        if own_options != first_options:
            raise CalibrationError(
                f"Process {rank} has {own_options}, and process 0 has {first_options}. Give all "
                "the same: num_batches counts the batches of all processes."
            )
