"""How the pipeline tells its caller what is going on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


class Events:
    """Collects warnings and shows nothing. The terminal overrides it to show progress."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def stage(self, title: str, total: int | None = None) -> None:
        """A new stage begins, of `total` samples if that is known."""

    def restart(self, total: int) -> None:
        """The stage goes over so many more samples or layers."""

    def advance(self) -> None:
        """One more sample of the stage is done."""

    def close(self) -> None:
        """The work has ended, one way or the other."""

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def count(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def over(self, items: Sequence[T]) -> Iterator[T]:
        """`count`, for one of several passes in a stage."""
        self.restart(len(items))
        yield from self.count(items)
