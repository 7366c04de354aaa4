"""A job's samples: those that set the scales, and those that the result is measured on."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from .._data.dataset import Data, Dataset
from .._data.fitting import Sample
from .._data.preprocess import Recipe
from .._data.random_inputs import made_up
from .._errors import QuantizeError
from .._model.conversion import CHECKED_SAMPLES
from .._ncnn.ports import Input
from .._report.advice import MADE_UP
from .._support.events import Events
from .job import Job


class Samples:
    """Attributes:
    first: The first few of `data`, which show most of its faults early.
    stream: All of `data`. It can be read once.
    judged: The data to measure on, and its own stream; None if that is `data` too.
    """

    def __init__(
        self,
        job: Job,
        inputs: Sequence[Input],
        ranges: Mapping[str, tuple[float, float]],
        events: Events,
    ) -> None:
        """`ranges` are for made-up samples, by input name."""
        self.recipe = Recipe(job.photos, inputs, events.warn)
        self._inputs, self._warn = inputs, events.warn
        if job.data is not None:
            self._open(job.data, "data")
        elif job.eval_data is not None:
            self._open(job.eval_data, "eval_data")
        elif goals := job.wishes.budget.goals:
            raise QuantizeError(f"{next(iter(goals))} needs real samples. Give --eval-data.")
        else:
            if job.photos.given():
                self.recipe()  # For the report, and for `run`.
            self.make_up(ranges)
        self.judged: tuple[Dataset, Iterator[Sample]] | None = None
        if job.eval_data is not None and job.data is not None:
            other = Dataset(job.eval_data, inputs, self.recipe, events.warn, "eval_data")
            self.judged = other, _peek(other, 1)[1]
        self.recipe.require_used(self.data.title)

    def make_up(self, ranges: Mapping[str, tuple[float, float]]) -> None:
        self._open(made_up(self._inputs, ranges), MADE_UP)

    def _open(self, data: Data, title: str) -> None:
        self.data = Dataset(data, self._inputs, self.recipe, self._warn, title)
        self.first, self.stream = _peek(self.data, CHECKED_SAMPLES)


def _peek(data: Dataset, count: int) -> tuple[list[Sample], Iterator[Sample]]:
    rest = iter(data)
    first = list(itertools.islice(rest, count))
    return first, itertools.chain(first, rest)
