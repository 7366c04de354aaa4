"""Random samples, to check a model whose scales need no data."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .fitting import Sample, require_fit

_COUNT = 4
_LENGTHS = re.compile(r"len(gth)?s?$", re.IGNORECASE)
_PHOTO_SIDE, _LENGTH = 224, 64  # For dynamic axes. A model that refuses them asks for --shape.


def probe(inputs: Sequence[Input], size: int) -> Sample:
    """A sample that nearly any model takes: floats in 0..1, ids of 1, and free axes of `size`."""
    random = np.random.default_rng(size)

    def draw(spec: Input) -> Array:
        shape = require_fit(tuple(own or size for own in spec.shape), spec, "--shape")
        if np.dtype(spec.dtype).kind == "f":
            return np.asarray(random.random(shape), spec.dtype)
        return np.full(shape, size if _LENGTHS.search(spec.name) else 1, spec.dtype)

    left_out = tuple(index for index, spec in enumerate(inputs) if spec.default is not None)
    return Sample("a random sample", tuple(map(draw, inputs)), left_out=left_out)


def random_inputs(
    inputs: Sequence[Input], ranges: Mapping[str, tuple[float, float]]
) -> list[dict[str, Array]]:
    """Floats stay within the `ranges` that are known, by input name."""
    random = np.random.default_rng(0)

    def draw(spec: Input) -> Array:
        guess = _PHOTO_SIDE if len(spec.shape) == 4 else _LENGTH
        shape = [size or guess for size in spec.shape]
        require_fit(tuple(shape), spec, "--shape")  # Before the memory is taken.
        if spec.dtype != "float32":  # As an index or a mask, these two are always valid.
            return random.integers(0, 2, shape)
        low, high = ranges.get(spec.name, (-3, 3))
        return random.normal((low + high) / 2, (high - low) / 6, shape).clip(low, high)

    return [{spec.name: draw(spec) for spec in inputs} for _ in range(_COUNT)]
