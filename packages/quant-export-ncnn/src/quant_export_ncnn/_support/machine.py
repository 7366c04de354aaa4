"""The cores and the memory that this process may use, which in a container are not the host's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_numbers("cpu", "cpu.max"),
        *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """The bytes that this process and its children may use."""
    host = psutil.virtual_memory().total
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return min([host, *(limit for name in names for [limit] in _numbers("memory", name))])


def _numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """What these files hold, in each control group that sets a limit in them."""
    for group in _groups(controller):
        with contextlib.suppress(OSError, ValueError):  # No limit is "max" or -1.
            numbers = [int(word) for name in names for word in (group / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in versions 1 and 2."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="replace").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                root = _GROUPS / controller if controllers else _GROUPS
                yield from (root / part for part in (group, *group.parents))
