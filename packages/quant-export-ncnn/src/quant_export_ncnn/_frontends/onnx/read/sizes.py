"""Other sizes at which a model with dynamic axes runs, found by trying them in ONNX Runtime."""

from collections.abc import Callable, Sequence

import numpy as np

from ...._data.fitting import Sample
from ...._ncnn.ports import Input, format_shapes

_Axes = Sequence[tuple[int, int]]  # (input, axis) pairs that keep one size.
_Rule = Callable[[int, int], int]  # From the size and the group's position to the new size.

_FILLED = 5
_FAR: Sequence[_Rule] = (
    lambda size, _: size // 2 if size >= 512 else size * 2,
    lambda size, _: size + 64,
    lambda size, _: size // 2,
)
# Odd sizes and another aspect ratio where the model allows them: rounding shows there.
_DISTINCT: Sequence[_Rule] = (
    lambda size, position: (size + 10 * (2 * position + 1)) | 1,
    lambda size, position: size + 32 * (2 * position + 1),
    lambda size, position: size + 64 * (2 * position + 1),
    lambda size, _: (size + 10) | 1,
    lambda size, _: size + 32,
    lambda size, _: size * 3,
)


def other_sizes(
    sample: Sample, free_axes: Sequence[_Axes], runs: Callable[[Sample], bool]
) -> list[Sample]:
    """Two resized copies of the sample, or as many as the model takes."""

    def first(groups: Sequence[_Axes], rules: Sequence[_Rule], *seen: Sample) -> Sample | None:
        known = [other.shapes for other in (sample, *seen)]
        trials = (_resized(sample, groups, rule) for rule in rules)
        return next((trial for trial in trials if trial.shapes not in known and runs(trial)), None)

    far = first(free_axes, _FAR)
    if not far and len(free_axes) > 1:
        # Some axes are dynamic only in name, such as the channels.
        free_axes = [group for group in free_axes if first([group], _FAR)]
        far = first(free_axes, _FAR)
    if not far:
        return []
    distinct = first(free_axes, _DISTINCT, far)
    return [far, distinct] if distinct else [far]


def changed_axes(
    samples: Sequence[Sample], trials: Sequence[Sample], free_axes: Sequence[_Axes]
) -> list[_Axes]:
    """The axes that the `trials` changed. Those of one name stay together if the samples agree."""
    groups: dict[object, list[tuple[int, int]]] = {}
    for number, group in enumerate(free_axes):
        for index, axis in group:
            sizes = tuple(x.shapes[index][axis] for x in (*samples, *trials))
            if sizes[0] != sizes[len(samples)]:
                groups.setdefault((number, sizes), []).append((index, axis))
    return list(groups.values())


def with_values_first(samples: Sequence[Sample]) -> list[Sample]:
    """The samples, led by one without an empty input, since such a one shows no layer's work."""
    if full := next((x for x in samples if all(a.size for a in x.arrays)), None):
        return [full, *(x for x in samples if x is not full)]
    arrays = tuple(
        x if x.size else np.zeros([size or _FILLED for size in x.shape], x.dtype)
        for x in samples[0].arrays
    )
    return [Sample(f"{samples[0].name} with a cache of zeros", arrays), *samples]


def emptied(sample: Sample, specs: Sequence[Input]) -> list[Sample]:
    """The sample with each input empty that may be, if there is any."""
    arrays = tuple(
        x.take([], spec.shape.index(None)) if spec.may_be_empty else x
        for x, spec in zip(sample.arrays, specs, strict=True)
    )
    is_new = any(spec.may_be_empty for spec in specs)
    return [Sample(f"{sample.name} with an empty cache", arrays)] if is_new else []


def _resized(sample: Sample, groups: Sequence[_Axes], rule: _Rule) -> Sample:
    """Repeat or cut the values, which keeps them valid, token ids included."""
    arrays = list(sample.arrays)
    for position, group in enumerate(groups):
        for index, axis in group:
            size = max(rule(arrays[index].shape[axis], position), 1)
            arrays[index] = arrays[index].take(np.arange(size), axis, mode="wrap")
    shapes = format_shapes(array.shape for array in arrays)
    return Sample(f"{sample.name} resized to {shapes}", tuple(arrays))
