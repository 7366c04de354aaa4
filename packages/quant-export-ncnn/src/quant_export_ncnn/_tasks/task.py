"""What the pipeline knows of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from PIL import Image

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import Measure

Outputs = Mapping[str, Array]  # By the names and in the shapes of the user's model.


class Record(Protocol):
    """What one sample showed. It is small, since all are kept."""

    @property
    def difference(self) -> float:
        """Higher where int8 departs more from float."""


class Task(Protocol):
    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> Record:
        """Unless it is to be `thorough`, only what gives a drop is measured."""

    def measures(self, records: Sequence[Any], thorough: bool) -> list[Measure]:
        """The leading one first. None at all if the samples cannot tell."""

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str] | None:
        """The result on the model's input, and a caption; None if there is nothing to show."""


def drop_of(measures: Sequence[Measure]) -> float | None:
    """The points lost: of the measure by the labels, or else the most against float."""
    labelled = [x for x in measures if x["float_value"] is not None]
    drops = [x["drop"] for x in labelled[:1] or measures if x["drop"] is not None]
    return max(drops, default=None)
