"""The one owner of a job's samples: which fit, which choose, and which only measure."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .._data.dataset import Data, Dataset
from .._data.fitting import Sample
from .._data.preprocess import Recipe
from .._data.random_inputs import random_inputs
from .._data.reservoir import Holdout, SampleReservoir
from .._data.shelf import Shelf
from .._data.summary import InputSummary
from .._errors import QuantizeError
from .._frontends.frontend import Frontend
from .._model.conversion import CHECKED_SAMPLES, FloatCheck
from .._options import EFFORTS
from .._support.events import Events
from .job import Job
from .sources import find_sources

_ONE_IN = 4  # Of the kept samples, one in so many validates.
_FOREIGN_SAMPLES = 12
_BUDGET_SAMPLES, _BUDGET_BYTES = 512, 2**29  # Of the evaluation data.
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class Splits:
    """Attributes:
    fit: What the search fits integers and ranges to. Empty where there is no search.
    validation: What chooses its steps, and ranks the layers.
    budget: What chooses the float layers for a budget.
    test: What the reported accuracy comes from. It can be read once, unless it is a sequence.
    test_title: What to call it.
    test_used_for: What it chose too, where there were too few samples to hold any out.
    foreign: A few of the evaluation data, once that has been read.
    """

    fit: Sequence[Sample]
    validation: Sequence[Sample]
    budget: Sequence[Sample]
    test: Iterable[Sample]
    test_title: str
    test_size: int | None
    test_used_for: list[str]
    foreign: SampleReservoir


class Intake:
    """Use `first`, then read `stream` for the scales, then `split`.

    Attributes:
        summary: Of the samples in `data`.
        is_random: Whether there are none, so that random inputs stand in.
    """

    def __init__(
        self,
        job: Job,
        frontend: Frontend,
        ranges: Ranges,
        shelf: Shelf,
        events: Events,
        reading: Callable[..., None],
    ) -> None:
        """`ranges` are for random inputs, by name."""
        inputs, card = frontend.inputs, frontend.card
        self._inputs, self._shelf, self._events = inputs, shelf, events
        self.sources = find_sources(job.data, job.eval_data, job.labels, card, reading, events)
        self._has_budget, self._reading = bool(job.options.budget.goals), reading
        self.recipe = Recipe(job.photos, card.photos if card else None, inputs, events.warn)
        self.summary = InputSummary(inputs)
        given = {"data": self.sources.data, "eval_data": self.sources.eval_data}
        opened = [self._open(data, title) for title, data in given.items() if data is not None]
        self.is_random = not opened
        if self.is_random and self._has_budget:
            option = next(iter(job.options.budget.goals))
            raise QuantizeError(f"{option} needs real samples. Give --eval-data.")
        if self.is_random and (card or job.photos.given()):
            self.recipe()  # For the report, and for `run`.
        self._data, *others = opened or [self._random(ranges)]
        self._evaluation = others[0] if others else None
        self.title, self.total = self._data.title, self._data.total
        self.recipe.require_used(self.title)
        # A budget needs steadier figures than `fast` keeps samples for.
        is_fast = job.options.effort == "fast"
        effort = EFFORTS["default" if self._has_budget and is_fast else job.options.effort]
        self._reservoir = SampleReservoir(shelf, effort.samples, effort.sample_bytes)
        self._holdout = Holdout(shelf)

    @property
    def first(self) -> Sequence[Sample]:
        """A few samples, which show most faults of the data early."""
        return list(self._data.ahead)

    def stream(self, check: FloatCheck, fits: bool) -> Iterator[Sample]:
        """The samples that the scales may see, if they are to be fitted: all but the test ones."""
        samples = check.watching(self.summary.watching(self._events.count(self._data)))
        if (fits or self._has_budget) and not self._evaluation:
            samples = self._holdout.withholding(samples)
        yield from self._reservoir.watching(samples)
        if fits:
            self.summary.require_variety(self.title, self._events.warn)

    def split(self, check: FloatCheck, fits: bool, searches: bool, ranges: Ranges) -> Splits:
        """Random inputs are drawn again, within the `ranges` that the scales turned out to have."""
        kept: Sequence[Sample] = self._reservoir.kept
        fit: Sequence[Sample] = []
        validation = kept
        if self.is_random:
            validation = list(self._random(ranges))
            self.summary = InputSummary(self._inputs)
            deque(self.summary.watching(validation), maxlen=0)
        elif searches and len(kept) < _ONE_IN:
            self._events.warn(
                f"With fewer than {_ONE_IN} different samples none can be set aside, so this is "
                "the result of --effort fast. Give more."
            )
        elif searches:
            fit = self._reservoir.kept.where(lambda index: index % _ONE_IN != _ONE_IN - 1)
            validation = kept[_ONE_IN - 1 :: _ONE_IN]
        uses = {"the scales": fits, "the search steps": fit, "the float layers": self._has_budget}
        budget, source, used_for = validation, self._data, [use for use in uses if uses[use]]
        test: Iterable[Sample] = validation
        foreign = SampleReservoir(self._shelf, _FOREIGN_SAMPLES, 0)
        if self._evaluation:
            source, used_for = self._evaluation, used_for[-1:] if self._has_budget else []
            test = foreign.watching(check.watching(source))
            if self._has_budget:
                reservoir = SampleReservoir(self._shelf, _BUDGET_SAMPLES, _BUDGET_BYTES)
                test = budget = reservoir.drawn(self._holdout.withholding(test))
        if held := self._holdout.held:
            test, used_for = held, []
        return Splits(
            fit=fit,
            validation=validation,
            budget=budget,
            test=test,
            test_title=source.title,
            test_size=len(test) if isinstance(test, Sequence) else source.total,
            test_used_for=used_for,
            foreign=foreign,
        )

    def _open(self, data: Data, title: str) -> "Peeked":
        warn = self._events.warn
        return Peeked(Dataset(data, self._inputs, self.recipe, warn, title, self._reading))

    def _random(self, ranges: Ranges) -> "Peeked":
        return self._open(random_inputs(self._inputs, ranges), "random inputs")


class Peeked:
    """A dataset whose first samples have been read `ahead`. It lets go of them as it is read."""

    def __init__(self, data: Dataset) -> None:
        self.title, self.total, self._rest = data.title, data.total, iter(data)
        self.ahead = deque(itertools.islice(self._rest, CHECKED_SAMPLES))

    def __iter__(self) -> Iterator[Sample]:
        while self.ahead:
            yield self.ahead.popleft()
        yield from self._rest
