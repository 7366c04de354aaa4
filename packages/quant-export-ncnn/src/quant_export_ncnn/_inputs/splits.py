"""The one owner of a job's samples: which fit, which choose, and which only measure."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._data.dataset import Data, Dataset
from .._data.decoder import Decoder
from .._data.files import PhotoList
from .._data.fitting import Sample
from .._data.preprocess import Recipe
from .._data.random_inputs import random_inputs
from .._data.reservoir import Holdout, SampleReservoir
from .._data.states import Frames, Loop, are_named_so, feeding_back, named_states, possible_states
from .._data.store import SampleStore
from .._data.summary import InputSummary
from .._errors import QuantizeError
from .._frontends.frontend import Frontend
from .._model.conversion import CHECKED_SAMPLES, FloatCheck
from .._ncnn.ports import Input
from .._options import EFFORTS
from .._report.schema import FLOAT_LAYERS, SCALES, SEARCH_STEPS, SampleUse
from .._support.events import Events
from .job import Job
from .sources import find_sources

_ONE_IN = 4  # Of the kept samples, one in so many validates.
_RANGE_CHECK_SAMPLES = 12
_VALIDATION_TOKENS = 2048
_BUDGET_SAMPLES, _BUDGET_BYTES = 512, 2**29  # Of the evaluation data.
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class TestSet:
    """The samples that the reported accuracy comes from.

    Attributes:
        samples: They can be read once, unless they are a sequence, such as a `Loop`.
        used_for: What they chose too, where there were too few samples to hold any out.
        is_random: Whether there are no real samples, so that random inputs stand in.
    """

    samples: Iterable[Sample]
    title: str
    size: int | None
    used_for: Sequence[SampleUse] = ()
    is_random: bool = False


@dataclass(frozen=True, kw_only=True)
class Splits:
    """A job's samples, by what they are used for.

    Attributes:
        fit: What the search fits integers and ranges to. Empty where there is no search.
        validation: What chooses its steps, and ranks the layers.
        loop: For a streaming model, what chooses the layers' forms in place of those.
        budget: What chooses the float layers for a budget.
        range_check: A few of the evaluation data, once that has been read.
    """

    fit: Sequence[Sample]
    validation: Sequence[Sample]
    loop: Loop | None
    budget: Sequence[Sample]
    test: TestSet
    range_check: SampleReservoir


class DataReader:
    """Reads a job's data once: `first` for the conversion, `stream` for the scales, then `split`.

    Attributes:
        summary: Of the samples in `data`.
        is_random: Whether there are none, so that random inputs stand in.
        withheld: How many samples `stream` kept back for validation.
        decoder: What the inputs are for, if the model is one.
        states: Those of a streaming model.
        feeds_back: Whether they are computed, and the data is sequences of frames.
    """

    def __init__(
        self,
        job: Job,
        frontend: Frontend,
        ranges: Ranges,
        store: SampleStore,
        events: Events,
        reading: Callable[..., None],
    ) -> None:
        """`ranges` are for random inputs, by name."""
        options, metadata = job.options, frontend.metadata
        states = named_states(options.state, frontend.inputs, frontend.outputs)
        states = states or ([] if job.exact else possible_states(frontend.inputs, frontend.outputs))
        inputs = [
            replace(spec, default=0) if index in (x.input for x in states) else spec
            for index, spec in enumerate(frontend.inputs)
        ]
        self.decoder = Decoder.of(frontend.inputs, frontend.outputs)
        if self.decoder:
            inputs, states = self.decoder.for_sequences, []
        self._upstream, self._options = frontend.upstream, options
        self._inputs, self._store, self._events = inputs, store, events
        self.sources = find_sources(job.data, options.eval_data, options, metadata, reading, events)
        self._has_budget, self._reading = bool(options.goals), reading
        self.recipe = Recipe(options, metadata.photos if metadata else None, inputs, events.warn)
        self._upstream_recipe: Recipe | None = None
        self.summary = InputSummary(inputs)
        given = {"data": self.sources.data, "eval_data": self.sources.eval_data}
        opened = [self._open(data, title) for title, data in given.items() if data is not None]
        self.is_random = not opened
        if self.is_random and self._has_budget:
            option = next(iter(options.goals))
            raise QuantizeError(f"{option} needs real samples. Give --eval-data.")
        is_stated = options.photo_options() and (self.is_random or job.exact)
        if is_stated or (self.is_random and metadata):
            self.recipe()  # For the report, for `run` and for a bundle.
        self._data, *others = opened or [self._random(ranges)]
        self._evaluation = others[0] if others else None
        self.title, self.total = self._data.title, self._data.total
        (self._upstream_recipe or self.recipe).require_used(self.title)
        # A budget needs steadier figures than `fast` keeps samples for.
        is_fast = options.effort == "fast"
        effort = EFFORTS["default" if self._has_budget and is_fast else options.effort]
        self._reservoir = SampleReservoir(store, effort.samples, effort.sample_bytes)
        self._holdout = Holdout(store)
        self.withheld = 0
        first, *later = self.first
        is_still = all(
            np.array_equal(x.arrays[s.input], first.arrays[s.input]) for x in later for s in states
        )
        self.feeds_back = bool(states and opened and (options.state or is_still))
        self.states = states if self.feeds_back or are_named_so(states, inputs) else []
        self._frames = Frames(self.states, store, "none" if self._evaluation else "some")

    @property
    def kept(self) -> Sequence[Sample]:
        """A fair draw from what was streamed."""
        return self._reservoir.kept

    def photos(self, paths: Sequence[Path]) -> Dataset:
        return Dataset(
            PhotoList("the labelled photos", [*paths]), self._inputs, self.recipe, self._events.warn
        )

    @property
    def first(self) -> Sequence[Sample]:
        """A few samples, which show most faults of the data early."""
        return list(self._data.ahead)

    def stream(self, check: FloatCheck, fits: bool, validates: bool) -> Iterator[Sample]:
        """The samples that the scales may see.

        Args:
            fits: Whether scales are fitted to them, so that the test samples are left out.
            validates: Whether those scales must compete, so that the validation ones are too.
        """
        given = self._with_states(self._events.count(self._data), check)
        samples = check.watching(self.summary.watching(given))
        if self.feeds_back:
            samples = self._frames.withholding(samples)
        elif (fits or self._has_budget) and not self._evaluation:
            samples = self._holdout.withholding(samples)
        if validates:
            self.withheld = yield from self._reservoir.withholding(samples, _validates)
        else:
            yield from self._reservoir.watching(samples)
        if fits:
            self.summary.require_variety(self.title, self._events.warn)

    def split(self, check: FloatCheck, fits: bool, searches: bool, ranges: Ranges) -> Splits:
        """Divide what was streamed. Random inputs are drawn again, within the scales' `ranges`."""
        kept: Sequence[Sample] = self._reservoir.kept
        fit: Sequence[Sample] = []
        validation = kept
        if self.is_random:
            validation = list(self._with_states(self._random(ranges), check))
            self.summary = InputSummary(self._inputs)
            deque(self.summary.watching(validation), maxlen=0)
        elif searches and len(kept) < _ONE_IN:
            self._events.warn(
                f"With fewer than {_ONE_IN} different samples none can be set aside, so this is "
                "the result of --effort fast. Give more."
            )
        elif searches:
            fit = self._reservoir.kept.where(lambda index: not _validates(index))
            validation = self._reservoir.kept.where(_validates)
        if self.decoder:
            validation = self.decoder.within(validation, _VALIDATION_TOKENS)
        uses = {SCALES: fits, SEARCH_STEPS: fit, FLOAT_LAYERS: self._has_budget}
        loop = self._frames.for_choosing if self.feeds_back else None
        budget = loop or validation
        source, used_for = self._data, [use for use in uses if uses[use]]
        test: Iterable[Sample] = validation
        range_check = SampleReservoir(self._store, _RANGE_CHECK_SAMPLES, 0)
        frames = self._frames if self.feeds_back else None
        if self._evaluation:
            source, used_for = self._evaluation, used_for[-1:] if self._has_budget else []
            test = range_check.watching(check.watching(self._with_states(source, check)))
            if frames:
                frames = Frames(self.states, self._store, "some" if self._has_budget else "all")
                deque(frames.withholding(test), maxlen=0)
                budget = frames.for_choosing if self._has_budget else budget
            elif self._has_budget:
                reservoir = SampleReservoir(self._store, _BUDGET_SAMPLES, _BUDGET_BYTES)
                test = budget = reservoir.drawn(self._holdout.withholding(test))
        if frames:
            test, used_for = frames.for_testing, [] if frames.has_held else used_for
        elif held := self._holdout.held:
            test, used_for = held, []
        return Splits(
            fit=fit,
            validation=validation,
            loop=loop,
            budget=budget,
            test=TestSet(
                samples=test,
                title=source.title,
                size=len(test) if isinstance(test, Sequence) else source.total,
                used_for=used_for,
                is_random=self.is_random,
            ),
            range_check=range_check,
        )

    def _with_states(self, samples: Iterable[Sample], check: FloatCheck) -> Iterable[Sample]:
        if self.decoder:
            return self.decoder.as_taken(samples, check.reference.run)
        return (
            feeding_back(samples, self.states, check.reference.run) if self.feeds_back else samples
        )

    def _open(self, data: Data, title: str) -> "PeekedDataset":
        def dataset(data: Data, inputs: Sequence[Input], recipe: Recipe) -> Dataset:
            return Dataset(data, inputs, recipe, self._events.warn, title, self._reading)

        if not (upstream := self._upstream):
            return self._peeked(dataset(data, self._inputs, self.recipe))
        data, again = itertools.tee(data) if isinstance(data, Iterator) else (data, data)
        try:
            return self._peeked(dataset(data, self._inputs, self.recipe))
        except QuantizeError as error:
            recipe = Recipe(self._options, None, upstream.inputs, self._events.warn)
            whole, self._upstream_recipe = dataset(again, upstream.inputs, recipe), recipe
            try:
                return self._peeked(whole, map(upstream.compute, whole))
            except QuantizeError as other:
                raise QuantizeError(f"{error} As data for the whole model: {other}") from other

    def _peeked(self, data: Dataset, samples: Iterable[Sample] | None = None) -> "PeekedDataset":
        if not self.decoder:
            return PeekedDataset(data, samples)
        return PeekedDataset(data, self.decoder.pieces(samples or data, self._events.warn))

    def _random(self, ranges: Ranges) -> "PeekedDataset":
        drawn = [x for x in self._inputs if not self.decoder or x.default is None]
        return self._open(random_inputs(drawn, ranges), "random inputs")


def _validates(rank: int) -> bool:
    return rank % _ONE_IN == _ONE_IN - 1


class PeekedDataset:
    """A dataset whose first samples have been read `ahead`. It lets go of them as it is read."""

    def __init__(self, data: Dataset, samples: Iterable[Sample] | None = None) -> None:
        """The `samples`, if any are given, are made from those of `data`."""
        self.title, self.total, self._rest = data.title, data.total, iter(samples or data)
        self.ahead = deque(itertools.islice(self._rest, CHECKED_SAMPLES))

    def __iter__(self) -> Iterator[Sample]:
        while self.ahead:
            yield self.ahead.popleft()
        yield from self._rest
