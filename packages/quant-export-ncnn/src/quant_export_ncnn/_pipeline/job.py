"""One run of the pipeline, as the user asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._data.dataset import Data
from .._data.preprocess import PhotoOptions
from .._frontends.frontend import Opener
from .._options import Options


@dataclass(frozen=True, kw_only=True)
class Job:
    """Attributes:
    data: It may be None where the scales are given.
    exact: Whether a model with its own scales must ship just as it was simulated.
    """

    model: Opener
    data: Data | None
    eval_data: Data | None = None
    table: Path | None = None
    photos: PhotoOptions = field(default_factory=PhotoOptions)
    keep_float: Sequence[str] = ()
    options: Options = field(default_factory=Options)
    exact: bool = False
