"""What the search needs of whatever runs the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from torch import Tensor

from ..algorithms import Hessian, InputQParams

if TYPE_CHECKING:
    from ._site import Site

T = TypeVar("T")
R = TypeVar("R")
# "few" are as many of the fit samples as a mean needs.
Split = Literal["fit", "few", "validation"]
Candidates = Mapping["Site", Sequence[InputQParams]]


class NoGradientError(Exception):
    """The backend has no backward pass for this model."""


class Product(Protocol):
    """A layer that multiplies a rounded input by rounded weights. It is hashed by identity."""

    @property
    def filters(self) -> Tensor:
        """The float weights, as ``[groups, outputs per group, channels per group, kernel]``."""

    @property
    def has_patches(self) -> bool:
        """Whether it has `patches`. Without them its weights keep their nearest integers."""

    @property
    def corrects_bias(self) -> bool:
        """Whether it can take a correction of its bias."""

    def patches(self, x: Tensor) -> Tensor:
        """`algorithms.patches` of its input, on the device of its filters."""

    def round_weights(self, grid: InputQParams | None, hessian: Hessian | None) -> Any:
        """Its integers for an input on this grid: by GPTQ, or the nearest without a Hessian."""

    def rounded_filters(self, weights: Any | None) -> Tensor:
        """The floats that a result of `round_weights` stands for, or the calibrated integers."""


@dataclass(frozen=True)
class State:
    """A quantized model. What it does not list is as it was calibrated.

    Attributes:
        weights: Results of `Product.round_weights`.
        biases: What to add to each bias.
    """

    grids: Mapping["Site", InputQParams] = field(default_factory=dict)
    weights: Mapping[Product, Any] = field(default_factory=dict)
    biases: Mapping[Product, Tensor] = field(default_factory=dict)


class Backend(Protocol):
    """Runs a calibrated model on the samples that fit, and on those that validate."""

    @property
    def sites(self) -> Sequence["Site"]: ...

    @property
    def runs(self) -> int:
        """How often `observe` runs the model for the fit samples."""

    @property
    def hessian_bytes(self) -> int:
        """The room for the Hessians of one pass."""

    def observe(
        self, sites: Sequence["Site"], see: Callable[["Site", Tensor, int], None], split: Split
    ) -> None:
        """Show `see` each site's float values and their number of samples, in a fixed order."""

    def rate_by_gradients(self, candidates: Candidates, split: Split) -> Mapping["Site", Tensor]:
        """The squared error that each grid would add to the outputs, from `Site.rate`."""

    def rate_by_trials(self, candidates: Candidates, split: Split) -> Mapping["Site", Tensor]:
        """The same after a `NoGradientError`, or nothing if the backend has no other way."""

    def measure(self, state: State, gives_up: Callable[[Tensor], bool]) -> Tensor | None:
        """The signal and the noise in each part of the outputs, as ``[samples, 2, parts]``.

        It may stop where it `gives_up` on the samples so far. None is for a state that it cannot
        build.
        """

    def map(self, work: Callable[[T], R], items: Sequence[T], extra_bytes: int) -> Iterable[R]:
        """The results in order. It may work on several items at once, which need so many bytes."""

    def show(self, stage: str) -> None:
        """Tell the user that a stage begins."""
