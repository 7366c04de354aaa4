"""Finding which quantizer was first given NaN, and in which sample, with one wait per batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import ObserverError

from ._batches import tensors
from ._errors import CalibrationError, listed
from ._sites import Site


class Watch:
    """Hooks on the sites.

    Attributes:
        reached: The names of the sites that have been called.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self.reached = {site.name for site in sites if not isinstance(site.member, nn.Module)}
        self._peaks: list[tuple[Site, Tensor]] = []
        self._entered: Site | None = None
        self._hooks, self._hooked = ExitStack(), set[str]()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._hooks:
            self.hook_new_sites()
            yield

    def hook_new_sites(self) -> list[str]:
        new = [site for site in self._sites if site.name not in self._hooked]
        for site in new:
            self._hooked.add(site.name)
            if isinstance(module := site.member, nn.Module):
                self._hooks.enter_context(module.register_forward_pre_hook(partial(self._in, site)))
                self._hooks.enter_context(module.register_forward_hook(self._out))
        return [site.name for site in new]

    @contextmanager
    def batch(self, where: str, samples: int) -> Iterator[None]:
        """Run one batch in here."""
        self._peaks.clear()
        try:
            yield
        except Exception as error:
            self._check(where, samples)  # NaN is the cause, whatever it made the model do next.
            if isinstance(error, ObserverError):
                who = repr(self._entered.name) if self._entered else "an observer"
                raise CalibrationError(f"In {where}, {who} failed: {error}") from error
            raise
        self._check(where, samples)

    def check_output(self, output: Any, where: str) -> None:
        """A mask disappears in softmax. A -inf that spoils the output was no mask."""
        peaks = [t.max() for t in tensors(output) if t.is_floating_point()]
        if peaks and not _all_below_infinity(peaks) and (masked := self._masked()):
            raise CalibrationError(
                f"In {where}, the model's output has NaN or infinity, and {listed(masked)} had "
                "been given -inf. Check the data and the layers before."
            )

    def _in(self, site: Site, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._entered = site
        for x in tensors(args[:1]):
            self.reached.add(site.name)
            if x.is_floating_point():
                peaks = x.amax(list(range(1, x.ndim))) if x.ndim > 1 else x.max().reshape(1)
                self._peaks.append((site, peaks.detach()))

    def _out(self, *_: object) -> None:
        self._entered = None

    def _masked(self) -> list[str]:
        return [site.name for site in self._sites if site.masked]

    def _check(self, where: str, samples: int) -> None:
        if not self._peaks or _all_below_infinity([peaks for _, peaks in self._peaks]):
            return
        site, peaks = next(call for call in self._peaks if not _all_below_infinity([call[1]]))
        if site.for_weight:
            raise CalibrationError(
                f"The weight at {site.name!r} has NaN or infinity. Check the model's checkpoint."
            )
        if len(peaks) == samples:
            where = f"sample {int((peaks < math.inf).int().argmin())} of {where}"
        masked = self._masked()
        hint = f" {listed(masked)} had been given -inf, which may be the cause." if masked else ""
        raise CalibrationError(
            f"{site.name!r} was given NaN or infinity in {where}. Check that data and the layers "
            f"before this one.{hint}"
        )


def _all_below_infinity(peaks: Sequence[Tensor]) -> bool:
    """False for NaN too. This is the one place that waits for the device."""
    joined = torch.cat([p.to(peaks[0].device).reshape(-1) for p in peaks])
    return bool((joined < math.inf).all())
