"""A task's results for one sample, drawn on that sample."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import Preprocess, as_planes
from .classify import Classify
from .task import Outputs, Task


def drawn_results(
    task: Task, sample: Sample, recipe: Preprocess | None, results: Sequence[Outputs]
) -> list[tuple[Image.Image, str]]:
    """Empty where there is nothing to see."""
    if recipe and sample.photo:
        photo = recipe.photo(sample.arrays[0])
    elif isinstance(task, Classify) or (planes := as_planes(sample.arrays[0])) is None:
        return []
    else:  # Its preprocessing is unknown, so it is only stretched to black and white.
        pixels = (planes - planes.min()) * (255 / max(np.ptp(planes), 1e-30))
        photo = Image.fromarray(pixels.repeat(3 // len(planes), 0).transpose(1, 2, 0).astype("u1"))
    return task.draw_each(photo, results)
