"""Statistics on disk: a safetensors file, with one JSON header in its metadata."""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ._errors import CalibrationError
from ._sites import Site, Sites, undone_on_error
from ._statistics import differences, gather, layout, scatter

_FORMAT = "quant-calib-runner"
_VERSION = 1


def save_stats(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write what the observers have collected. The file is replaced whole, or not at all."""
    write(Sites(model), Path(path))


def load_stats(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Replace the statistics in the model's observers with those that `save_stats` wrote.

    Follow it with `collect_stats` to add more data, and with `compute_amax` to choose the scales.
    """
    sites = Sites(model)
    with undone_on_error(sites):
        read(sites, Path(path))


def write(sites: Sequence[Site], path: Path, **extra: object) -> None:
    header = {"version": _VERSION, "observers": layout(sites), **extra}
    # One key, since safetensors writes several in a random order.
    data = safetensors.torch.save(gather(sites), {_FORMAT: json.dumps(header)})
    target = path.resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise CalibrationError(
            f"Cannot write {path}: {error.strerror}. Give the path of a file that can be written."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def read(sites: Sites, path: Path) -> dict[str, Any]:
    """Load the statistics into the sites, and return the header."""
    if not path.is_file():
        raise CalibrationError(f"There is no file {path}. Give the path that save_stats() wrote.")
    damaged = (
        f"{path} is damaged, or was not written by save_stats(). Collect the statistics again."
    )
    try:
        with safe_open(path, "pt") as file:
            header: dict[str, Any] = json.loads((file.metadata() or {})[_FORMAT])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if header["version"] > _VERSION:
            raise CalibrationError(
                f"{path} has version {header['version']}, and this quant-calib-runner reads up to "
                f"{_VERSION}. Upgrade it."
            )
        sites.ask_for(header["observers"])
        if problems := differences(layout(sites), dict(header["observers"])):
            raise CalibrationError(
                f"{path} is for another model: {problems}. Build the model as it was when the "
                "file was saved."
            )
        scatter(sites, tensors)
    except CalibrationError:
        raise
    except OSError as error:
        raise CalibrationError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CalibrationError(damaged) from error
    return header
