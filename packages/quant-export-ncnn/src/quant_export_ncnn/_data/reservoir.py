"""Draws from a stream of samples that can be read only once.

Each takes those with the lowest checksums: a fair draw, and the same in any order of the data.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from .fitting import Sample
from .store import Fetched, SampleStore

_LEAST_KEPT = 16  # However large they are.
# An eighth of the different samples is held out, within these bounds, if it is at most a quarter.
_LEAST_HELD, _MOST_HELD, _ONE_IN = 8, 64, 8
ENOUGH_TO_HOLD_OUT = 4 * _LEAST_HELD


def stored(sample: Sample, store: SampleStore) -> Callable[[], Sample]:
    fetch, rest = store.put(dict(enumerate(sample.arrays))), replace(sample, arrays=())
    return lambda: replace(rest, arrays=tuple(fetch().values()))


def within(samples: Sequence[Sample], most_bytes: int, least: int) -> Sequence[Sample]:
    """The first of a fair draw. A large sample shows as much of a mean as several small ones."""
    sizes = itertools.accumulate(sample.nbytes for sample in samples)
    count = sum(1 for _ in itertools.takewhile(lambda size: size <= most_bytes, sizes))
    return samples[: max(count, least)]


class SampleReservoir:
    """Keeps up to `most` different samples, within `most_bytes`."""

    def __init__(self, store: SampleStore, most: int, most_bytes: int) -> None:
        self._store, self._most, self._most_bytes = store, most, most_bytes
        self._kept: dict[int, tuple[Callable[[], Sample], int]] = {}
        self._too_high = 2**32  # The least checksum that was dropped.

    def watching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Pass on all the samples, and draw from them."""
        for sample in samples:
            self._offer(sample)
            yield sample

    def withholding(
        self, samples: Iterable[Sample], withholds: Callable[[int], bool]
    ) -> Generator[Sample, None, int]:
        """`watching`, without the kept samples of these ranks. It returns how many those were.

        The ranks are known only at the end, so the other kept samples come late.
        """
        repeats: Counter[int] = Counter()
        for sample in samples:
            repeats[sample.checksum] += 1
            for checksum, fetch in self._offer(sample).items():
                yield from itertools.repeat(fetch(), repeats.pop(checksum))
            if sample.checksum not in self._kept and repeats.pop(sample.checksum, 0):
                yield sample
        for rank, checksum in enumerate(sorted(self._kept)):
            if not withholds(rank):
                yield from itertools.repeat(self._kept[checksum][0](), repeats.pop(checksum))
        return repeats.total()

    def _offer(self, sample: Sample) -> dict[int, Callable[[], Sample]]:
        """Keep the sample if it is drawn, and return those that it displaces, by checksum."""
        dropped = {}
        if (checksum := sample.checksum) < self._too_high and checksum not in self._kept:
            self._kept[checksum] = stored(sample, self._store), sample.nbytes
            while self._is_overfull():
                self._too_high = max(self._kept)
                dropped[self._too_high] = self._kept.pop(self._too_high)[0]
        return dropped

    def drawn(self, samples: Iterable[Sample]) -> Fetched[Sample]:
        deque(self.watching(samples), maxlen=0)
        return self.kept

    @property
    def kept(self) -> Fetched[Sample]:
        return Fetched([self._kept[checksum][0] for checksum in sorted(self._kept)])

    def _is_overfull(self) -> bool:
        count, size = len(self._kept), sum(size for _, size in self._kept.values())
        return count > self._most or (count > _LEAST_KEPT and size > self._most_bytes)


class Holdout:
    """Takes some samples out of a stream, with all their repeats, so that they choose nothing."""

    def __init__(self, store: SampleStore) -> None:
        self._store = store
        self._held: dict[int, Callable[[], Sample]] = {}
        self._repeats: Counter[int] = Counter()

    def withholding(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """How many to hold is known only at the end, so the others come late."""
        different: set[int] = set()
        for sample in samples:
            checksum = sample.checksum
            if len(different) < _ONE_IN * _MOST_HELD:
                different.add(checksum)
            if len(self._held) == _MOST_HELD and checksum > max(self._held):
                yield sample
                continue
            if checksum not in self._held:
                self._held[checksum] = stored(sample, self._store)
            self._repeats[checksum] += 1
            yield from self._released(_MOST_HELD)
        count = len(different)
        yield from self._released(
            max(count // _ONE_IN, _LEAST_HELD) * (count >= ENOUGH_TO_HOLD_OUT)
        )

    @property
    def held(self) -> Fetched[Sample]:
        return Fetched([self._held[checksum] for checksum in sorted(self._held)])

    def _released(self, most: int) -> Iterator[Sample]:
        surplus = set(sorted(self._held)[most:])
        for checksum in [x for x in self._held if x in surplus]:  # In the order that they came.
            yield from itertools.repeat(self._held.pop(checksum)(), self._repeats.pop(checksum))
