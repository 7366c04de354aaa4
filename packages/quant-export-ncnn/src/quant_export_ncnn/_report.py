"""The layout of report.json. docs/formats.md explains each field."""

import json
from pathlib import Path
from typing import Any, Literal, TypedDict

from ._errors import QuantizeError, one_line

FORMAT = "quant-ncnn-report"
VERSION = 1
FILE_NAME = "report.json"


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


class LayerEntry(TypedDict):
    ncnn_name: str
    type: str
    onnx_nodes: list[str]
    onnx_weights: list[str]
    precision: Literal["int8", "float"]
    float_reason: str | None
    own_sqnr_db: float | None
    input_scale: float | None
    winograd_off: bool
    narrowed_filters: int
    table_difference: str | None


class Samples(TypedDict):
    data: str
    samples: int


class Verification(Samples):
    used_in_calibration: bool
    layer_samples: int


class FloatCheck(TypedDict):
    samples: int
    worst_sqnr_db: float


class Size(TypedDict):
    float_bytes: int
    int8_bytes: int


class Timing(TypedDict):
    float_ms: float
    int8_ms: float


class Report(TypedDict):
    """What `quantize` did and measured: the contents of report.json."""

    format: str
    version: int
    packages: dict[str, str]
    model: str
    inputs: list[InputEntry]
    outputs: list[OutputEntry]
    preprocessing: dict[str, Any] | None
    ncnn_calls: dict[str, list[str]] | None
    calibration: Samples
    float_check: FloatCheck
    verification: Verification
    size: Size
    layers: list[LayerEntry]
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
        report: Report = json.loads(path.read_bytes())
        if report["format"] != FORMAT:
            raise ValueError("another program wrote it")
        newer = report["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged_report(folder, error) from error
    if newer:
        raise QuantizeError(
            f"{path} has version {report['version']}, and this release reads up to {VERSION}. "
            "Upgrade quant-export-ncnn."
        )
    return report


def damaged_report(folder: Path, error: Exception) -> QuantizeError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
    return QuantizeError(f"Cannot read {folder / FILE_NAME}: {cause}. Quantize the model again.")
