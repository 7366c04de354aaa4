"""One run of the pipeline, as the user asks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._data.dataset import Data
from .._data.preprocess import PhotoOptions
from .._frontends.frontend import Opener
from .._options import Options, TaskOptions


@dataclass(frozen=True, kw_only=True)
class Job:
    """Attributes:
    data: It may be None where the scales are given.
    exact: Whether a model with its own scales must ship just as it was simulated.
    arguments: All of them as they were given, for the config that repeats the run.
    config: The file that some of them came from.
    """

    model: Opener
    data: Data | None
    eval_data: Data | None = None
    table: Path | None = None
    photos: PhotoOptions = field(default_factory=PhotoOptions)
    keep_float: Sequence[str] = ()
    labels: Path | None = None
    task: TaskOptions = field(default_factory=TaskOptions)
    options: Options = field(default_factory=Options)
    exact: bool = False
    arguments: Mapping[str, Any] | None = None
    config: Path | None = None
