"""Brings a config of version 1 up to date, through the report of its run.

Its `keep-float` patterns may use the names that pnnx gave the layers, and it may leave out `std`.
"""

import contextlib
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel

from .._errors import QuantizeError
from .schema import FILE_NAME
from .stored import read_report


class _Layer(BaseModel):
    ncnn_name: str
    onnx_nodes: list[str]
    onnx_weights: list[str]


class _Report(BaseModel):
    layers: list[_Layer]
    renamed_patterns: dict[str, list[str]] = {}


def matches(name: str, pattern: str) -> bool:
    """Whether `--keep-float` means this name, which may hold the characters of a pattern."""
    return name == pattern or fnmatchcase(name, pattern)


def migrate_keep_float(patterns: Sequence[str], folders: Sequence[Path]) -> dict[str, list[str]]:
    """The nodes that each pattern means, for the patterns that use a layer's former name.

    The first of the `folders` that has a sound report decides. A later run replaces that report
    and keeps the config, so the new report records the result.
    """
    for folder in folders:
        try:
            report = _Report.model_validate(json.loads((folder / FILE_NAME).read_bytes()))
        except (OSError, ValueError):
            continue  # If the names are outdated, the error for them gives the step.
        found = {x: report.renamed_patterns.get(x) or _nodes(x, report.layers) for x in patterns}
        return {pattern: nodes for pattern, nodes in found.items() if nodes}
    return {}


def had_raw_pixels(folders: Sequence[Path]) -> bool:
    """Whether the run gave photos to a float input as 0..255, which now takes `--std 1`."""
    for folder in folders:
        with contextlib.suppress(QuantizeError, OSError):
            recipe = (report := read_report(folder)).preprocessing
            return bool(recipe and set(recipe.std) == {1} and report.inputs[0].dtype == "float32")
    return False


def _nodes(pattern: str, layers: Sequence[_Layer]) -> list[str]:
    nodes, is_outdated = [], False
    for layer in layers:
        by_onnx = any(matches(x, pattern) for x in (*layer.onnx_nodes, *layer.onnx_weights))
        if by_onnx or matches(layer.ncnn_name, pattern):
            nodes += layer.onnx_nodes or [layer.ncnn_name]
            is_outdated |= bool(layer.onnx_nodes) and not by_onnx
    return nodes if is_outdated else []
