"""Progress on standard error: a live bar in a terminal, and a line per stage in a log."""

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from .events import Events


def plain_console(*, stderr: bool = False) -> Console:
    """Names come from the user's files, so nothing in them may be read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape control characters, and bytes of file names that are not text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _TimeLeft(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        return super().render(task).append(" left") if task.time_remaining else Text()


class ProgressDisplay(Events):
    def __init__(self) -> None:
        super().__init__()
        self._console = plain_console(stderr=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            _TimeLeft(compact=True),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )

    def stage(self, title: str, total: int | None = None) -> None:
        for task in self._progress.task_ids:
            self._progress.remove_task(task)
        self._progress.add_task(title, total=total, count="")
        if self._console.is_interactive:
            self._progress.start()
        else:
            self._console.print(f"{title}...")

    def restart(self, total: int) -> None:
        self._progress.reset(self._progress.task_ids[0], total=total, count="")

    def advance(self) -> None:
        (task,) = self._progress.tasks
        of = f"/{task.total:.0f}" if task.total else ""
        self._progress.update(task.id, advance=1, count=f"{task.completed + 1:.0f}{of}")

    def close(self) -> None:
        if self._console.is_interactive:
            self._progress.stop()


def say_warning(message: str) -> None:
    say("Warning", message, "bold yellow")


def say(label: str, message: str, style: str = "bold red") -> None:
    plain_console(stderr=True).print(Text.assemble((f"{label}: ", style), printable(message)))
