"""Drive data through a model to calibrate its quantizers, in one process or many."""

from quant_observers.search import SearchStep

from ._api import calibrate, collect_stats, compute_amax, disable_calibration
from ._errors import CalibrationError, CalibrationWarning
from ._files import load_stats, save_stats
from ._report import CalibrationReport, Progress, QuantizerRange
from ._verdict import sensitivity

__all__ = [
    "CalibrationError",
    "CalibrationReport",
    "CalibrationWarning",
    "Progress",
    "QuantizerRange",
    "SearchStep",
    "calibrate",
    "collect_stats",
    "compute_amax",
    "disable_calibration",
    "load_stats",
    "save_stats",
    "sensitivity",
]
