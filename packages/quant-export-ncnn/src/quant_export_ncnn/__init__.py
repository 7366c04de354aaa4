"""From an ONNX model and some samples to a verified int8 ncnn model."""

from ._api import bundle, compare, export, get_table, quantize, run, verify
from ._errors import QuantizeError, QuantizeWarning
from ._report.schema import Report

__all__ = [
    "QuantizeError",
    "QuantizeWarning",
    "Report",
    "bundle",
    "compare",
    "export",
    "get_table",
    "quantize",
    "run",
    "verify",
]
