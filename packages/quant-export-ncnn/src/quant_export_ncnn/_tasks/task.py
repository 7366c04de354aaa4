"""What the pipeline knows of a task. Nothing outside this folder asks which one it has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import Boxes, Measure
from .statistics import loss_share

Outputs = Mapping[str, Array]  # By the names and in the shapes of the user's model.


class Record(Protocol):
    """What one sample showed. It is small, since all are kept."""

    @property
    def difference(self) -> float:
        """Higher where int8 departs more from float."""


class Task(ABC):
    """What a model is for, and so how its int8 form is judged.

    Attributes:
        is_steady: Whether its measure is too fine to show no loss by luck.
    """

    is_steady: ClassVar[bool] = False

    @property
    def decoded(self) -> tuple[str, ...]:
        """The names of the parts that it decodes from the outputs, which the search weighs."""
        return ()

    @abstractmethod
    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> Record:
        """Unless it is to be `thorough`, only what gives a drop is measured."""

    @abstractmethod
    def measures(self, records: Sequence[Any], thorough: bool) -> list[Measure]:
        """The leading one first. None at all if the samples cannot tell."""

    def loss(self, records: Sequence[Any]) -> float | None:
        """The share that is lost of what a good model may lose, if the samples can tell."""
        measures = self.measures(records, thorough=False)
        return loss_share(measures) if measures else None

    def boxes(self, records: Sequence[Any]) -> Boxes | None:
        """How many a detector kept, lost and added."""
        return None

    def energies(self, sample: Sample, expected: Outputs, actual: Outputs) -> tuple[Array, Array]:
        """The signal and the noise in each of the `decoded` parts."""
        return np.zeros(0), np.zeros(0)

    def gradients(
        self, sample: Sample, outputs: Outputs, factors: Array, random: np.random.Generator
    ) -> dict[str, Array]:
        """By output, those of a random projection of the `decoded` parts, times `factors`."""
        return {}

    def describe(self, sample: Sample, outputs: Outputs) -> Iterator[str]:
        """The result as lines of text, where the outputs' values do not show it."""
        yield from ()

    def draw(self, photo: Image.Image, outputs: Outputs) -> tuple[Image.Image, str] | None:
        """The result on the model's input, and a caption; None if there is nothing to show."""
        return None

    def draw_each(
        self, photo: Image.Image, results: Sequence[Outputs]
    ) -> list[tuple[Image.Image, str]]:
        """What `draw` gives for the float model's outputs and for the int8 one's."""
        return [drawn for outputs in results if (drawn := self.draw(photo, outputs))]
