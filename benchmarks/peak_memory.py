"""Run a command, and print its time and the peak resident memory of all its processes together.

usage: python benchmarks/peak_memory.py COMMAND...
"""

import contextlib
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    peak_mib: int
    lines: dict[str, float]  # When each line was printed.


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        command = root.cmdline()
        # For a moment after a fork, a child shows its parent's memory as its own.
        children = [child for child in root.children(recursive=True) if child.cmdline() != command]
        for process in (root, *children):
            total += process.memory_info().rss
    return total


def measure(command: list[str]) -> Cost:
    """Exits with the command's last words if it fails."""
    start, peak = time.perf_counter(), 0
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        timed = (
            (line.decode(errors="replace").strip(), time.perf_counter() - start)
            for line in process.stdout or ()
        )
        reading, root = thread.submit(lambda: dict(timed)), psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, resident_bytes(root))
            # Seldom, since looking takes time from the command.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        cost = Cost(time.perf_counter() - start, peak >> 20, reading.result())
    if process.returncode:
        sys.exit("\n".join([f"{' '.join(command)} failed:", *list(cost.lines)[-5:]]))
    return cost


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    cost = measure(sys.argv[1:])
    print(*cost.lines, sep="\n", file=sys.stderr)
    print(json.dumps({"seconds": round(cost.seconds, 1), "peak_mib": cost.peak_mib}))
