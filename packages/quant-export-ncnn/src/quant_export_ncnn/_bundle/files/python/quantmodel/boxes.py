"""From a detector's outputs to its boxes.

A box is a row of left, top, right and bottom in the input's pixels, its score, its class, and
whatever followed the scores in the model's output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .pixels import Array, Placement

_MOST_CANDIDATES, _MOST_BOXES = 10_000, 300


def find_boxes(task: Mapping[str, Any], outputs: Sequence[Array], at: Placement) -> list[Array]:
    """Those that are left after non-maximum suppression within each class, the best first."""
    layout = task["decoder"]
    if layout["form"] == "layers":
        found = np.vstack(outputs)
        corners = found[:, 2:] * np.tile(at[:2], 2)
        rows = np.column_stack([corners, found[:, 1], np.maximum(found[:, 0] - 1, 0)])
    elif "heads" in layout:
        rows = np.vstack([_of_head(layout["form"], head, outputs, at) for head in layout["heads"]])
    else:
        rows = _of_matrices(layout, outputs, at)
    rows = rows[(rows[:, 4] > task["min_score"]) & (_areas(rows[:, :2], rows[:, 2:4]) > 0)]
    rows, kept = rows[np.argsort(-rows[:, 4], kind="stable")[:_MOST_CANDIDATES]], list[Array]()
    overlap = _oriented_overlap if layout.get("is_oriented") else _iou
    while len(rows) and len(kept) < _MOST_BOXES:
        best, rows = rows[:1], rows[1:]
        kept.append(best[0])
        rows = rows[(rows[:, 5] != best[0, 5]) | ~(overlap(best, rows) > task["nms_iou"])]
    return kept


def _cells(at: Placement, strides: Sequence[int], anchors: int = 1) -> tuple[Array, Array]:
    """The column and the row of each cell, and its stride."""
    found = [
        (x, y, stride)
        for stride in strides
        for y, x in np.ndindex(-(-at.height // stride), -(-at.width // stride))
    ]
    cells = np.repeat(found, anchors, 0)
    return cells[:, :2], cells[:, 2:]


def _corners(centres: Array, sides: Array) -> Array:
    return np.hstack([centres - sides / 2, centres + sides / 2])


def _of_matrices(layout: Mapping[str, Any], outputs: Sequence[Array], at: Placement) -> Array:
    def by_row(output: Array) -> Array:
        matrix = output.reshape(-1, output.shape[-1])
        return matrix.T if layout["candidates_last"] or len(matrix) == 1 else matrix

    boxes, rows = by_row(outputs[layout["boxes"]])[:, :4], by_row(outputs[layout["scores"]])
    _, scores, extras = np.hsplit(rows, [layout["start"], layout["start"] + layout["classes"]])
    if layout["activation"]:
        is_softmax = layout["activation"] == "softmax"
        total = np.logaddexp.reduce(scores, 1)[:, None] if is_softmax else np.logaddexp(0, scores)
        scores = np.exp(scores - total)
    scores = scores * rows[:, 4:5] if layout["start"] == 5 else scores  # The objectness.
    scores = np.delete(scores, layout["background"], 1) if layout["background"] >= 0 else scores
    if layout["strides"]:
        cells, strides = _cells(at, layout["strides"])
        boxes = np.hstack([boxes[:, :2] + cells, np.exp(np.minimum(boxes[:, 2:], 20))]) * strides
    boxes = boxes * np.tile(at[:2], 2) if layout["normalized"] else boxes
    boxes = _corners(boxes[:, :2], boxes[:, 2:]) if layout["form"] == "centres" else boxes
    return np.column_stack([boxes, scores.max(1), scores.argmax(1), extras])


def _of_head(form: str, head: Mapping[str, Any], outputs: Sequence[Array], at: Placement) -> Array:
    cells, _ = _cells(at, [head["stride"]], head["anchors"])

    def by_cell(output: Array) -> Array:
        is_map = output.ndim == 4 and output[0, 0].size == len(cells)
        return output.reshape(-1, len(cells)).T if is_map else output.reshape(len(cells), -1)

    values, scores = by_cell(outputs[head["boxes"]]), np.ones(1)
    for index in head["scores"]:  # Those of the classes, and perhaps an objectness.
        scores = scores * by_cell(outputs[index]).clip(0, 1) ** (1 / len(head["scores"]))
    if form == "bins":
        logits = values.reshape(len(cells), 4, -1)
        shares = np.exp(logits - np.logaddexp.reduce(logits, 2)[..., None])
        values, cells = shares @ np.arange(shares.shape[2]), cells + 0.5
    if form == "offsets":
        boxes = _corners(cells + values[:, :2], np.exp(np.minimum(values[:, 2:], 20)))
    else:
        boxes = np.tile(cells, 2) + values * [-1, -1, 1, 1]
    return np.column_stack([boxes * head["stride"], scores.max(1), scores.argmax(1)])


def _areas(starts: Array, ends: Array) -> Array:
    return np.maximum(ends - starts, 0).prod(1)  # type: ignore[no-any-return]


def _iou(a: Array, b: Array) -> Array:
    shared = _areas(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:4], b[:, 2:4]))
    joined = _areas(a[:, :2], a[:, 2:4]) + _areas(b[:, :2], b[:, 2:4]) - shared
    return shared / np.maximum(joined, 1e-12)  # type: ignore[no-any-return]


def _oriented_overlap(a: Array, b: Array) -> Array:
    """One less Hellinger's distance between Gaussians with the moments of the turned boxes."""

    def covariance(rows: Array) -> Array:
        along, across = np.square(rows[:, 2:4] - rows[:, :2]).T / 12 + 1e-6
        c, s = np.cos(rows[:, 6]), np.sin(rows[:, 6])
        return np.array(
            [
                along * c * c + across * s * s,
                along * s * s + across * c * c,
                (along - across) * c * s,
            ]
        )

    def determinant(m: Array) -> Any:
        return m[0] * m[1] - m[2] ** 2

    p, q, (x, y) = covariance(a), covariance(b), ((a - b)[:, :2] + (a - b)[:, 2:4]).T / 2
    m = (p + q) / 2
    far = (m[1] * x * x - 2 * m[2] * x * y + m[0] * y * y) / determinant(m) / 8
    alike = np.sqrt(determinant(p) * determinant(q)) / determinant(m)
    return 1 - np.sqrt(np.maximum(1 - np.exp(-far) * np.sqrt(alike), 0))  # type: ignore[no-any-return]
