"""Switches of glibc's allocator. With another C library they do nothing."""

import ctypes
import sys

_M_PERTURB = -6


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def give_back_memory() -> None:
    """glibc keeps what was freed, and a thread's share of it is of no use to the others."""
    _call("malloc_trim", 0)


def use_dirty_memory(dirty: bool) -> None:
    """Fill new memory as ``MALLOC_PERTURB_=1`` does: each float is then -1.7e38, never 0."""
    _call("mallopt", _M_PERTURB, int(dirty))
