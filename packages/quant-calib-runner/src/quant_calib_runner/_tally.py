"""What a process has found in its batches, besides the statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ._report import Progress


@dataclass
class Tally:
    """A running count.

    Attributes:
        blank: Whether every input so far was zeros or black.
        reached: The names of the sites that were called.
    """

    progress: Progress = field(default_factory=Progress)
    blank: bool = True
    reached: list[str] = field(default_factory=list)

    def count(self, samples: int, data_seconds: float, compute_seconds: float) -> None:
        self.progress = Progress(
            batches=self.progress.batches + 1,
            samples=self.progress.samples + samples,
            data_seconds=self.progress.data_seconds + data_seconds,
            compute_seconds=self.progress.compute_seconds + compute_seconds,
        )

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(Progress(**fields["progress"]), fields["blank"], fields["reached"])

    @classmethod
    def total(cls, tallies: Sequence[Self]) -> Self:
        parts = [tally.progress for tally in tallies]
        slowest = max(parts, key=lambda part: part.data_seconds + part.compute_seconds)
        batches, samples = sum(p.batches for p in parts), sum(p.samples for p in parts)
        return cls(
            progress=replace(slowest, batches=batches, samples=samples),
            blank=all(tally.blank for tally in tallies),
            reached=sorted({name for tally in tallies for name in tally.reached}),
        )
