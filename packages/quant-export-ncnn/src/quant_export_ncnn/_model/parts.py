"""The parts of each output. Beside boxes of 0..640, a whole output's SQNR says nothing of scores.

A part is a branch of a final `Concat`, or within that a group of channels of one order of size.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .._data.fitting import Sample
from .._ncnn.graph import Array, Graph
from .._passes.patterns import source_of
from .._runtime.engine import Feed, Net
from .float_model import FloatModel

_REARRANGING = {"Reshape", "Flatten", "Permute", "Squeeze", "ExpandDims", "Noop", "Split"}
# A channel starts a group if it is so much smaller than the last, or than the group's largest.
_GAP, _SPAN = 8, 1000
_MOST_GROUPS, _LEAST_RATIO = 4, 30
# A long axis with few values at each place is time or frequency, and no axis of channels.
_MOST_THIN_CHANNELS, _LEAST_VALUES = 64, 8


@dataclass(frozen=True)
class Part:
    """A stretch of an output whose SQNR counts for itself.

    Attributes:
        name: Where it lies in the output. It is empty for an output of one part.
        branch: The index of its branch.
    """

    name: str
    branch: int


class Parts:
    """The division of a model's outputs into parts.

    Attributes:
        of: The parts, by output blob, in the order of the model's `output_blobs`.
    """

    def __init__(self, model: FloatModel, net: Net, sample: Sample, seen: Sequence[Feed]) -> None:
        """`seen` are the right outputs for some samples of the size of `sample`."""
        self._model, self._net = model, net
        caches = {port.blob for port in model.inputs if port.if_empty}
        self._branches = {x: [*_branches(model.graph, x, caches)] for x in model.output_blobs}
        self._groups: dict[str, list[Array]] = {}
        self._labels: dict[object, Array] = {}
        self.of: dict[str, list[Part]] = {}
        for blob, branches in self._branches.items():
            labels = self._branch_labels(sample, blob, seen[0][blob].ndim)
            masks = [labels == index for index in range(len(branches))]
            groups = self._groups[blob] = [_groups([x[blob] for x in seen], m) for m in masks]
            self.of[blob] = [
                Part(_name(mask & (group == index)), branch)
                for branch, (mask, group) in enumerate(zip(masks, groups, strict=True))
                for index in range(group.max() + 1)
            ]

    def energies(self, sample: Sample, blob: str, values: Array) -> Array:
        """The sum of the squares of the `values` in each part of this output."""
        labels, axes = self.labels(sample, blob, values.shape), list(range(values.ndim))
        kept = [axis for axis in axes if labels.shape[axis] > 1]
        with np.errstate(all="ignore"):
            sums = np.einsum(values, axes, values, axes, kept, dtype=np.float64)
        return np.bincount(labels.ravel(), np.ravel(sums), len(self.of[blob]))

    def labels(self, sample: Sample, blob: str, shape: tuple[int, ...]) -> Array:
        """Each value's part, with size 1 along the axes on which that does not depend."""
        if (key := (blob, sample.shapes, shape)) not in self._labels:
            branches = self._branch_labels(sample, blob, len(shape))
            labels, start = np.zeros_like(branches), 0
            for index, group in enumerate(self._groups[blob]):
                fits = all(size in (1, own) for size, own in zip(group.shape, shape, strict=True))
                labels = np.where(branches == index, start + (group if fits else 0), labels)
                start += group.max() + 1
            self._labels[key] = labels
        return self._labels[key]

    def _branch_labels(self, sample: Sample, blob: str, rank: int) -> Array:
        """Found by giving ncnn each branch's number in place of its values."""
        model, net, branches = self._model, self._net, self._branches[blob]
        if len(branches) == 1:
            return np.zeros([1] * rank, np.intp)
        feed = model.feed(sample)
        walk = net.walk(feed, model.graph.in_order(branches), sample.name)
        numbers = {name: np.full_like(x, branches.index(name)) for name, x in walk}
        labels = net.run({**feed, **numbers}, [blob], sample.name)[blob]
        for axis in range(labels.ndim):
            if (labels == (first := labels.take([0], axis))).all():
                labels = first
        return labels.astype(np.intp)


def _branches(graph: Graph, blob: str, caches: set[str]) -> Iterator[str]:
    layer = graph.producer[blob]
    while layer.type in _REARRANGING:
        layer = graph.producer[layer.inputs[0]]
    if layer.type == "Concat" and source_of(graph, layer.inputs[0]) not in caches:
        yield from (branch for part in layer.inputs for branch in _branches(graph, part, caches))
    else:
        yield blob


def _channel_axes(shape: Sequence[int]) -> list[int]:
    """The likeliest first."""
    if len(shape) == 3:
        return sorted((1, 2), key=shape.__getitem__)
    is_last = len(shape) == 4 and shape[2] != shape[3] and shape[3] < min(shape[1:3])
    return [3 if is_last or (len(shape) == 4 and shape[1] == shape[2] != shape[3]) else 1]


def _groups(outputs: Sequence[Array], mask: Array) -> Array:
    """Each channel's group, largest first, to broadcast over the outputs. Only `mask` counts."""
    rank = outputs[0].ndim
    for axis in _channel_axes(outputs[0].shape):
        if len(outputs) * outputs[0].size == outputs[0].shape[axis]:
            continue  # One value does not tell a channel's size: it may be near zero by chance.
        count = outputs[0].shape[axis]
        if count > _MOST_THIN_CHANNELS and outputs[0].size < _LEAST_VALUES * count:
            continue
        others = tuple(x for x in range(rank) if x != axis)
        low, high = (
            functools.reduce(pick, (pick.reduce(x, others, where=mask, initial=0) for x in outputs))
            for pick in (np.minimum, np.maximum)
        )
        # Probabilities belong together, however rare some classes are.
        sizes = np.where((low == 0) & (high > 0) & (high <= 1), 1, np.maximum(-low, high))
        if (groups := _by_size(sizes)).any():
            return np.expand_dims(groups, others)
    return np.zeros([1] * rank, np.intp)


def _by_size(sizes: Array) -> Array:
    ordered, tops = np.sort(sizes[sizes > 0])[::-1].tolist(), [float(sizes.max())]
    for last, size in itertools.pairwise(ordered):
        is_apart = last > size * _GAP and tops[-1] > size * _LEAST_RATIO
        if len(tops) < _MOST_GROUPS and (is_apart or tops[-1] > size * _SPAN):
            tops.append(size)
    return (sizes[:, None] <= np.array(tops[1:])).sum(1)  # type: ignore[no-any-return]


def _name(mask: Array) -> str:
    """A part's name, as an index into the ncnn blob such as ``[4:84]``."""
    spans = []
    for axis in range(1, mask.ndim):
        used = np.flatnonzero(mask.any(tuple(x for x in range(mask.ndim) if x != axis)))
        runs = np.split(used, np.flatnonzero(np.diff(used) > 1) + 1)
        texts = [f"{run[0]}:{run[-1] + 1}" for run in runs[:3] if len(run)]
        whole = len(used) == mask.shape[axis]
        spans.append(":" if whole else " and ".join(texts) + (" and more" if len(runs) > 3 else ""))
    while spans and spans[-1] == ":":
        spans.pop()
    return f"[{', '.join(spans)}]" if spans else ""
