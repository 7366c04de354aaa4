"""What the pipeline knows of a model, whatever its kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from .._data.fitting import Sample
from .._model.conversion import Conversion
from .._ncnn.graph import Array
from .._ncnn.ports import Input, Shape
from .._options import Options
from .._runtime.engine import WorkerPool
from .._support.events import Events
from .metadata import Metadata

if TYPE_CHECKING:
    from .onnx.read.source import OnnxSource
    from .onnx.read.upstream import Upstream

Run = Callable[[Sample], Sequence[Array]]


class Frontend(Protocol):
    @property
    def title(self) -> str:
        """What to call the model in messages."""

    @property
    def inputs(self) -> Sequence[Input]: ...

    @property
    def outputs(self) -> Mapping[str, Shape | None]:
        """By name, with the shape that the model declares, if it does."""

    @property
    def files(self) -> Sequence[Path]:
        """The user's files that the model was read from."""

    @property
    def onnx(self) -> OnnxSource | None:
        """The model as ONNX, for the scale sources that read that."""

    @property
    def metadata(self) -> Metadata | None:
        """What the model's metadata says of its task and its input."""

    @property
    def upstream(self) -> Upstream | None:
        """The part of the model that `--inputs` cut off."""

    def convert(
        self, samples: Sequence[Sample], param: Path, options: Options, events: Events
    ) -> Conversion:
        """Write the float ncnn model to `param` and its .bin, and check it on `samples`."""

    def simulation(self) -> Run | None:
        """What runs a model that has its own scales with all its rounding."""


# Reads the model. It may write to the folder, which lasts as long as the engine.
Opener = Callable[[WorkerPool, Path], Frontend]
