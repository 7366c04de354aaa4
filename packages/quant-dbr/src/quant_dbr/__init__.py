"""Quantize an eager model as it is written."""

from ._convert import convert
from ._errors import QuantizationError, QuantizationWarning
from ._files import load, save
from ._prepare import prepare
from ._summary import Summary, summary

__all__ = [
    "QuantizationError",
    "QuantizationWarning",
    "Summary",
    "convert",
    "load",
    "prepare",
    "save",
    "summary",
]
