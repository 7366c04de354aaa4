"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from ._report import Progress


@contextmanager
def progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[Progress], None]]:
    """Shown on stderr if that is a terminal, or in a notebook."""
    console = Console(stderr=True)
    if not wanted or not (console.is_terminal or console.is_jupyter):
        yield lambda progress: None
        return
    columns = (
        "Calibrating",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "{task.description}",
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    # By default, rich would replace sys.stdout and sys.stderr.
    with bars.Progress(
        *columns, console=console, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda progress: bar.update(
            task,
            completed=progress.batches,
            description=f"{progress.samples_per_second:,.1f} samples/s",
        )
