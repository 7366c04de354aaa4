import inspect
import warnings
from collections.abc import Iterable

_NAMES_SHOWN = 8


class CalibrationError(ValueError):
    """The model, the data or a file of statistics does not allow calibration."""


class CalibrationWarning(UserWarning):
    """Calibration went on, but perhaps not as intended."""


def warn(message: str) -> None:
    """Warn at the line of the caller's own code."""
    level, frame = 1, inspect.currentframe()
    while frame and str(frame.f_globals.get("__package__")).startswith(str(__package__)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def listed(names: Iterable[object]) -> str:
    quoted = [repr(name) for name in names]
    more = len(quoted) - _NAMES_SHOWN
    return ", ".join(quoted[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
