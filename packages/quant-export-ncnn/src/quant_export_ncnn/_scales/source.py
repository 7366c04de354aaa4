"""What the pipeline knows of where the first plan comes from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from .._data.fitting import Sample
from .._frontends.onnx.qdq.rounding import Rounding
from .._int8.plan import Plan
from .._model.conversion import Conversion
from .._model.peaks import Peaks
from .._report.schema import ScalesFrom

ALWAYS_ZERO = "its input was zero on every calibration sample"


class Difference(NamedTuple):
    """How ncnn departs from a model with its own scales, and whether `export` must refuse that."""

    text: str
    is_grave: bool = True


@dataclass(frozen=True)
class RequestedScales:
    """What a model with its own scales asks for, and where a plan departs from that.

    Attributes:
        roundings: By layer, the model's grid for its input.
        differences: By layer, how ncnn departs from the model.
        lost: The nodes that the model rounds, and that became no layer of their own.
        elsewhere: The roundings in front of anything but a layer with weights.
    """

    roundings: Mapping[str, Rounding]
    differences: Mapping[str, Difference]
    lost: list[str]
    elsewhere: list[str]


@dataclass(frozen=True, kw_only=True)
class Scales:
    """The first plan, as a scale source gives it.

    Attributes:
        conversion: The float model that `plan` is for. It is new if its weights had to change.
        samples: How many the scales were fitted to, or None if they were given.
        packages: The versions of any that found them.
        peaks: Of the blobs on those samples, if the source ran the float model on them.
    """

    plan: Plan
    conversion: Conversion
    samples: int | None = None
    requested: RequestedScales | None = None
    packages: Mapping[str, str] = field(default_factory=dict)
    peaks: Peaks | None = None


class ScaleSource(Protocol):
    @property
    def name(self) -> ScalesFrom: ...

    @property
    def fits_samples(self) -> bool:
        """Whether it needs samples, which then cannot measure the result."""

    @property
    def allows_search(self) -> bool:
        """Whether a better plan may take the place of its own."""

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        """Decide for the layers that `start` leaves open."""


class NoScales:
    """The scale source for a float model without data. Only its stored weights can shrink."""

    name: ClassVar[ScalesFrom] = "none"
    fits_samples, allows_search = False, True

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        names = (layer.name for layer in conversion.model.weighted if start.is_open(layer))
        plan = start.with_float("there is no --data to calibrate it with", *names)
        return Scales(plan=plan, conversion=conversion)
