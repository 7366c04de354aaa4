"""The layout of report.json, and the reference for its keys."""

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
    """An input or an output.

    Attributes:
        onnx_name: From an ncnn model, the name of its blob.
        shape: That of one sample in ONNX, with None where it is dynamic.
        ncnn_drops_axis: The axis that ncnn's blob lacks.
    """

    onnx_name: str
    ncnn_name: str
    shape: list[int | None]
    ncnn_drops_axis: int | None


class InputEntry(Port):
    """An input.

    Attributes:
        ncnn_dtype: int32 for indices into an embedding, and otherwise float32.
        range: Of the values that calibration saw.
        table_rows: What the application adds to a negative index.
        fixed_value: That of an input which the ncnn model lacks. Its `ncnn_name` is empty.
        state_from: For a state, the output that it takes from the run before.
        if_empty: For a decoder's cache, whether the first run is fed an empty one or computes it.
    """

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
    """An output, measured against float.

    Attributes:
        is_result: False for a decoder's cache, which is not judged.
        variation_db: The SQNR against how much float's output varies between samples.
        kind, agreement_percent, cosine: Only for a vector.
        qdq_sqnr_db: Against the user's model with its own scales.
    """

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
    """A layer with weights, or a matrix product.

    Attributes:
        own_sqnr_db: Of its output, from its float input.
        effect_sqnr_db: Of the model's worst part, when only this layer is quantized.
        accumulated_sqnr_db: Of its output in the int8 model.
        histogram: Of its input.
        per_token, in_blocks: Whether each token, or each block of one, has its own range.
        table_difference: What model.table cannot express of it.
        qdq_difference, qdq_sqnr_db: How it departs from the scales that were given.
    """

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
    """How far ncnn's own resizing would move the input and the float model's output."""

    samples: int
    input_sqnr_db: float
    output_sqnr_db: float


class Measure(TypedDict):
    """One of a task's figures.

    Attributes:
        float_value: The float model's, if it is by the labels.
        drop: In points.
        low, high: The 95% interval. By the labels, it is that of the drop.
        grades: At worst, as measured, and at best.
    """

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
    """What the model is for, and how well it does that.

    Attributes:
        assumed: The reason, unless the user named the task.
        parts: Of a detector's decoded outputs.
        settings: What `run` and `bundle` need to decode the outputs.
        pairing: How the labels' classes were paired with the model's.
    """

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
    """The samples behind the outputs' figures.

    Attributes:
        used_for: What else they decided.
        used_in_calibration: Whether that includes the scales.
        closed_loop: Whether the model ran on its own states.
        layer_samples: How many are behind each layer's figures.
    """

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
    """How the scales were found.

    Attributes:
        checksums: Of a few samples, by which `verify` knows that data again.
    """

    method: str | None
    effort: str
    steps: list[SearchStep]
    checksums: list[int]


class BudgetEntry(TypedDict):
    """One option of a budget.

    Attributes:
        least: What it asks. For --max-drop, that is the most.
        on_test: The figure on the samples that were held out, if any were.
        samples_needed: How many it would take, if there were too few to tell.
    """

    option: str
    least: float
    reached: float
    on_test: float | None
    met: bool
    samples: int
    samples_needed: int | None


class Qdq(TypedDict):
    """The roundings of a Q/DQ model that also feed a layer which takes floats."""

    unrounded: list[str]


class FloatCheck(TypedDict):
    """float.param against ONNX Runtime, PyTorch or the given ncnn model."""

    against: str
    samples: int
    worst_sqnr_db: float


class Size(TypedDict):
    """Of the two .bin files. With `half_floats`, some weights are stored as fp16."""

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
    """The work of the two models on one kind of CPU."""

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
    """What `verify` measured on one machine: an item of `devices` in report.json.

    Attributes:
        command: Its program, and four digits that tell it from others.
        sqnr_db, here_sqnr_db: Of the int8 model's worst part, there and on this machine.
        float_sqnr_db: That of the float model there, on the first sample.
    """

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
    """What `quantize` did and measured: the contents of report.json.

    Attributes:
        conditions: What the inputs must meet, such as ``in0.shape[2] % 32 == 0``, with ONNX's axes.
        box_outputs: The blobs of ncnn's own detection layers. `outputs` are then what those read.
        preprocessing: None for arrays.
        ncnn_usage: The lines of "cpp" and of "python" that use the model's bundle.
        scales_from, calibration, float_check: None from `compare`.
        float32_layers: The reason for each layer that must not use fp16.
        table_faults: What ncnn2int8 would break in this model.
        renamed_patterns: The nodes that each keep-float pattern of a version 1 config became.
        files: The SHA-256 of each other file, by which a later run knows what it may replace.
    """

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
