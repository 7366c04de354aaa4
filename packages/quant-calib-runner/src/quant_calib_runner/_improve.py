"""The search in one process, and its result in all."""

from dataclasses import asdict
from typing import Any

import safetensors.torch

from quant_observers import FakeQuantize
from quant_observers.search import SearchStep

from ._bar import status_line
from ._peers import Peers
from ._search.backend import EffortName, search_model
from ._sites import Sites, undone_on_error
from ._trial import Trial


def improve(
    trial: Trial,
    sites: Sites,
    batches: list[Any],
    peers: Peers,
    effort: EffortName,
    free_ranges: bool,
    progress: bool,
) -> tuple[SearchStep, ...]:
    """Search, and give all processes the result. An exception leaves the calibrated ranges."""
    counts = peers.together(lambda: len(batches))
    searcher = counts.index(max(counts))

    def own_part() -> list[dict[str, Any]]:
        if peers.rank != searcher:
            return []
        with undone_on_error(sites), status_line(progress) as show:
            return [
                asdict(step) for step in search_model(trial, batches, effort, free_ranges, show)
            ]

    steps = peers.together(own_part)[searcher]
    for site in sites if peers.count > 1 else ():
        if isinstance(quantizer := site.member, FakeQuantize):
            own = safetensors.torch.save(quantizer.state_dict()) if peers.rank == searcher else b"-"
            quantizer.load_state_dict(safetensors.torch.load([*peers.each(own)][searcher]))
    return tuple(SearchStep(**step) for step in steps)
