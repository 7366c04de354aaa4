"""Which batches this process takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.utils import data as loading

from ._batches import fingerprint
from ._errors import CalibrationError, warn
from ._peers import Peers


@dataclass
class Shard:
    """The batches of one process.

    Attributes:
        batches: Each with its number in this process's data.
        length: How many there are, if that is known.
        checksum: Of all that was read so far, where every process should read the same.
    """

    batches: Iterator[tuple[int, Any]]
    length: int | None
    checksum: int = 0


def take_shard(data: Iterable[Any], limit: int | None, split: bool | None, peers: Peers) -> Shard:
    """This process's share of the first `limit` batches of all processes."""
    lengths = peers.together(lambda: _checked_length(data, limit))
    if peers.count == 1:
        split = False
    elif split is None:
        data, split = _same_everywhere(data, lengths, peers)
    if None not in lengths:
        require(limit, min(lengths) if split else sum(lengths))
    if split:
        return _every_nth(data, limit, lengths[peers.rank], peers)
    share = lengths[peers.rank] if limit is None else _shares(limit, lengths)[peers.rank]
    return Shard(enumerate(_first(data, None if limit is None else share)), share)


def require(limit: int | None, available: int) -> None:
    if not available:
        raise CalibrationError(
            "The data has no batches. Check its source; a generator gives its batches only once."
        )
    if limit is not None and available < limit:
        raise CalibrationError(
            f"num_batches={limit}, but the data gave only {available}. Lower it, or leave it out "
            "to use them all."
        )


def _checked_length(data: Any, limit: int | None) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise CalibrationError(f"num_batches={limit!r} must be a whole number above 0, or None.")
    # These can be iterated, but that would give samples, keys or letters.
    one_batch = isinstance(data, Tensor | Mapping) or type(data).__name__ == "ndarray"
    samples = isinstance(data, loading.Dataset) and not isinstance(data, loading.IterableDataset)
    other = isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable)
    if one_batch or samples or other:
        fix = "Pass [data] for one batch." if one_batch else "Pass a DataLoader or a list."
        raise CalibrationError(
            f"The data must be an iterable of batches; got {type(data).__name__}. {fix}"
        )
    if isinstance(getattr(data, "dataset", None), loading.IterableDataset):
        return None  # The length of such a loader is only an estimate.
    try:
        return len(data)
    except TypeError:
        return None


def _first(data: Iterable[Any], count: int | None) -> Iterator[Any]:
    # A generator, so that the data is opened only where a failure is shared with the peers.
    yield from islice(data, count)


def _is_indexed(data: Any) -> bool:
    """Whether this is a plain DataLoader over all of a dataset, which can be split unloaded."""
    return (
        type(data) is loading.DataLoader
        and type(batches := data.batch_sampler) is loading.BatchSampler
        and type(batches.sampler) in (loading.SequentialSampler, loading.RandomSampler)
    )


def _same_everywhere(data: Any, lengths: list[int | None], peers: Peers) -> tuple[Any, bool]:
    """Whether the processes were given the same data, and the data with nothing used up."""
    peeked: list[Any] = []

    def identify() -> int | str:
        nonlocal data
        if isinstance(sampler := getattr(data, "sampler", None), loading.DistributedSampler):
            if len(data.dataset) % sampler.num_replicas:
                warn(
                    "DistributedSampler repeats or drops samples to even out its shards. Leave it "
                    "out, and calibration splits the data exactly."
                )
            return f"shard {sampler.rank}"
        if _is_indexed(data):
            peeked.extend(data.dataset[index] for index in range(len(data.dataset))[:1])
        else:
            peeked.extend(islice(rest := iter(data), 1))
            data = chain(peeked, rest)
        checksum = fingerprint(peeked) if peeked else "empty"
        if checksum is None:
            raise CalibrationError(
                f"Cannot tell from a {type(peeked[0]).__name__} whether each process has the same "
                "data. Pass shard=True to split it, or shard=False if each has its own part."
            )
        return checksum

    identities = peers.together(identify)
    return data, len(set(zip(identities, lengths, strict=True))) == 1


def _every_nth(data: Any, limit: int | None, length: int | None, peers: Peers) -> Shard:
    def own_order() -> list[list[int]] | None:
        if not _is_indexed(data):
            return None
        # By way of a loader, which draws its random numbers as `data` would.
        indices: Any = range(len(data.dataset))
        order = loading.DataLoader(
            indices, batch_sampler=data.batch_sampler, collate_fn=list, generator=data.generator
        )
        return list(islice(order, limit)) if peers.rank == 0 else []

    def skipping() -> Iterator[tuple[int, Any]]:
        for number, batch in enumerate(islice(data, limit)):
            shard.checksum = fingerprint(batch, shard.checksum) or shard.checksum
            if number % peers.count == peers.rank:
                yield number, batch

    def loading_own(order: list[list[int]]) -> Iterator[tuple[int, Any]]:
        kept = ("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn")
        options = {name: getattr(data, name) for name in (*kept, "multiprocessing_context")}
        numbers = range(peers.rank, len(order), peers.count)
        own = loading.DataLoader(data.dataset, batch_sampler=[order[n] for n in numbers], **options)
        yield from zip(numbers, own, strict=True)

    orders = peers.together(own_order)
    total = length if limit is None else limit
    shard = Shard(
        skipping() if None in orders else loading_own(orders[0]),
        None if total is None else len(range(peers.rank, total, peers.count)),
    )
    return shard


def _shares(limit: int, lengths: list[int | None]) -> list[int]:
    """Deal out `limit` batches as evenly as the lengths of the shards allow."""
    room = [limit if length is None else length for length in lengths]
    shares = [0] * len(room)
    for dealt, rank in enumerate(sorted(range(len(room)), key=lambda r: (room[r], -r))):
        shares[rank] = min(room[rank], (limit - sum(shares)) // (len(room) - dealt))
    return shares
