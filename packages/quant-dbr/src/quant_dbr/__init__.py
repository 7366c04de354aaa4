"""Quantize an eager model as it is written."""

from ._convert import convert
from ._errors import DbrError, DbrWarning
from ._files import load, save
from ._prepare import prepare
from ._summary import Summary, summary

__all__ = [
    "DbrError",
    "DbrWarning",
    "Summary",
    "convert",
    "load",
    "prepare",
    "save",
    "summary",
]
