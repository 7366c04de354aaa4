"""What a pass that saves work sees of the graph, and how it proposes a change."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.schema import Sizes

# It ends the name of each layer whose weights are no longer the user's, so that a table of scales
# for the one form cannot be taken for the other.
MARK = "+rewritten"
# Each gives a finite value for every finite one, and treats each value by itself.
POINTWISE = frozenset(
    {"ReLU", "Clip", "Sigmoid", "Swish", "HardSwish", "HardSigmoid", "TanH", "GELU", "Mish", "ELU"}
)


class Rewrite(NamedTuple):
    """Layers that compute the same as some others.

    Attributes:
        new: Producers first.
        shapes: Of the blobs that are new, with the batch first.
    """

    old: Sequence[Layer]
    new: Sequence[Layer]
    shapes: Mapping[str, Sizes]


class Wiring:
    """A graph without `Split` layers, in which a blob may have several readers."""

    def __init__(
        self, layers: Iterable[Layer], outputs: Collection[str], shapes: Mapping[str, Sizes]
    ) -> None:
        self.graph, self.outputs, self.shapes = Graph(layers), outputs, shapes
        self.by_name = {layer.name: layer for layer in self.graph}
        self.readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.graph:
            for blob in layer.inputs:
                self.readers[blob].append(layer)

    def only_reader(self, blob: str) -> Layer | None:
        """The blob's reader, if nothing else needs the blob."""
        found = self.readers[blob]
        return found[0] if len(found) == 1 and blob not in self.outputs else None

    def is_image(self, blob: str) -> bool:
        return len(self.shapes[blob]) == 4

    def is_dense(self, layer: Layer) -> bool:
        """Whether it is an ungrouped convolution of an image, by constants and padded by zeros."""
        if layer.type != "Convolution" or "weight" not in layer.arrays or w.pad_value(layer):
            return False
        return self.is_image(layer.inputs[0]) and not layer.integer("featmask")

    def is_one_by_one(self, layer: Layer) -> bool:
        """Whether it is a dense convolution that treats each pixel by itself."""
        if not self.is_dense(layer):
            return False
        return w.kernel(layer) == w.strides(layer) == (1, 1) and max(w.pads(layer)) <= 0

    def with_channels(self, blob: str, count: int) -> Sizes:
        batch, _, *sizes = self.shapes[blob]
        return batch, count, *sizes

    def rewritten(self, rewrite: Rewrite) -> "Wiring":
        gone, layers = {layer.name for layer in rewrite.old}, list[Layer]()
        for layer in self.graph:
            if layer.name == rewrite.old[0].name:
                layers += rewrite.new
            elif layer.name not in gone:
                layers.append(layer)
        return Wiring(_producers_first(layers), self.outputs, {**self.shapes, **rewrite.shapes})

    def fresh(self, wanted: str) -> str:
        """A name that no layer and no blob has had."""
        while wanted in self.shapes or wanted in self.by_name:
            wanted += "_"
        return wanted

    def with_filters(
        self, layer: Layer, filters: Array, bias: Array | None, *merged: Layer
    ) -> Layer:
        """The layer with other weights, which also stand for those of the `merged` layers."""
        name = layer.name if layer.name.endswith(MARK) else self.fresh(layer.name + MARK)
        sources = tuple(x for old in (layer, *merged) for x in old.made_from or [old.name])
        arrays = {"weight": filters.astype(np.float32).ravel()}
        layer = replace(layer, name=name, arrays=arrays, made_from=sources, folded_factors=())
        layer = layer.with_params(num_output=len(filters), weight_data_size=filters.size)
        if bias is None:
            return layer.with_params(bias_term=0)
        return w.with_bias(layer, bias.astype(np.float32))


def bias_of(layer: Layer) -> Array:
    return layer.arrays.get("bias", np.zeros(w.outputs(layer), np.float32))


def _producers_first(layers: Sequence[Layer]) -> list[Layer]:
    """The layers, as nearly in their order as their inputs allow."""
    missing, readers = [len(set(layer.inputs)) for layer in layers], defaultdict(list)
    for index, layer in enumerate(layers):
        for blob in set(layer.inputs):
            readers[blob].append(index)
    ready, ordered = [index for index, count in enumerate(missing) if not count], []
    while ready:
        ordered.append(layer := layers[heapq.heappop(ready)])
        for index in (x for blob in layer.outputs for x in readers[blob]):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    return ordered
