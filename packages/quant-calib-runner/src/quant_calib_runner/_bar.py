"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from ._report import Progress


@contextmanager
def progress_bar(total: int | None, wanted: bool) -> Iterator[Callable[[Progress], None]]:
    """Shown on stderr if that is a terminal, or in a notebook."""
    if (console := _console(wanted)) is None:
        yield lambda progress: None
        return
    columns = (
        "Calibrating",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "{task.description}",
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with _display(console, *columns) as bar:
        task = bar.add_task("", total=total)
        yield lambda progress: bar.update(
            task,
            completed=progress.batches,
            description=f"{progress.samples_per_second:,.1f} samples/s",
        )


@contextmanager
def status_line(wanted: bool) -> Iterator[Callable[[str], None]]:
    """Says what is being done, where a bar would show."""
    if (console := _console(wanted)) is None:
        yield lambda text: None
        return
    columns = bars.SpinnerColumn(), "{task.description}", bars.TimeElapsedColumn()
    with _display(console, *columns) as bar:
        task = bar.add_task("Observing each channel", total=None)
        yield lambda text: bar.update(task, description=text)


def _console(wanted: bool) -> Console | None:
    console = Console(stderr=True)
    return console if wanted and (console.is_terminal or console.is_jupyter) else None


def _display(console: Console, *columns: str | bars.ProgressColumn) -> bars.Progress:
    # By default, rich would replace sys.stdout and sys.stderr.
    return bars.Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
