"""What the user can ask for, checked before any work is done."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ._errors import QuantizeError
from ._support.extras import require_extra

EffortName = Literal["fast", "default", "best"]
EngineName = Literal["native", "ppq"]
Method = Literal["kl", "percentile", "mse", "max"]
Preference = Literal["size", "speed"]
Resample = Literal["pillow", "ncnn"]
TaskName = Literal["classify", "detect", "segment", "pose", "embed", "image"]
TargetName = Literal["cpu", "x86", "armv7", "armv8", "armv8.2", "armv8.6", "vulkan"]
Metric = Callable[[list[dict[str, Any]], list[dict[str, Any]]], float]
OLDEST_NCNN = 20240102  # The oldest release that `nox -s targets` runs.
TIMEOUT_SECONDS = 120.0


def require_timeout(seconds: float) -> float:
    if not (isinstance(seconds, int | float) and 0 < seconds <= 86400):
        raise QuantizeError(f"--timeout needs seconds above 0, up to 86400; got {seconds!r}.")
    return seconds


def release_of(given: int | str | None) -> int | None:
    """ncnn names a release by its date. Its wheels put "1.0." before that."""
    if given is None:
        return None
    if not (
        found := re.fullmatch(r"(?:v?1\.0\.)?(20\d\d)-?([01]\d)-?([0-3]\d)", str(given).strip())
    ):
        raise QuantizeError(f"--min-ncnn needs a release, such as 20240410; got {given!r}.")
    if (release := int("".join(found.groups()))) < OLDEST_NCNN:
        raise QuantizeError(
            f"Nothing is tested on an ncnn older than {OLDEST_NCNN}, such as {release}. Upgrade "
            f"it, or give --min-ncnn {OLDEST_NCNN} and check the result with `quant-ncnn verify`."
        )
    return release


@dataclass(frozen=True, kw_only=True)
class Budget:
    min_sqnr: float | None = None
    min_agreement: float | None = None
    max_drop: float | None = None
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
        if (self.max_drop or 0) < 0:
            raise QuantizeError(f"--max-drop is the points that may be lost; got {self.max_drop}.")
        percent = self.min_agreement or 0
        if not 0 <= percent <= 100:
            raise QuantizeError(f"--min-agreement is a percentage; got {percent}.")
        if 0 < percent <= 1:
            raise QuantizeError(
                f"--min-agreement is a percentage, and any model agrees on {percent:g}% of the "
                f"samples. For {percent:.4g} of them, give --min-agreement {100 * percent:.4g}."
            )

    @property
    def goals(self) -> dict[str, float]:
        asked = {
            "--min-sqnr": self.min_sqnr,
            "--min-agreement": self.min_agreement,
            "--max-drop": self.max_drop,
            "min_metric": self.min_metric,
        }
        return {name: least for name, least in asked.items() if least is not None}


def is_within(option: str, figure: float, bound: float) -> bool:
    """For one of a budget's goals."""
    return figure <= bound if option.startswith("--max") else figure >= bound


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    task: TaskName | None = None
    decode: Callable[[dict[str, Any]], Any] | None = None
    min_score: float | None = None
    nms_iou: float | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *get_args(TaskName)):
            known = ", ".join(get_args(TaskName))
            raise QuantizeError(f"--task must be one of {known}; got {self.task!r}.")
        if self.decode is not None and not callable(self.decode):
            raise QuantizeError(f"decode={self.decode!r} must be a function of the outputs.")
        if self.decode is not None and self.task not in (None, "detect"):
            raise QuantizeError(f"decode gives boxes, so it cannot go with --task {self.task}.")
        for option, value in {"--min-score": self.min_score, "--nms-iou": self.nms_iou}.items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
                raise QuantizeError(f"{option} needs a number from 0 to 1; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields are named as the command's options are."""

    engine: EngineName = "native"
    method: Method | None = None
    equalize: bool = False
    effort: EffortName = "default"
    target: TargetName = "cpu"
    prefer: Preference = "size"
    budget: Budget = field(default_factory=Budget)
    jobs: int | None = None
    device: str | None = None
    min_ncnn: int | str | None = None
    on: str | None = None
    timeout: float = TIMEOUT_SECONDS

    def has(self, release: int) -> bool:
        """Whether the files may use what came with this release of ncnn."""
        return release <= (release_of(self.min_ncnn) or release)

    def __post_init__(self) -> None:
        kinds = {"engine": EngineName, "effort": EffortName, "target": TargetName}
        kinds |= {"prefer": Preference} | ({} if self.method is None else {"method": Method})
        for name, kind in kinds.items():
            if (value := getattr(self, name)) not in get_args(kind):
                known = ", ".join(get_args(kind))
                raise QuantizeError(f"--{name} must be one of {known}; got {value!r}.")
        release_of(self.min_ncnn)
        require_timeout(self.timeout)
        if self.engine == "ppq":
            require_extra("ppq", "ppq", "--engine ppq")
        elif self.equalize:
            raise QuantizeError(
                "--equalize is for --engine ppq. Drop it: our engine equalizes where that helps."
            )
        jobs = self.jobs
        if jobs is not None and not (hasattr(jobs, "__index__") and operator.index(jobs) > 0):
            raise QuantizeError(f"--jobs needs a whole number above 0; got {jobs!r}.")
        if self.device is not None and not re.fullmatch(r"[a-z]+(:\d+)?", self.device):
            raise QuantizeError(f"--device needs cpu, cuda or cuda:N; got {self.device!r}.")


@dataclass(frozen=True)
class Effort:
    """Attributes:
    samples: How many are kept for the search, within `sample_bytes`.
    layer_samples: On how many each layer's effect is measured.
    thorough: Whether GPTQ tries more, and the search is repeated with rotated bottlenecks.
    headroom_db: What the range search may lose on the validation samples. Headroom costs more
        where the other errors are smaller.
    """

    samples: int
    sample_bytes: int
    layer_samples: int = 4
    thorough: bool = False
    headroom_db: float = 0.5


EFFORTS: dict[EffortName, Effort] = {
    "fast": Effort(32, 2**27, layer_samples=2),
    "default": Effort(128, 2**28),
    "best": Effort(128, 2**28, thorough=True, headroom_db=1.0),
}
