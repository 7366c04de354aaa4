"""Streaming models, which take their own last outputs as a state. Their data is sequences."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._ncnn.ports import Input, Shape, format_shape
from .fitting import Sample
from .reservoir import stored, within
from .store import Fetched, SampleStore

_STATE_NAMES = re.compile("state|cache|hidden|mem", re.IGNORECASE)
_MOST_FRAMES = 4096  # That are run in a closed loop.
_TRIED_FRAMES, _TRIED_BYTES, _LEAST_TRIED = 512, 2**25, 32  # The same for each of many plans.
_BLOCK, _ONE_IN = 16, 4  # Of blocks of so many frames, one in so many is held out.


@dataclass(frozen=True)
class State:
    """An input that takes an output of the step before. Both are positions."""

    input: int
    output: int
    name: str  # The output's.


def named_states(
    given: Sequence[str], inputs: Sequence[Input], outputs: Mapping[str, Shape | None]
) -> list[State]:
    """Those of `--state`."""
    found, names = [], [spec.name for spec in inputs]
    for text in given:
        name, _, output = (part.strip() for part in text.partition("="))
        if name not in names or output not in outputs:
            raise QuantizeError(
                f"--state needs IN=OUT, of the inputs {names} and the outputs {list(outputs)}; "
                f"got {text!r}."
            )
        if None in (shape := inputs[names.index(name)].shape):
            raise QuantizeError(
                f"The state {name!r} is {format_shape(shape)}. Give its sizes with --shape."
            )
        found.append(State(names.index(name), list(outputs).index(output), output))
    if len({x.input for x in found}) < len(found) or (found and len(found) >= len(inputs)):
        raise QuantizeError("--state names an input twice, or leaves none for the data.")
    if found and len({x.output for x in found}) == len(outputs):
        raise QuantizeError("--state leaves no output to judge. Give the state one of its own.")
    return found


def possible_states(inputs: Sequence[Input], outputs: Mapping[str, Shape | None]) -> list[State]:
    """The further float inputs, where just as many further outputs have their shape."""
    by_shape: dict[Shape, list[int]] = defaultdict(list)
    for index, spec in enumerate(inputs):
        if index and spec.dtype == "float32" and None not in spec.shape:
            by_shape[spec.shape].append(index)
    found, names = [], list(outputs)
    for shape, indices in by_shape.items():
        alike = [x for x in names[1:] if tuple(n or 1 for n in outputs[x] or ()) == shape]
        by_name = [[x for x in alike if inputs[i].name in x] for i in indices]
        is_by_name = all(len(x) == 1 for x in by_name) and len({*map(tuple, by_name)}) == len(alike)
        if len(alike) == len(indices) and math.prod(filter(None, shape)) > 1:
            pairs = zip(indices, [x for [x] in by_name] if is_by_name else alike, strict=True)
            found += [State(index, names.index(name), name) for index, name in pairs]
    return found


def are_named_so(states: Sequence[State], inputs: Sequence[Input]) -> bool:
    return all(_STATE_NAMES.search(inputs[x.input].name + x.name) for x in states)


def feeding_back(
    samples: Iterable[Sample], states: Sequence[State], run: Callable[[Sample], Sequence[Array]]
) -> Iterator[Sample]:
    """The samples with the states that `run` gave on the one before. A first one keeps its own."""
    last: Sequence[Array] | None = None
    for sample in samples:
        if last is not None and not sample.starts_sequence:
            sample = with_states(sample, states, last)
        last = run(sample)
        yield sample


def with_states(sample: Sample, states: Sequence[State], outputs: Sequence[Array]) -> Sample:
    arrays = list(sample.arrays)
    for state in states:
        old, new = arrays[state.input], outputs[state.output]
        if new.size != old.size:
            raise QuantizeError(
                f"The output {state.name!r} is {format_shape(new.shape)}, and cannot be a state "
                f"of {format_shape(old.shape)}. Check --state."
            )
        arrays[state.input] = new.astype(old.dtype, order="C").reshape(old.shape)
    return replace(sample, arrays=tuple(arrays))


class Loop(Fetched[Sample]):
    """Those of some `frames` that are scored. A model must pass through all to get its states."""

    def __init__(
        self,
        states: Sequence[State],
        frames: Sequence[Callable[[], Sample]],
        is_scored: Callable[[int], bool],
    ) -> None:
        super().__init__([x for index, x in enumerate(frames) if is_scored(index)])
        self._states, self._frames, self._is_scored = states, frames, is_scored

    def shortened(self) -> "Loop":
        """Its beginning, which is short enough to be run for each of several plans."""
        first = next(filter(self._is_scored, range(len(self._frames))))
        count = len(within(Fetched(self._frames[:_TRIED_FRAMES]), _TRIED_BYTES, _LEAST_TRIED))
        return Loop(self._states, self._frames[: max(count, first + _BLOCK)], self._is_scored)

    def closed(self, run: Callable[[Sample], Sequence[Array]]) -> Iterator[Sample]:
        """The scored frames, each with the inputs that the model of `run` has by then."""
        every = Fetched(self._frames)
        pairs = zip(every, feeding_back(every, self._states, run), strict=True)
        for index, (sample, own) in enumerate(pairs):
            if self._is_scored(index):
                yield replace(sample, in_loop=own.arrays)


class Frames:
    """The first frames of the sequences in their order. It `holds` some out for the test."""

    def __init__(
        self, states: Sequence[State], store: SampleStore, holds: Literal["none", "some", "all"]
    ) -> None:
        self._states, self._store, self._holds = states, store, holds
        self._frames: list[Callable[[], Sample]] = []

    def withholding(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        most = _TRIED_FRAMES if self._holds == "none" else _MOST_FRAMES  # Only a test needs more.
        for index, sample in enumerate(samples):
            if index < most:
                self._frames.append(stored(sample, self._store))
            if not self._is_held(index):
                yield sample

    def _is_held(self, index: int) -> bool:
        is_in_turn = self._holds == "some" and index // _BLOCK % _ONE_IN == _ONE_IN - 1
        return index < _MOST_FRAMES and (is_in_turn or self._holds == "all")

    @property
    def has_held(self) -> bool:
        return any(map(self._is_held, range(len(self._frames))))

    @property
    def for_testing(self) -> Loop:
        """Those that are held out, or all if they are too few for that."""
        return Loop(self._states, self._frames, self._is_held if self.has_held else lambda _: True)

    @property
    def for_choosing(self) -> Loop:
        """The first of the others."""
        return Loop(self._states, self._frames, lambda x: not self._is_held(x)).shortened()
