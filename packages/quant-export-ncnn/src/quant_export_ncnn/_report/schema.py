"""The layout of report.json. docs/formats.md explains each field."""

import json
import types
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from .._errors import QuantizeError, one_line

FORMAT = "quant-ncnn-report"
VERSION = 1
FILE_NAME, PAGE_NAME = "report.json", "report.html"


ScalesFrom = Literal["native", "ppq", "qdq", "table"]


class Port(TypedDict):
    onnx_name: str
    ncnn_name: str
    shape: list[int | None]
    ncnn_drops_axis: int | None


class InputEntry(Port):
    dtype: str
    batch_axis: int | None
    ncnn_dtype: str
    range: list[float]


class OutputEntry(Port):
    sqnr_db: float
    agreement_percent: float | None
    qdq_sqnr_db: float | None


class Histogram(TypedDict):
    low: float
    high: float
    counts: list[int]


class LayerEntry(TypedDict):
    ncnn_name: str
    type: str
    onnx_nodes: list[str]
    onnx_weights: list[str]
    precision: Literal["int8", "float"]
    float_reason: str | None
    weights: int
    products: int
    own_sqnr_db: float | None
    effect_sqnr_db: float | None
    accumulated_sqnr_db: float | None
    histogram: Histogram | None
    input_scale: float | None
    input_range: list[float] | None
    winograd_off: bool
    narrowed_filters: int
    table_difference: str | None
    qdq_difference: str | None
    qdq_sqnr_db: float | None


class Preprocessing(TypedDict):
    channels: Literal["RGB", "BGR", "GRAY"]
    layout: Literal["CHW", "HWC"]
    resize: int | None
    fit: Literal["crop", "letterbox", "stretch"]
    width: int | None
    height: int | None
    mean: list[float]
    std: list[float]


class Samples(TypedDict):
    data: str
    samples: int


class Verification(Samples):
    used_in_calibration: bool
    layer_samples: int


class SearchStep(TypedDict):
    step: str
    sqnr_db: float
    kept: bool


class Calibration(Samples):
    method: str | None
    effort: str
    steps: list[SearchStep]


class BudgetEntry(TypedDict):
    option: str
    least: float
    reached: float
    samples: int


class Qdq(TypedDict):
    unrounded: list[str]


class FloatCheck(TypedDict):
    against: str
    samples: int
    worst_sqnr_db: float


class Size(TypedDict):
    float_bytes: int
    int8_bytes: int


class LayerTiming(TypedDict):
    ncnn_name: str
    float_ms: float | None
    int8_ms: float | None


class Timing(TypedDict):
    float_ms: float
    int8_ms: float
    layers: list[LayerTiming]


class Report(TypedDict):
    """What `quantize` did and measured: the contents of report.json."""

    format: str
    version: int
    packages: dict[str, str]
    model: str
    inputs: list[InputEntry]
    outputs: list[OutputEntry]
    preprocessing: Preprocessing | None
    ncnn_calls: dict[str, list[str]] | None
    scales_from: ScalesFrom | None
    calibration: Calibration | None
    qdq: Qdq | None
    budget: list[BudgetEntry]
    float_check: FloatCheck | None
    verification: Verification
    size: Size
    layers: list[LayerEntry]
    table_faults: list[str]
    warnings: list[str]
    timing: Timing


def write_report(report: Report, folder: Path) -> None:
    (folder / FILE_NAME).write_bytes(json.dumps(report, indent=2, allow_nan=False).encode() + b"\n")


def read_report(folder: Path) -> Report:
    path = folder / FILE_NAME
    if not path.is_file():
        raise QuantizeError(
            f"There is no {path}. Give the folder that `quant-ncnn quantize` wrote."
        )
    try:
        report: Report = json.loads(path.read_bytes(), parse_float=_number)
        _require({"format": Literal["quant-ncnn-report"], "version": int}, report, "")
        if report["version"] > VERSION:
            raise QuantizeError(
                f"{path} has version {report['version']}, and this release reads up to {VERSION}. "
                "Upgrade quant-export-ncnn."
            )
        _require(Report, report, "")
    except ValueError as error:
        raise QuantizeError(
            f"Cannot read {path}: {one_line(error)}. Quantize the model again."
        ) from error
    return report


def _number(text: str) -> float:
    """Tools that pass JSON on may write 224 as 224.0."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _require(kind: Any, value: Any, where: str) -> None:
    """Raise a ValueError that names the field unless `value` has the type `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if types.NoneType in arguments:
        if value is not None:
            _require(arguments[0], value, where)
    elif (is_typeddict(kind) or isinstance(kind, dict)) and isinstance(value, dict):
        for key, field in (kind if isinstance(kind, dict) else get_type_hints(kind)).items():
            if key not in value:
                raise ValueError(f"it lacks {where}.{key}")
            _require(field, value[key], f"{where}.{key}")
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            _require(arguments[0], item, f"{where}[{index}]")
    elif not (
        value in arguments
        if origin is Literal
        else type(value) is (origin or kind) or (kind, type(value)) == (float, int)
    ):
        raise ValueError(f"{where or 'it'} cannot be {one_line(repr(value), 40)}")
