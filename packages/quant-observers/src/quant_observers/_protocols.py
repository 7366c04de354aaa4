"""The protocols that join the packages. Nothing has to inherit from them."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class Observer(Protocol):
    """Anything that is called on tensors and then gives ``(scale, zero_point)``."""

    def __call__(self, x: Tensor, /) -> Tensor: ...

    def calculate_qparams(self) -> tuple[Tensor, Tensor]: ...


@runtime_checkable
class Quantizer(Observer, Protocol):
    """An observer that can also round what passes through it, with a switch for each job.

    The names are those of torch.ao's ``FakeQuantize``, which therefore fits.
    """

    @property
    def observer_enabled(self) -> bool | Tensor: ...

    @property
    def fake_quant_enabled(self) -> bool | Tensor: ...

    def enable_observer(self, enabled: bool, /) -> None: ...

    def enable_fake_quant(self, enabled: bool, /) -> None: ...


@runtime_checkable
class QConfig(Protocol):
    """How to quantize a layer: ``activation()`` and ``weight()`` each make a new quantizer.

    They may make a bare observer instead, which a layer then puts in a `FakeQuantize`.
    `QConfigTraits` has the members that a config may have too.
    """

    # Read-only, so that methods, frozen dataclasses and named tuples all fit.
    @property
    def activation(self) -> Callable[[], Observer]: ...

    @property
    def weight(self) -> Callable[[], Observer]: ...
