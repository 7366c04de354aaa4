"""The layout of report.json. docs/formats.md explains each field."""

import json
import math
from pathlib import Path
from typing import Any, Literal, TypedDict

FORMAT = "quant-ncnn-report"
VERSION = 2
FILE_NAME, PAGE_NAME = "report.json", "report.html"
PICTURES_NAME = "pictures.html"
_MOST_DB = 200.0  # JSON has no infinity. float32 itself ends near 150 dB.


SampleUse = Literal["the scales", "the search steps", "the float layers"]
SCALES: SampleUse = "the scales"
SEARCH_STEPS: SampleUse = "the search steps"
FLOAT_LAYERS: SampleUse = "the float layers"
ScalesFrom = Literal["native", "ppq", "qdq", "table", "none"]
Storage = Literal["int8", "table", "fp16", "float32"]
Grade = Literal["good", "fair", "poor"]
Judgement = Grade | Literal["not judged"]
NOT_JUDGED: Judgement = "not judged"
FP16, WRITTEN, ALL_INT8 = "fp16", "this model", "all int8"  # The models of a `Comparison`.
EXPECTED_AGREEMENT = "expected top-1 agreement"  # The measure that `--min-agreement` goes by.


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
    table_rows: int
    fixed_value: Any
    state_from: str | None
    if_empty: Literal["fed", "computed"] | None


class PartEntry(TypedDict):
    name: str
    sqnr_db: float | None


class OutputEntry(Port):
    is_result: bool
    sqnr_db: float
    variation_db: float | None
    parts: list[PartEntry]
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
    stored_as: Storage
    float_reason: str | None
    weights: int
    products: int
    own_sqnr_db: float | None
    effect_sqnr_db: float | None
    accumulated_sqnr_db: float | None
    histogram: Histogram | None
    input_scale: float | None
    input_range: list[float] | None
    per_token: bool
    in_blocks: bool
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
    resample: Literal["pillow", "bicubic", "ncnn"]


class ResizingCost(TypedDict):
    samples: int
    input_sqnr_db: float
    output_sqnr_db: float


class Measure(TypedDict):
    name: str
    unit: str
    value: float
    float_value: float | None
    drop: float | None
    low: float | None
    high: float | None
    detail: str
    grades: list[Grade] | None
    good_from: float | None


class Boxes(TypedDict):
    kept: int
    lost: int
    added: int


class TaskEntry(TypedDict):
    name: str
    assumed: str | None
    measures: list[Measure]
    boxes: Boxes | None
    parts: list[PartEntry]
    settings: dict[str, Any] | None
    pairing: str | None


class Samples(TypedDict):
    data: str
    samples: int


class Verification(Samples):
    used_in_calibration: bool
    used_for: list[SampleUse]
    random_inputs: bool
    closed_loop: bool
    layer_samples: int


class SearchStep(TypedDict):
    step: str
    sqnr_db: float
    kept: bool


class Calibration(Samples):
    method: str | None
    effort: str
    steps: list[SearchStep]
    checksums: list[int]


class BudgetEntry(TypedDict):
    option: str
    least: float
    reached: float
    on_test: float | None
    met: bool
    samples: int
    samples_needed: int | None


class Qdq(TypedDict):
    unrounded: list[str]


class FloatCheck(TypedDict):
    against: str
    samples: int
    worst_sqnr_db: float


class Size(TypedDict):
    float_bytes: int
    int8_bytes: int
    half_floats: bool


class LayerTiming(TypedDict):
    ncnn_name: str
    float_ms: float | None
    int8_ms: float | None


class Timing(TypedDict):
    float_ms: float
    int8_ms: float
    layers: list[LayerTiming]


class NeededNcnn(TypedDict):
    release: int
    reason: str | None


class Estimate(TypedDict):
    unit: str
    float_work: int
    int8_work: int


class Alternative(TypedDict):
    """One of the models that the report sets side by side."""

    name: str
    sqnr_db: float
    measure: Measure | None
    bytes: int
    work: int | None
    milliseconds: dict[str, float]


class Comparison(Samples):
    """Some models' accuracy on the same samples, and their estimated work on one target."""

    target: str
    models: list[Alternative]


class DeviceOutput(TypedDict):
    onnx_name: str
    sqnr_db: float
    variation_db: float | None
    agreement_percent: float | None


class DeviceEntry(TypedDict):
    """What `verify` measured on one machine: an item of `devices` in report.json."""

    command: str
    machine: str
    ncnn: int
    gpu: str | None
    fp16: bool
    data: str
    samples: int
    measures: list[Measure]
    outputs: list[DeviceOutput]
    sqnr_db: float
    here_sqnr_db: float
    float_sqnr_db: float
    matches: bool
    first_wrong_layer: str | None
    float_ms: float
    int8_ms: float


class Report(TypedDict):
    """What `quantize` did and measured: the contents of report.json."""

    format: str
    version: int
    packages: dict[str, str]
    model: str
    inputs: list[InputEntry]
    conditions: list[str]
    outputs: list[OutputEntry]
    box_outputs: list[str]
    task: TaskEntry | None
    verdict: Judgement
    preprocessing: Preprocessing | None
    resizing_cost: ResizingCost | None
    ncnn_usage: dict[str, list[str]]
    scales_from: ScalesFrom | None
    calibration: Calibration | None
    qdq: Qdq | None
    budget: list[BudgetEntry]
    float_check: FloatCheck | None
    verification: Verification
    size: Size
    layers: list[LayerEntry]
    float32_layers: dict[str, str]
    table_faults: list[str]
    warnings: list[str]
    timing: Timing
    target: str
    prefer: str
    estimates: dict[str, Estimate]
    comparison: Comparison | None
    needs_ncnn: NeededNcnn
    devices: list[DeviceEntry]
    renamed_patterns: dict[str, list[str]]
    files: dict[str, str]


def reported_db(value: float) -> float:
    return -_MOST_DB if math.isnan(value) else round(min(max(value, -_MOST_DB), _MOST_DB), 2) + 0.0


def write_report(report: Report, folder: Path) -> None:
    (folder / FILE_NAME).write_bytes(json.dumps(report, indent=2, allow_nan=False).encode() + b"\n")
