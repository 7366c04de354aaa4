"""Run a command, and print its time and the peak resident memory of all its processes together.

usage: python benchmarks/peak_memory.py COMMAND...
"""

import contextlib
import json
import subprocess
import sys
import time

import psutil


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        command = root.cmdline()
        # For a moment after a fork, a child shows its parent's memory as its own.
        children = [child for child in root.children(recursive=True) if child.cmdline() != command]
        for process in (root, *children):
            total += process.memory_info().rss
    return total


def main(command: list[str]) -> int:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, resident_bytes(root))
            time.sleep(0.02)
    print(json.dumps({"seconds": round(time.perf_counter() - start, 1), "peak_mib": peak >> 20}))
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
