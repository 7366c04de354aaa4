"""Random samples, to check a model whose scales need no data."""

from collections.abc import Mapping, Sequence

import numpy as np

from .._errors import QuantizeError
from .._interface import Input, format_shape
from .._ncnn.graph import Array

_COUNT = 4


def made_up(
    inputs: Sequence[Input], ranges: Mapping[str, tuple[float, float]]
) -> list[tuple[Array, ...]]:
    """Floats stay within the `ranges` that are known, by input name."""
    random = np.random.default_rng(0)

    def draw(spec: Input) -> Array:
        shape = [size for size in spec.shape if size is not None]
        if len(shape) < len(spec.shape):
            raise QuantizeError(
                f"The input {spec.name!r} is {format_shape(spec.shape)}, and the model must be "
                f"checked at some size. Give one with --shape {spec.name}=..., or give --data."
            )
        if spec.dtype != "float32":  # As an index or a mask, these two are always valid.
            return random.integers(0, 2, shape)
        low, high = ranges.get(spec.name, (-3, 3))
        return random.normal((low + high) / 2, (high - low) / 6, shape).clip(low, high)

    return [tuple(map(draw, inputs)) for _ in range(_COUNT)]
