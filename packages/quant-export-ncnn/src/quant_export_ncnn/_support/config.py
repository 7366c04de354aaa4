"""A command's options as a TOML file. Its paths start at its own folder."""

import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from .._errors import QuantizeError, one_line
from .hub import PREFIX
from .text import read_text

FILE_NAME = "quant-ncnn.toml"
VERSION = 2  # In version 1, `keep-float` may hold the names that pnnx gave the layers.


def read_config(
    path: Path, known: Collection[str], paths: Collection[str]
) -> tuple[int | None, dict[str, Any]]:
    """The file's version, and its options by their names in Python. `paths` are among `known`."""
    try:
        given = tomllib.loads(read_text(path))
    except (ValueError, OSError) as error:
        raise QuantizeError(
            f"Cannot read the config {path}: {one_line(getattr(error, 'strerror', error))}. It is "
            "TOML, with lines such as effort = \"fast\" and data = 'C:\\photos'."
        ) from None
    if (version := given.pop("version", None)) not in (None, *range(1, VERSION + 1)):
        is_later = isinstance(version, int) and version > VERSION
        fix = "Upgrade quant-export-ncnn" if is_later else "Give a whole number, without quotes"
        raise QuantizeError(
            f"{path} has version {version!r}, and this release reads 1 to {VERSION}. {fix}."
        )
    options = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1, 0)[0].replace("_", "-")
            raise QuantizeError(
                f"{path} has {key!r}, which is no option. Did you mean {nearest!r}?"
            )
        if name in options:
            raise QuantizeError(f"{path} has {key!r} twice. Remove one.")
        if name in paths and not (isinstance(value, str) and value.strip()):
            raise QuantizeError(f"{key!r} in {path} needs a path in quotes; got {value!r}.")
        options[name] = _resolved(path.parent, value) if name in paths else value
    return version, options


def _resolved(folder: Path, path: str) -> str:
    if path.startswith(PREFIX):
        return path
    joined = folder / Path(path).expanduser()
    is_plain = os.path.realpath(joined) == os.path.realpath(os.path.normpath(joined))
    return os.path.normpath(joined) if is_plain else str(joined)


def format_config(
    options: Mapping[str, Any], paths: Collection[str], folder: Path, with_paths: bool = True
) -> str:
    """The text of a file in `folder`. What it does not hold is named in a comment."""
    fields, missing, private = {"version": VERSION}, [], []
    for name, value in options.items():
        if value is None or value is False or (isinstance(value, list | tuple) and not value):
            continue
        plain = _relative(value, folder) if name in paths else _plain(value)
        if plain is None:
            missing.append(name)
        elif name in paths and not with_paths and plain != ".":
            private.append(name.replace("_", "-"))
        else:
            fields[name.replace("_", "-")] = plain
    head = f"# To repeat the run: quant-ncnn quantize --config {FILE_NAME}\n"
    if private:
        head += (
            f"# This folder may be passed on, so add these paths yourself: {', '.join(private)}\n"
        )
    if missing:
        head += f"# It was also given, in Python or as code: {', '.join(missing)}\n"
    return head + tomli_w.dumps(fields)


def _relative(path: Any, folder: Path) -> Any:
    if not isinstance(path, str | os.PathLike):
        return None
    # Not the file's own link, since its name and its neighbours may be what counts.
    given = Path(os.path.abspath(path))  # noqa: PTH100
    real = given.resolve() if given.is_dir() else given.parent.resolve() / given.name
    try:
        return Path(os.path.relpath(real, folder.resolve())).as_posix()
    except ValueError:  # It is on another drive.
        return real.as_posix()


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value if isinstance(value, str | int | float) else None
