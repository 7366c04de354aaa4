"""One run of the pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._data.dataset import Data
from .._frontends.frontend import Opener
from .._options import Options


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, its calibration data and the user's options.

    Attributes:
        data: It may be None where the scales are given.
        exact: Whether a model with its own scales must ship just as it was simulated.
        config: The file that some of the options came from.
        renamed: For each of that file's `keep-float` patterns that was migrated, what it became.
    """

    model: Opener
    data: Data | None
    options: Options = field(default_factory=Options)
    exact: bool = False
    config: Path | None = None
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
