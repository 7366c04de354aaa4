"""Decoders with a cache, known by the names that Optimum gives their inputs and outputs.

Their data is sequences of tokens. Masks, positions and caches follow from those.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._errors import SampleError
from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .fitting import Sample

_TOKENS = ("input_ids", "decoder_input_ids", "inputs_embeds")
_MASKS = ("decoder_attention_mask", "attention_mask")
_PAST = re.compile(r"past(?:_key_values)?([._].+)")
_CROSS = re.compile("encoder|cross")
_LOGITS = re.compile("logit|score", re.IGNORECASE)
BRANCH = "use_cache_branch"
PIECE_TOKENS, MOST_TOKENS = 256, 2**15  # Of one sample to calibrate on, and of them all.
_STEPS_KEPT = 16  # Of a sequence, for a decoder that takes one token at a time.
Run = Callable[[Sample], Sequence[Array]]


def present_of(name: str, outputs: Iterable[str]) -> str | None:
    """The output that a cache of this name is taken from."""
    found = _PAST.fullmatch(name)
    names = [f"present{x}{found[1]}" for x in ("", "_key_values")] if found else []
    return next((x for x in outputs if x in names), None)


def is_cross_cache(name: str) -> bool:
    """Whether the input holds the keys or values of the encoder's output, which do not grow."""
    return bool(_PAST.fullmatch(name) and _CROSS.search(name))


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """What each input of a decoder is for. All are given by position.

    Attributes:
        outputs: Their names.
        caches: For each input that grows by a step, the output that it takes.
        cross: The same for each cache of the encoder's output that the model can compute.
    """

    specs: Sequence[Input]
    outputs: Sequence[str]
    tokens: int
    caches: Mapping[int, str]
    cross: Mapping[int, str]

    @classmethod
    def of(cls, specs: Sequence[Input], outputs: Iterable[str]) -> Self | None:
        """The decoder that has these inputs and outputs, if they are a decoder's."""
        names, outputs = [spec.name for spec in specs], list(outputs)
        pairs = {
            index: output
            for index, spec in enumerate(specs)
            if (output := present_of(spec.name, outputs)) and spec.shape.count(None) < 2
        }
        cross = {i: x for i, x in pairs.items() if is_cross_cache(names[i])}
        caches = {i: x for i, x in pairs.items() if i not in cross}
        tokens = next((names.index(x) for x in _TOKENS if x in names), None)
        if tokens is None or len(specs[tokens].shape) < 2 or not caches:
            return None
        if not all(None in specs[index].shape for index in caches):
            return None
        cross = cross if BRANCH in names else {}
        return cls(specs=specs, outputs=outputs, tokens=tokens, caches=caches, cross=cross)

    @cached_property
    def all_caches(self) -> dict[int, str]:
        """The `caches` and the `cross` ones together."""
        return {**self.caches, **self.cross}

    def _named(self, *names: str) -> int | None:
        known = [spec.name for spec in self.specs]
        return next((known.index(name) for name in names if name in known), None)

    @cached_property
    def _mask(self) -> int | None:
        index = self._named(*_MASKS)
        return index if index is not None and len(self.specs[index].shape) == 2 else None

    @cached_property
    def _positions(self) -> list[int]:
        found = map(self._named, ("position_ids", "cache_position"))
        return [index for index in found if index is not None]

    @cached_property
    def _encoded(self) -> list[tuple[int, int]]:
        """The axes that count the encoder's outputs, each with its input."""
        found = [(self._named(f"encoder_{x}"), 1) for x in ("hidden_states", "attention_mask")]
        found += [(i, len(x.shape) - 2) for i, x in enumerate(self.specs) if is_cross_cache(x.name)]
        return [(index, axis) for index, axis in found if index is not None]

    @cached_property
    def inputs(self) -> list[Input]:
        """The inputs, with a default for each that the data may leave out."""
        derived = {self._mask, self._named(BRANCH), *self._positions, *self.all_caches}
        derived.add(self._named("encoder_attention_mask") if len(self._encoded) > 1 else None)
        return [
            replace(x, default=0, may_be_empty=x.may_be_empty or index in self.cross)
            if index in derived
            else x
            for index, x in enumerate(self.specs)
        ]

    @cached_property
    def for_sequences(self) -> list[Input]:
        """The `inputs` as calibration reads them: of any length, even if a step takes one token."""
        spec, found = self.specs[self.tokens], list(self.inputs)
        found[self.tokens] = replace(spec, shape=(spec.shape[0], None, *spec.shape[2:]))
        return found

    @cached_property
    def logits(self) -> str | None:
        return next(filter(_LOGITS.search, self.outputs), None)

    @cached_property
    def side_outputs(self) -> list[str]:
        """The outputs that are no result, such as the caches."""
        caches = set(self.all_caches.values())
        return [x for x in self.outputs if x in caches or self.logits not in (None, x)]

    @property
    def takes_one_token(self) -> bool:
        return self.specs[self.tokens].shape[1] == 1

    @property
    def takes_ids(self) -> bool:
        return np.dtype(self.specs[self.tokens].dtype).kind != "f"

    def axes(self) -> list[list[tuple[int, int]]]:
        """The dynamic axes, each with its input, in groups that have one size."""
        new = [(self.tokens, 1), *((i, len(self.specs[i].shape) - 1) for i in self._positions)]
        past = [(index, self.specs[index].shape.index(None)) for index in self.caches]
        mask = [] if self._mask is None else [(self._mask, 1)]
        groups = new, past, mask, [x for x in self._encoded if x[0] not in self.cross]
        free = ([(i, axis) for i, axis in x if self.specs[i].shape[axis] is None] for x in groups)
        return [group for group in free if group]

    def lengths(self, sample: Sample) -> tuple[int, int]:
        """How many tokens are in the sample's cache, and how many are new."""
        return self._length(sample, next(iter(self.caches))), sample.shapes[self.tokens][1]

    def _length(self, sample: Sample, cache: int) -> int:
        return sample.shapes[cache][self.specs[cache].shape.index(None)]

    def completed(self, sample: Sample) -> Sample:
        """The sample with the inputs that it leaves out. Lengths that do not fit are an error."""
        arrays, branch, left_out = list(sample.arrays), self._named(BRANCH), set(sample.left_out)
        if branch is not None and branch not in left_out and not arrays[branch].any():
            left_out.update(self.all_caches)  # The model would ignore them.
        for index in left_out.intersection(self.all_caches):
            arrays[index] = self._empty(index)
        past, new = self.lengths(replace(sample, arrays=tuple(arrays)))

        def fill(index: int | None, values: Array) -> None:
            if index in left_out:
                spec = self.specs[index]
                shape = [*(size or 1 for size in spec.shape[:-1]), len(values)]
                arrays[index] = np.broadcast_to(values, shape).astype(spec.dtype, "C")

        fill(self._mask, np.ones(past + new))
        fill(branch, np.array([past > 0]))
        mask = np.ones(past + new) if self._mask is None else arrays[self._mask][0] != 0
        fill(self._named("position_ids"), np.maximum(mask.cumsum() - 1, 0)[-new:])
        fill(self._named("cache_position"), np.arange(past, past + new))
        sizes = (arrays[i].shape[axis] for i, axis in self._encoded if i not in left_out)
        fill(self._named("encoder_attention_mask"), np.ones(next(sizes, 1)))
        sample = replace(sample, arrays=tuple(arrays), starts_sequence=False)
        self._require_fitting(sample)
        return sample

    def _empty(self, cache: int) -> Array:
        shape = [size or 0 for size in self.specs[cache].shape]
        return np.zeros(shape, self.specs[cache].dtype)

    def _require_fitting(self, sample: Sample) -> None:
        (past, new), shapes = self.lengths(sample), sample.shapes
        first, tokens = (repr(self.specs[i].name) for i in (next(iter(self.caches)), self.tokens))
        needs = [(i, self._length(sample, i), past, f"{first} has {past}") for i in self.caches]
        needs += [(i, shapes[i][-1], new, f"{tokens} has {new}") for i in self._positions]
        if self._mask is not None:
            why = f"the cache has {past} and {tokens} has {new}, which make {past + new}"
            needs.append((self._mask, shapes[self._mask][1], past + new, why))
        encoded = [(i, shapes[i][axis]) for i, axis in self._encoded if past or i not in self.cross]
        for index, size in encoded:
            why = f"{self.specs[encoded[0][0]].name!r} has {encoded[0][1]}"
            needs.append((index, size, encoded[0][1], why))
        for index, size, wanted, why in needs:
            if size != wanted:
                raise SampleError(
                    f"In {sample.name}, {self.specs[index].name!r} has {size} positions, but "
                    f"{why}. Give inputs that belong to one step."
                )

    def with_tokens(self, sample: Sample, tokens: Array) -> Sample:
        """A sample of these tokens, with no past and no padding, for the same encoder's output."""
        arrays = list(sample.arrays)
        arrays[self.tokens] = np.ascontiguousarray(tokens, arrays[self.tokens].dtype)
        derived = self._mask, self._named(BRANCH), *self._positions, *self.all_caches
        left_out = tuple(index for index in derived if index is not None)
        return self.completed(replace(sample, arrays=tuple(arrays), left_out=left_out))

    def part(self, sample: Sample, start: int, stop: int, last: Sequence[Array] = ()) -> Sample:
        """The step that takes these of the sample's tokens, with the caches of the `last` one."""
        arrays, past = list(sample.arrays), self.lengths(sample)[0]
        arrays[self.tokens] = arrays[self.tokens][:, start:stop]
        for index in self._positions:
            arrays[index] = arrays[index][..., start:stop]
        if self._mask is not None:
            arrays[self._mask] = arrays[self._mask][:, : past + stop]
        if (branch := self._named(BRANCH)) is not None:
            arrays[branch] = np.full_like(arrays[branch], past + start > 0)
        for index, name in self.all_caches.items() if last else ():
            arrays[index] = last[self.outputs.index(name)]
        name = f"{sample.name}, tokens {start}:{stop}"
        return replace(sample, name=name, arrays=tuple(map(np.ascontiguousarray, arrays)))

    def steps(self, sample: Sample, stops: Iterable[int], run: Run) -> Iterator[Sample]:
        """The steps that end at these tokens, each with the caches that `run` gives before it."""
        stops = list(stops)
        ends = range(1, stops[-1] + 1) if self.takes_one_token else stops
        step = None
        for start, stop in itertools.pairwise([0, *ends]):
            step = self.part(sample, start, stop, run(step) if step else ())
            if stop in stops:
                yield step

    def padded(self, sample: Sample, count: int) -> Sample:
        """The sample with its first tokens masked, and the last of the encoder's outputs."""
        arrays = [x.copy() for x in sample.arrays]
        if self._mask is not None:
            arrays[self._mask][:, :count] = 0
        if (index := self._named("encoder_attention_mask")) is not None:
            arrays[index][:, max(arrays[index].shape[1] - count, 1) :] = 0
        return replace(sample, name=f"{sample.name} with padding", arrays=tuple(arrays))

    def with_half_encoded(self, sample: Sample) -> Sample:
        """The sample with fewer of the encoder's outputs, if their number is free."""
        arrays = list(sample.arrays)
        for index, axis in (x for x in self._encoded if self.specs[x[0]].shape[x[1]] is None):
            arrays[index] = arrays[index].take(range((arrays[index].shape[axis] + 1) // 2), axis)
        return replace(sample, arrays=tuple(arrays))

    def pieces(self, samples: Iterable[Sample], warn: Callable[[str], None]) -> Iterator[Sample]:
        """The samples to calibrate on: without padding, and in pieces of a bounded length."""
        total = 0
        for piece in (x for sample in samples for x in self._pieces(self.completed(sample))):
            if total >= MOST_TOKENS:
                warn(f"Only the first {total:,} tokens are used, which end before {piece.name}.")
                return
            total += self.lengths(piece)[1]
            yield piece

    def _pieces(self, sample: Sample) -> Iterator[Sample]:
        if self.lengths(sample)[0]:
            yield sample
            return
        tokens = sample.arrays[self.tokens]
        if self._mask is not None:
            tokens = tokens[:, sample.arrays[self._mask][0] != 0]
        # A later piece would not begin where the encoder's output does.
        starts = range(0, tokens.shape[1], PIECE_TOKENS)[: 1 if self._encoded else None]
        for start in starts:
            name = f"{sample.name}, from token {start}" if start else sample.name
            piece = tokens[:, start : start + PIECE_TOKENS]
            yield self.with_tokens(replace(sample, name=name), piece)

    def as_taken(self, samples: Iterable[Sample], run: Run) -> Iterator[Sample]:
        """The samples themselves, or some of their steps if the model takes one token at a time."""
        for sample in samples:
            count = self.lengths(sample)[1]
            stops = range(count, 0, -max(count // _STEPS_KEPT, 1))[::-1]
            yield from self.steps(sample, stops, run) if self.takes_one_token else [sample]

    def within(self, samples: Sequence[Sample], tokens: int) -> Sequence[Sample]:
        """The first samples, up to the one with which they have so many tokens."""
        totals = itertools.accumulate(self.lengths(sample)[1] for sample in samples)
        return samples[: 1 + sum(1 for _ in itertools.takewhile(lambda x: x < tokens, totals))]
