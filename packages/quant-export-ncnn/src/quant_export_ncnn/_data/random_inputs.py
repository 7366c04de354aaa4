"""Random samples, to check a model whose scales need no data."""

from collections.abc import Mapping, Sequence

import numpy as np

from .._ncnn.graph import Array
from .._ncnn.ports import Input
from .fitting import require_fit

_COUNT = 4
_PHOTO_SIDE, _LENGTH = 224, 64  # For dynamic axes. A model that refuses them asks for --shape.


def random_inputs(
    inputs: Sequence[Input], ranges: Mapping[str, tuple[float, float]]
) -> list[tuple[Array, ...]]:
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

    return [tuple(map(draw, inputs)) for _ in range(_COUNT)]
