import difflib
import warnings
from collections.abc import Iterable


class DbrError(ValueError):
    """A model, config or file cannot be used. The message says what to change."""


class DbrWarning(UserWarning):
    """Something stays float, or has no effect, that was probably meant otherwise."""


def warn(message: str) -> None:
    warnings.warn(message, DbrWarning, stacklevel=3)


def listed(names: Iterable[str], most: int = 6) -> str:
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def nearest(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), sorted(set(known)), n=3, cutoff=0)
    return f"The nearest are {listed(close)}." if close else "There are none."
