"""The gradient of a detector's decoded scores and boxes. Its decoder may be any function."""

import itertools
import math

import numpy as np

from .._ncnn.graph import Array
from .decoders import Candidates, Decoder, Size
from .task import Outputs

_LIKELIEST, _MOST_CHANNELS, _STEP = 256, 2048, 0.01


def decoded_gradients(
    decoder: Decoder,
    outputs: Outputs,
    size: Size,
    factors: Array,
    random: np.random.Generator,
) -> dict[str, Array]:
    """The gradients of a random projection of what `Detect.energies` compares, by `factors`.

    A candidate depends only on its own cell, so one decoding gives a channel's slope in all cells.
    They are zero in an output that has no axes for the candidates.
    """
    outputs = {name: x.copy() for name, x in outputs.items()}
    start = decoder.candidates(outputs, size)
    rows = np.argsort(start.scores.max(1, initial=0), kind="stable")[-_LIKELIEST:]
    scores, boxes = start.scores[rows], start.boxes[rows]
    sides = np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], 1), 2)
    by_score = factors[0] * random.choice([-1, 1], scores.shape)
    by_box = factors[1] * random.choice([-0.5, 0.5], boxes.shape) / sides
    by_box *= scores.max(1, initial=0, keepdims=True)

    def moved(new: Candidates) -> Array | float:
        if new.scores.shape != start.scores.shape:
            return 0
        changes = (new.scores[rows] - scores) * by_score, (new.boxes[rows] - boxes) * by_box
        return changes[0].sum(1) + changes[1].sum(1)  # type: ignore[no-any-return]

    found = {name: np.zeros_like(x) for name, x in outputs.items()}
    for name, x in outputs.items():
        if not (shape := _around_cells(x.shape, len(start.scores))):
            continue
        values, jacobian = x.reshape(shape), found[name].reshape(shape)
        for outer, inner in np.ndindex(shape[0], shape[2]):
            old = values[outer, rows, inner]
            step = _STEP * (float(np.abs(old).mean()) or 1)
            values[outer, rows, inner] = old + step
            jacobian[outer, rows, inner] = moved(decoder.candidates(outputs, size)) / step
            values[outer, rows, inner] = old
    return {name: np.nan_to_num(x, posinf=0, neginf=0) for name, x in found.items()}


def _around_cells(shape: tuple[int, ...], cells: int) -> tuple[int, int, int] | None:
    for start, end in itertools.combinations(range(len(shape) + 1), 2):
        if math.prod(shape[start:end]) == cells >= math.prod(shape) / _MOST_CHANNELS:
            return math.prod(shape[:start]), cells, math.prod(shape[end:])
    return None
