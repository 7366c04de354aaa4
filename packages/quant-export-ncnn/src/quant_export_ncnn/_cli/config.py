"""`--config`: a TOML file's options as the defaults of a command."""

from pathlib import Path
from typing import Any, get_args

import typer

from .._errors import QuantizeError, as_path
from .._options import QuantizeArguments
from .._support.option import options_of

RENAMED = "quant_ncnn.renamed"  # The key in the context's `meta` for what was migrated.
_NOT_IN_A_FILE = {"config", "context", "as_json"}
# These may differ from run to run without changing the model.
_INCIDENTAL = {"config", "out", "jobs", "on", "timeout", "require", "as_json", "decode"}


def take_config(context: typer.Context, given: str | None) -> str | None:
    if given is None or not context.command.callback:
        return given
    from .._report.migration import had_raw_pixels, migrate_keep_float
    from .._support.config import VERSION, read_config

    hints = context.command.callback.__annotations__
    known = {name: get_args(hint) for name, hint in hints.items() if name not in _NOT_IN_A_FILE}
    paths = {name for name, (_, info) in known.items() if _is_path(info)}
    version, options = read_config(path := as_path("--config", given), known, paths)
    if "on" in options:
        raise QuantizeError(f"{path} has 'on', but a file may not start a command. Give --on.")
    if "decode" in options:
        raise QuantizeError(f"{path} has 'decode', but a file may not run code. Give --decode.")
    options = {name: _as_spelled(name, x, known[name][0], path) for name, x in options.items()}
    folders = [path.parent, Path(options.get("out", path.parent))]
    if version == 1 and not {"mean", "std"} & options.keys() and had_raw_pixels(folders):
        options["std"] = "1"
    if version != VERSION and (patterns := options.get("keep_float")):
        renamed = migrate_keep_float(patterns, folders)
        options["keep_float"] = [new for old in patterns for new in renamed.get(old, [old])]
        context.meta[RENAMED] = renamed
    context.default_map = options
    return given


def _is_path(info: Any) -> bool:
    return isinstance(info, typer.models.ArgumentInfo) or info.metavar == "PATH"


def _as_spelled(name: str, value: Any, kind: Any, path: Path) -> Any:
    """The value as the command line would give it. A wrong type is refused with the file's name."""
    from pydantic import TypeAdapter, ValidationError

    def joined(numbers: Any) -> str:
        return ",".join(map(str, numbers)) if isinstance(numbers, list) else str(numbers)

    option = options_of(QuantizeArguments).get(name)
    form = option.about.form if option else "plain"
    has_texts = isinstance(value, list) and any(isinstance(x, str) for x in value)
    if form == "shapes" and isinstance(value, dict):
        value = [f"{key}={joined(sizes)}" for key, sizes in value.items()]
    elif form == "shapes" and not has_texts:
        value = [joined(value)]
    elif form in ("integers", "numbers", "text"):
        value = joined(value)
    elif form == "names" and isinstance(value, str):
        value = [value]
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        key, fault = name.replace("_", "-"), error.errors()[0]["msg"]
        raise QuantizeError(f"{key} in {path} cannot be {value!r}. {fault}.") from None


def require_repeatable(context: typer.Context, config: Path, out: Path) -> None:
    """Refuse options beside a folder's own config, which stays and must describe the run."""
    from .._pipeline.folder import is_deployed
    from .._support.config import FILE_NAME

    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    is_own = (out / FILE_NAME).exists() and config.samefile(out / FILE_NAME)
    # The config of a folder that is deployed leaves out the paths.
    paths = (x.name for x in options_of(QuantizeArguments).values() if x.about.form == "path")
    typed -= {*paths} - {*(context.default_map or ())} if is_deployed(out) else set()
    if is_own and (changed := sorted(typed - _INCIDENTAL)):
        raise QuantizeError(
            f"{config} would be written over, since {changed[0].replace('_', '-')} is also on the "
            "command line. Put that in the file, or choose another --out."
        )
