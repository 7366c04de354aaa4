"""What the user can ask for. Each option is stated here once, and checked before any work."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from ._errors import QuantizeError
from ._support.extras import require_extra
from ._support.option import About, require_choices

if TYPE_CHECKING:
    from torch.nn import Module

    from quant_observers import QConfig

StrPath = str | os.PathLike[str]
EffortName = Literal["fast", "default", "best"]
EngineName = Literal["native", "ppq"]
Method = Literal["kl", "percentile", "mse", "max"]
Preference = Literal["balanced", "size", "speed"]
Resample = Literal["pillow", "bicubic", "ncnn"]
TaskName = Literal[
    "classify",
    "detect",
    "segment",
    "pose",
    "embed",
    "image",
    "regress",
    "matte",
    "text",
    "audio",
    "generate",
]
TargetName = Literal["phone", "cpu", "x86", "armv7", "armv8", "armv8.2", "armv8.6", "vulkan"]
Metric = Callable[[list[dict[str, Any]], list[dict[str, Any]]], float]
# The releases that `nox -s targets` runs, by the dates of their wheels.
NCNN_RELEASES = (
    *(20240102, 20240410, 20240820, 20241226, 20250428, 20250503, 20250916),
    *(20260114, 20260526, 20261020),
)
OLDEST_NCNN = NCNN_RELEASES[0]
_WHEEL_OF_TAG = {20260113: 20260114}
TIMEOUT_SECONDS = 120.0


def require_timeout(seconds: float) -> float:
    if not (isinstance(seconds, int | float) and 0 < seconds <= 86400):
        raise QuantizeError(f"--timeout needs seconds above 0, up to 86400; got {seconds!r}.")
    return seconds


def parse_release(text: str) -> int | None:
    """ncnn names a release by its date. Its wheels put "1.0." before that."""
    found = re.fullmatch(r"(?:v?1\.0\.)?(20\d\d)-?([01]\d)-?([0-3]\d)", text.strip())
    return _WHEEL_OF_TAG.get(date := int("".join(found.groups())), date) if found else None


def release_of(given: int | str | None) -> int | None:
    """The release that --min-ncnn names."""
    if given is None:
        return None
    if (release := parse_release(str(given))) is None:
        raise QuantizeError(f"--min-ncnn needs a release, such as 20240410; got {given!r}.")
    if release < OLDEST_NCNN:
        raise QuantizeError(
            f"Nothing is tested on an ncnn older than {OLDEST_NCNN}, such as {release}. Upgrade "
            f"it, or give --min-ncnn {OLDEST_NCNN} and check the result with `quant-ncnn verify`."
        )
    return release


class _Checked:
    """The base of each group of options. A group's checks go on to those of the next."""

    PANEL: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        require_choices(self)


@dataclass(frozen=True, kw_only=True)
class PhotoOptions(_Checked):
    """How a photo becomes the model's input."""

    PANEL = "Photos"
    resize: Annotated[int | None, About("Scale the short side to this length.", "N")] = None
    crop: Annotated[
        int | Sequence[int] | None, About("Cut this size from the centre.", "N|H,W", "integers")
    ] = None
    letterbox: Annotated[bool, About("Shrink to fit the model's size, and pad with grey.")] = False
    mean: Annotated[
        float | Sequence[float] | None,
        About("Subtract this, on the 0..255 scale.", "A,B,C", "numbers"),
    ] = None
    std: Annotated[
        float | Sequence[float] | None,
        About("Then divide by this, on the 0..255 scale.", "A,B,C", "numbers"),
    ] = None
    bgr: Annotated[bool, About("The model takes blue first; so do the mean and std.")] = False
    resample: Annotated[
        Resample | None,
        About("pillow is bilinear, and antialiases as bicubic does. ncnn does not, like OpenCV."),
    ] = None

    def over(self, usual: "PhotoOptions") -> "PhotoOptions":
        """These options, with the model's `usual` ones for each matter that they leave open."""
        matters = (("resize", "crop", "letterbox"), ("mean", "std"), ("resample",))
        left_open = (names for names in matters if set(names).isdisjoint(self.photo_options()))
        return replace(self, **{name: getattr(usual, name) for some in left_open for name in some})

    def photo_options(self) -> list[str]:
        """The names of those that were given."""
        values = {field.name: getattr(self, field.name) for field in fields(PhotoOptions)}
        return [name for name, value in values.items() if value is not None and value is not False]


@dataclass(frozen=True, kw_only=True)
class TaskOptions(_Checked):
    """What the model is judged by."""

    PANEL = "Task"
    task: Annotated[TaskName | None, About("What the model is for. By default, recognised.")] = None
    labels: Annotated[
        StrPath | None,
        About(
            "Those of the measured photos: class folders, COCO's JSON or YOLO's text files.",
            form="path",
        ),
    ] = None
    names: Annotated[
        StrPath | None,
        About("The model's classes in order: a text file with one a line, or YAML.", form="path"),
    ] = None
    decode: Annotated[
        Callable[[dict[str, Any]], Any] | None,
        About(
            "For a detector of any layout. Given the outputs by name, it returns a row of left, "
            "top, right, bottom, score and class for each box, before suppression.",
            form="python",
        ),
    ] = None
    min_score: Annotated[float | None, About("A box counts above this. By default 0.25.", "X")] = (
        None
    )
    nms_iou: Annotated[
        float | None,
        About("The overlap that suppresses a box. By default 0.45, or Ultralytics' 0.7.", "X"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decode is not None and not callable(self.decode):
            raise QuantizeError(f"decode={self.decode!r} must be a function of the outputs.")
        if self.decode is not None and self.task not in (None, "detect"):
            raise QuantizeError(f"decode gives boxes, so it cannot go with --task {self.task}.")
        for option, value in {"--min-score": self.min_score, "--nms-iou": self.nms_iou}.items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value <= 1):
                raise QuantizeError(f"{option} needs a number from 0 to 1; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ScaleOptions(_Checked):
    """Where the scales come from."""

    PANEL = "Scales"
    table: Annotated[
        StrPath | None,
        About("Take them from this table: ours, ncnn2table's or ppq's.", form="path"),
    ] = None
    engine: Annotated[EngineName, About("What finds them. ppq needs the extra [ppq].")] = "native"
    method: Annotated[
        Method | None, About("A fixed rule for each input's range, which the search leaves alone.")
    ] = None
    qconfig: Annotated[
        "QConfig | None",
        About(
            "Its observers choose each input's range, in place of a `method`, and each filter's "
            "scale. Their grids must be ncnn's: 8 bits, signed and symmetric.",
            form="python",
        ),
    ] = None
    equalize: Annotated[bool, About("Have ppq equalize the weights first.")] = False

    @property
    def has_free_ranges(self) -> bool:
        """Whether the search may choose the ranges, since the user named no rule for them."""
        return self.method is None and self.qconfig is None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine == "ppq":
            require_extra("ppq", "ppq", "--engine ppq")
        elif self.equalize:
            raise QuantizeError(
                "--equalize is for --engine ppq. Drop it: our engine equalizes where that helps."
            )


@dataclass(frozen=True, kw_only=True)
class Budget(_Checked):
    """The accuracy for which layers are left float."""

    PANEL = "Accuracy"
    min_sqnr: Annotated[
        float | None,
        About("Leave layers float until each part of each output has this SQNR.", "DB"),
    ] = None
    min_agreement: Annotated[
        float | None, About("The same for top-1 agreement with float.", "PERCENT")
    ] = None
    max_drop: Annotated[
        float | None, About("The same for the points that the task may lose.", "POINTS")
    ] = None
    metric: Annotated[
        Metric | None,
        About(
            "Given the float and the int8 outputs, each a dict by name for every sample, it "
            "returns a figure for which higher is better.",
            form="python",
        ),
    ] = None
    min_metric: Annotated[float | None, About("The least figure that will do.", form="python")] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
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
    """Whether the figure meets the bound of one of a budget's `goals`."""
    return figure <= bound if option == "--max-drop" else figure >= bound


@dataclass(frozen=True, kw_only=True)
class TargetOptions(_Checked):
    """Where the model will run."""

    PANEL = "Target"
    target: Annotated[
        TargetName, About("What will run the model. phone is armv8.2, and armv8.6 must gain too.")
    ] = "phone"
    prefer: Annotated[
        Preference,
        About(
            "balanced is the least work and size that leave the model good. size makes every "
            "layer int8, and speed ignores accuracy."
        ),
    ] = "balanced"
    min_ncnn: Annotated[
        int | str | None,
        About("Use nothing newer than this release of ncnn, such as 20240410.", "RELEASE", "text"),
    ] = None
    on: Annotated[
        str | None,
        About(
            "Time and verify on a device too. This starts a bundle's check program there, or a "
            "Python with the ncnn wheel, as 'ssh pi@board python3' does.",
            "COMMAND",
        ),
    ] = None
    timeout: Annotated[float, About("The longest wait for the device's answer.", "SECONDS")] = (
        TIMEOUT_SECONDS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        release_of(self.min_ncnn)
        require_timeout(self.timeout)

    def has(self, release: int) -> bool:
        """Whether the files may use what came with this release of ncnn."""
        return release <= (release_of(self.min_ncnn) or release)


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(TaskOptions, PhotoOptions):
    """What `quantize` and `compare` share."""

    shape: Annotated[
        Sequence[int] | Mapping[str, Sequence[int]] | None,
        About("The sizes of a dynamic input, or of several by name.", "[NAME=]1,3,H,W", "shapes"),
    ] = None
    jobs: Annotated[
        int | None,
        About(
            "Samples in work at once. By default, what the cores and memory allow. It does not "
            "change the result.",
            "N",
        ),
    ] = None
    pictures: Annotated[
        bool, About("Write pictures.html, with your photos, even into a folder for Ultralytics.")
    ] = False
    progress: Annotated[bool, About("Show progress on standard error.", form="python")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        jobs = self.jobs
        if jobs is not None and not (hasattr(jobs, "__index__") and operator.index(jobs) > 0):
            raise QuantizeError(f"--jobs needs a whole number above 0; got {jobs!r}.")


@dataclass(frozen=True, kw_only=True)
class Options(TargetOptions, Budget, ScaleOptions, MeasureOptions):
    """All the options of `quantize`."""

    inputs: Annotated[
        str | Sequence[str], About("Start at these ONNX tensors.", "NAME", "names")
    ] = ()
    outputs: Annotated[
        str | Sequence[str],
        About(
            "End at these ONNX tensors, as before a detector's post-processing.", "NAME", "names"
        ),
    ] = ()
    state: Annotated[
        str | Sequence[str],
        About("Feed this output back to this input. The data is then frames.", "IN=OUT", "names"),
    ] = ()
    eval_data: Annotated[
        StrPath | Iterable[Any] | None,
        About("Measure on these samples, rather than on some that are held out.", form="path"),
    ] = None
    effort: Annotated[EffortName, About("How long to search for accuracy.")] = "default"
    keep_float: Annotated[
        str | Sequence[str],
        About("Leave these layers float, by name. * and ? are wildcards.", "PATTERN", "names"),
    ] = ()
    device: Annotated[
        str | None,
        About("Where torch computes. By default on CUDA, if that works.", "cpu|cuda[:N]"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("inputs", "outputs", "state", "keep_float"):
            given = getattr(self, name) or ()
            object.__setattr__(self, name, [given] if isinstance(given, str) else list(given))
        object.__setattr__(self, "device", self.device and str(self.device))
        if self.device is not None and not re.fullmatch(r"[a-z]+(:\d+)?", self.device):
            raise QuantizeError(f"--device needs cpu, cuda or cuda:N; got {self.device!r}.")


_SAMPLES = "photos or arrays, as a folder, a list or one file; or Ultralytics' data.yaml."
_ITERABLES = (
    "It may also be an iterable, which is read once, of arrays, tensors, photos, paths, dicts by "
    "input name, or tuples with the inputs first. Each item may be a batch."
)


@dataclass(frozen=True)
class QuantizeArguments(Options):
    """The arguments of `quantize`."""

    model: Annotated[
        "StrPath | Module",
        About(
            "An ONNX file, float or in Q/DQ form; a float ncnn .param or its folder; a .pt2 file; "
            "or the name or the folder of an image model of timm or Hugging Face.",
            form="path",
            in_python="A float `torch.nn.Module` gets dynamic axes where its first samples differ.",
        ),
    ]
    data: Annotated[
        StrPath | Iterable[Any] | None,
        About(f"Calibration samples: {_SAMPLES} Given scales need none.", None, "path", _ITERABLES),
    ]
    out: Annotated[
        StrPath,
        About(
            "The folder for the model and its report. After an error it is as it was.", form="path"
        ),
    ]


@dataclass(frozen=True)
class CompareArguments(MeasureOptions):
    """The arguments of `compare`."""

    float_param: Annotated[
        StrPath,
        About("The float ncnn .param, with its .bin beside it; or an output folder.", form="path"),
    ]
    int8_param: Annotated[
        StrPath,
        About("The int8 one that any tool made from it; or another output folder.", form="path"),
    ]
    data: Annotated[
        StrPath | Iterable[Any], About(f"Samples: {_SAMPLES}", None, "path", _ITERABLES)
    ]
    out: Annotated[StrPath, About("The folder for the report.", form="path")]


@dataclass(frozen=True)
class Effort:
    """How many samples an `--effort` works with.

    Attributes:
        samples: How many are kept for the search, within `sample_bytes`.
        layer_samples: On how many each layer's effect is measured.
    """

    samples: int
    sample_bytes: int
    layer_samples: int = 4


EFFORTS: dict[EffortName, Effort] = {
    "fast": Effort(32, 2**27, layer_samples=2),
    "default": Effort(128, 2**28),
    "best": Effort(128, 2**28),
}
