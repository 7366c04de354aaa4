import ctypes
import sys


def give_back_memory() -> None:
    """glibc keeps what was freed, and a thread's share of it is of no use to the others."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
