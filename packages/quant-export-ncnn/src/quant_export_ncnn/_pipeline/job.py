"""What the user asks of `quantize`, checked before any work is done."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from .._data.dataset import Data
from .._data.preprocess import PhotoOptions
from .._errors import QuantizeError
from .._ncnn.ports import ShapeOption
from .._options import EffortName, Engine, Method, Preference, Target
from .._support.extras import require_extra

Metric = Callable[[list[dict[str, Any]], list[dict[str, Any]]], float]


@dataclass(frozen=True, kw_only=True)
class Budget:
    min_sqnr: float | None = None
    min_agreement: float | None = None
    metric: Metric | None = None
    min_metric: float | None = None

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.min_metric is None):
            raise QuantizeError("metric and min_metric go together. Give both, or neither.")
        if self.metric is not None and not callable(self.metric):
            raise QuantizeError(f"metric={self.metric!r} must be a function of both outputs.")
        for name, least in self.goals.items():
            if not isinstance(least, int | float) or not math.isfinite(least):
                raise QuantizeError(f"{name} needs a finite number; got {least!r}.")
        if not 0 <= (self.min_agreement or 0) <= 100:
            raise QuantizeError(f"--min-agreement is a percentage; got {self.min_agreement}.")

    @property
    def goals(self) -> dict[str, float]:
        asked = {
            "--min-sqnr": self.min_sqnr,
            "--min-agreement": self.min_agreement,
            "min_metric": self.min_metric,
        }
        return {name: least for name, least in asked.items() if least is not None}


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """Attributes:
    device: Where ppq runs. By default on CUDA, if there is one.
    """

    engine: Engine = "native"
    method: Method | None = None
    equalize: bool = False
    device: str | None = None
    effort: EffortName = "default"
    target: Target = "cpu"
    prefer: Preference = "size"
    budget: Budget = field(default_factory=Budget)

    def __post_init__(self) -> None:
        kinds = {"engine": Engine, "effort": EffortName, "target": Target, "prefer": Preference}
        for name, kind in (kinds if self.method is None else kinds | {"method": Method}).items():
            if (value := getattr(self, name)) not in get_args(kind):
                known = ", ".join(get_args(kind))
                raise QuantizeError(f"--{name} must be one of {known}; got {value!r}.")
        if self.engine == "ppq":
            require_extra("ppq", "ppq", "--engine ppq")
        elif self.equalize:
            raise QuantizeError(
                "--equalize is for --engine ppq. Drop it: our engine equalizes where that helps."
            )


@dataclass(frozen=True, kw_only=True)
class Job:
    """Attributes:
    data: It may be None where the scales are given.
    title: What to call the model, if its file is a temporary one.
    exact: Whether a Q/DQ model must ship just as it was simulated.
    """

    model: Path
    data: Data | None
    eval_data: Data | None = None
    table: Path | None = None
    photos: PhotoOptions = field(default_factory=PhotoOptions)
    shape: ShapeOption | None = None
    keep_float: Sequence[str] = ()
    wishes: Wishes = field(default_factory=Wishes)
    title: str | None = None
    exact: bool = False
