"""The layout of report.json. docs/formats.md explains each field."""

import json
from pathlib import Path
from typing import Literal, TypedDict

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
    kind: Literal["scores", "embedding"] | None
    agreement_percent: float | None
    cosine: float | None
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
    used_for: list[str]
    random_inputs: bool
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
    on_test: float | None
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
    ncnn_usage: dict[str, list[str]]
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
