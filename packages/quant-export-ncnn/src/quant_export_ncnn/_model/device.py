"""Where torch computes: on a GPU if one works, and otherwise on the CPU."""

from collections.abc import Callable
from typing import TypeVar

import torch

from .._errors import one_line

R = TypeVar("R")
_CPU = torch.device("cpu")


class Device:
    """torch also lists a GPU that is too old for its kernels, or full. Only using it tells."""

    def __init__(self, asked: str | None, warn: Callable[[str], None]) -> None:
        self._asked, self._warn = asked, warn

    def run(self, work: Callable[[torch.device], R], *errors: type[Exception]) -> R:
        """Run `work`. If it fails on a GPU, with torch's errors or these, all work moves."""
        name = self._asked or ("cuda" if torch.cuda.is_available() else "cpu")
        caught: tuple[type[Exception], ...] = (RuntimeError, AssertionError, ImportError, *errors)
        if name != "cpu":
            try:
                device = torch.device(name)
                torch.ones(1, device=device).add(1).item()
                return work(device)
            except caught as error:
                self._warn(
                    f"Cannot compute on {name}, so the CPU is used: {one_line(error, 200)}. "
                    "--device cpu skips the attempt."
                )
                self._asked = "cpu"
        return work(_CPU)
