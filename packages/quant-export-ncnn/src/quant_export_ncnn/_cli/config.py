"""`--config`: a TOML file's options as the defaults of a command."""

import typing
from pathlib import Path
from typing import Any

import typer

from .._errors import QuantizeError, as_path

_NOT_IN_A_FILE = {"config", "context", "return"}


def take_config(context: typer.Context, given: str | None) -> str | None:
    if given is not None and context.command.callback:
        from .._support.config import read_config

        hints, path = typing.get_type_hints(context.command.callback), as_path("--config", given)
        options = read_config(path, hints.keys() - _NOT_IN_A_FILE)
        if "on" in options:
            raise QuantizeError(f"{path} has 'on', but a file may not start a command. Give --on.")
        context.default_map = {k: _as_typed(k, x, hints[k], path) for k, x in options.items()}
    return given


def _as_typed(name: str, value: Any, hint: Any, path: Path) -> Any:
    """As it would be on the command line. The file's own types are checked, to name the file."""
    from pydantic import TypeAdapter, ValidationError

    def joined(numbers: Any) -> str:
        return ",".join(map(str, numbers)) if isinstance(numbers, list) else str(numbers)

    if name == "shape" and isinstance(value, dict):
        value = [f"{key}={joined(sizes)}" for key, sizes in value.items()]
    elif name == "shape" and not (
        isinstance(value, list) and any(isinstance(x, str) for x in value)
    ):
        value = [joined(value)]
    elif name in ("crop", "mean", "std"):
        value = joined(value)
    elif name == "min_ncnn":
        value = str(value)
    elif name in ("keep_float", "inputs", "outputs") and isinstance(value, str):
        value = [value]
    try:
        return TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        option, fault = name.replace("_", "-"), error.errors()[0]["msg"]
        raise QuantizeError(f"{option} in {path} cannot be {value!r}. {fault}.") from None


def require_repeatable(context: typer.Context, config: Path, out: Path) -> None:
    """A folder's own config stays as it is, so it must describe the run."""
    from .._support.config import FILE_NAME

    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    is_own = (out / FILE_NAME).exists() and config.samefile(out / FILE_NAME)
    if is_own and (changed := sorted(typed - {"config", "out", "jobs", "on", "timeout"})):
        raise QuantizeError(
            f"{config} would be written over, since {changed[0].replace('_', '-')} is also on the "
            "command line. Put that in the file, or choose another --out."
        )
