"""What `run` reads of a report.json, from any release.

Other keys are ignored. A key that is added here needs a default, for the older files.
"""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from .._errors import QuantizeError, one_line
from .schema import FILE_NAME, VERSION


class _Header(BaseModel):
    format: Literal["quant-ncnn-report"]
    version: int


class StoredOutput(BaseModel):
    onnx_name: str
    ncnn_name: str
    shape: tuple[PositiveInt | None, ...]
    ncnn_drops_axis: int | None
    is_result: bool = True


class StoredInput(StoredOutput):
    dtype: str
    batch_axis: int | None
    ncnn_dtype: Literal["float32", "int32"]
    range: tuple[float, float] = (0, 1)
    table_rows: NonNegativeInt = 0
    fixed_value: Any = None
    state_from: str | None = None
    if_empty: Literal["fed", "computed"] | None = None


class StoredPreprocessing(BaseModel):
    channels: Literal["RGB", "BGR", "GRAY"]
    layout: Literal["CHW", "HWC"]
    resize: PositiveInt | None
    fit: Literal["crop", "letterbox", "stretch"]
    width: PositiveInt | None
    height: PositiveInt | None
    mean: list[float]
    std: list[float]
    resample: Literal["pillow", "bicubic", "ncnn"] = "pillow"


class StoredTask(BaseModel):
    settings: dict[str, Any] | None = None


class StoredNeed(BaseModel):
    release: int
    reason: str | None


class StoredEstimate(BaseModel):
    int8_work: int


class StoredReport(BaseModel):
    inputs: list[StoredInput]
    outputs: list[StoredOutput]
    conditions: list[str] = []
    box_outputs: list[str] = []
    estimates: dict[str, StoredEstimate] = {}
    needs_ncnn: StoredNeed | None = None
    preprocessing: StoredPreprocessing | None = None
    task: StoredTask | None = None
    verdict: str | None = None


def read_report(folder: Path) -> StoredReport:
    path = folder / FILE_NAME
    if not path.is_file():
        raise QuantizeError(
            f"There is no {path}. Give the folder that `quant-ncnn quantize` wrote."
        )
    try:
        data = json.loads(path.read_bytes())
        if (version := _Header.model_validate(data).version) > VERSION:
            raise QuantizeError(
                f"{path} has version {version}, and this release reads up to {VERSION}. "
                "Upgrade quant-export-ncnn."
            )
        return StoredReport.model_validate(data)
    except ValueError as error:
        raise QuantizeError(
            f"Cannot read {path}: {validation_fault(error)}. Quantize the model again."
        ) from error


def validation_fault(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return one_line(error)
    first = error.errors()[0]
    where = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in first["loc"])
    if first["type"] == "missing":
        return f"it lacks {where}"
    return f"{where or 'it'} cannot be {one_line(repr(first['input']), 40)}"
