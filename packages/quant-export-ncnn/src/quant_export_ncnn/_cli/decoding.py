"""`--decode file.py:function`. Only the command line can name code to run."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._errors import QuantizeError, one_line


def load_decoder(given: str | None) -> Callable[[dict[str, Any]], Any] | None:
    if given is None:
        return None
    file, _, name = given.rpartition(":")
    if not (name.isidentifier() and Path(file).is_file()):
        raise QuantizeError(
            f"--decode needs a Python file that exists and its function, as in "
            f"--decode boxes.py:decode; got {given!r}."
        )
    try:
        function = runpy.run_path(file).get(name)
    except Exception as error:  # The user's code may raise anything.
        raise QuantizeError(f"{file} fails: {type(error).__name__}: {one_line(error)}.") from error
    if not callable(function):
        raise QuantizeError(f"{file} has no function {name!r}. Correct --decode.")

    def decode(outputs: dict[str, Any]) -> Any:
        try:
            return function(outputs)
        except Exception as error:
            raise QuantizeError(
                f"{given} fails on the outputs {list(outputs)}: {type(error).__name__}: "
                f"{one_line(error)}."
            ) from error

    return decode
