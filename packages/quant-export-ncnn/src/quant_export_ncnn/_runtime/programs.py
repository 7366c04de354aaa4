"""How child processes are started, and what they leave behind when they fail."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._errors import one_line


def child_environment() -> dict[str, str]:
    """The variables of a child process. They switch off ONNX Runtime's telemetry."""
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path if path)
    return {"ORT_DISABLE_TELEMETRY": "1", **os.environ, "PYTHONPATH": paths}


def python_module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", name]


def run_program(
    command: Sequence[str],
    folder: Path,
) -> tuple[int, str]:
    """Run a program, and return its exit code and all that it printed."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            cwd=folder,
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends the child.
        ) as process,
    ):
        try:
            code = process.wait()
        finally:
            process.kill()
        log.seek(0)
        return code, log.read().decode(errors="replace")


def last_words(log: str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", log)
    return one_line((text.strip().splitlines() or ["none"])[-1])
