"""What a user would measure of each kind of model. None of it shares code with the packages.

Each function takes the float and the int8 outputs of some samples, and gives one figure.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torchvision import ops

import scoring
from scoring import Array

Outputs = Mapping[str, Array]
Results = Sequence[Outputs]
Decode = Callable[[Outputs], Array]


def _first(results: Results) -> list[Array]:
    return [next(iter(outputs.values())).astype(np.float64) for outputs in results]


def _grid(side: int, stride: int) -> Array:
    rows, columns = np.divmod(np.arange((side // stride) ** 2), side // stride)
    return np.column_stack([columns, rows])


def _rows(centres: Array, sides: Array, scores: Array) -> Array:
    return np.column_stack(
        [centres - sides / 2, centres + sides / 2, scores.max(1), scores.argmax(1)]
    )


def yolox(outputs: Outputs) -> Array:
    [cells] = outputs.values()
    grids = [_grid(416, stride) for stride in (8, 16, 32)]
    strides = np.repeat([8, 16, 32], [len(grid) for grid in grids])[:, None]
    centres, sides = (cells[:, :2] + np.vstack(grids)) * strides, np.exp(cells[:, 2:4]) * strides
    return _rows(centres, sides, cells[:, 4:5] * cells[:, 5:])


def yunet(outputs: Outputs) -> Array:
    found = []
    for stride in (8, 16, 32):
        box, scores = outputs[f"bbox_{stride}"], outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"]
        centres = (_grid(320, stride) + box[:, :2]) * stride
        found.append(_rows(centres, np.exp(box[:, 2:]) * stride, np.sqrt(scores)))
    return np.vstack(found)


def nanodet(outputs: Outputs) -> Array:
    found = []
    for stride, scores, bins in ((8, "792", "795"), (16, "814", "817"), (32, "836", "839")):
        shares = torch.tensor(outputs[bins]).reshape(-1, 4, 8).softmax(2).numpy()
        before, after = np.hsplit(shares @ np.arange(8) * stride, 2)
        centres = (_grid(320, stride) + 0.5) * stride + (after - before) / 2
        found.append(_rows(centres, before + after, outputs[scores]))
    return np.vstack(found)


def yolo(outputs: Outputs) -> Array:
    [cells] = (x.T for x in outputs.values())
    return _rows(cells[:, :2], cells[:, 2:4], cells[:, 4:])


def _found_again(decode: Decode, first: Outputs, second: Outputs, *least: float) -> list[bool]:
    """Whether each box of the first is among the second's. Each has its own `least` score."""

    def boxes(outputs: Outputs, above: float) -> torch.Tensor:
        rows = torch.from_numpy(decode(outputs)).float()
        rows = rows[rows[:, 4] > above]
        return rows[ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)]

    a, b = map(boxes, (first, second), least)
    return ((ops.box_iou(a[:, :4], b[:, :4]) > 0.5) & (a[:, 5:] == b[:, 5])).any(1).tolist()  # type: ignore[no-any-return]


def boxes_kept(decode: Decode, least: float) -> Callable[[Results, Results], float]:
    """The percentage of float's boxes above `least` that int8 has above it too."""

    def measure(expected: Results, actual: Results) -> float:
        pairs = zip(expected, actual, strict=True)
        return 100 * float(
            np.mean([x for y in pairs for x in _found_again(decode, *y, least, least)])
        )

    return measure


def boxes_shared(decode: Decode, least: float) -> Callable[[Results, Results], float]:
    """The percentage of either model's boxes above `least` that the other has too.

    The other's score may be 0.1 lower, since a box at the threshold comes and goes with any noise.
    """

    def measure(expected: Results, actual: Results) -> float:
        pairs = *zip(expected, actual, strict=True), *zip(actual, expected, strict=True)
        hits = [x for pair in pairs for x in _found_again(decode, *pair, least, least - 0.1)]
        return 100 * float(np.mean(hits))

    return measure


def top1_agreement(expected: Results, actual: Results) -> float:
    return scoring.accuracy(np.array(_first(expected)), np.array(_first(actual)))[1]


def foreground_iou(expected: Results, actual: Results) -> float:
    """Of the last channel, which is the foreground's probability."""
    pairs = [
        (a[-1] > 0.5, b[-1] > 0.5) for a, b in zip(*map(_first, (expected, actual)), strict=True)
    ]
    return 100 * float(sum((a & b).sum() for a, b in pairs) / sum((a | b).sum() for a, b in pairs))


def landmarks_in_place(expected: Results, actual: Results) -> float:
    """The percentage of a face mesh's points that move by under 4% of the eyes' distance."""
    a, b = (np.reshape(_first(x), (len(x), -1, 3))[..., :2] for x in (expected, actual))
    eyes = np.linalg.norm(a[:, 33] - a[:, 263], axis=1, keepdims=True)
    return 100 * float((np.linalg.norm(a - b, axis=2) < 0.04 * eyes).mean())


def peaks_in_place(expected: Results, actual: Results) -> float:
    """The percentage of the first 66 heat maps whose peak moves by at most one cell."""
    a, b = (np.array(_first(x))[:, :66].reshape(-1, 28 * 28).argmax(1) for x in (expected, actual))
    return 100 * float((np.abs(np.subtract(divmod(a, 28), divmod(b, 28))).max(0) <= 1).mean())


def psnr(expected: Results, actual: Results) -> float:
    a, b = (np.clip(_first(x), 0, 1) for x in (expected, actual))
    return float(-10 * np.log10(np.square(a - b).mean()))


def sqnr(expected: Results, actual: Results) -> float:
    a, b = np.array(_first(expected)), np.array(_first(actual))
    return float(10 * np.log10(np.square(a).sum() / np.square(a - b).sum()))


def explained(expected: Results, actual: Results) -> float:
    a, b = np.array(_first(expected)), np.array(_first(actual))
    return 100 * float(1 - np.square(a - b).sum() / np.square(a - a.mean(0)).sum())


def lines_read(expected: Results, actual: Results) -> float:
    """The percentage of lines with the same text, without spaces at its ends."""

    def text(scores: Array) -> str:
        best = scores.argmax(1)
        kept = best[(best != 0) & (np.diff(best, prepend=0) != 0)]
        return "".join(" " if x == scores.shape[1] - 1 else chr(256 + x) for x in kept).strip()

    pairs = zip(_first(expected), _first(actual), strict=True)
    return 100 * float(np.mean([text(a) == text(b) for a, b in pairs]))


def pooled_cosine(expected: Results, actual: Results) -> float:
    a, b = (torch.tensor(np.array([x.mean(0) for x in _first(y)])) for y in (expected, actual))
    return 100 * float(torch.cosine_similarity(a, b).mean())
