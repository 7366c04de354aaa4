"""Blobs that convolutions write and read with nothing but sums between, as in linear bottlenecks.

Their channels may be in any basis: the writers take the matrix into their weights, and the readers
its inverse. The model has the same layers afterwards, and computes the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.layers import is_binary
from .._ncnn.schema import Sizes


@dataclass(frozen=True, eq=False)
class Stream:
    """A linear bottleneck: the convolutions that write some blobs, and those that read them.

    Attributes:
        links: The `Split` layers and the sums between the two, in the order of the graph.
    """

    writers: list[Layer]
    links: list[Layer]
    readers: list[Layer]

    @property
    def channels(self) -> int:
        return w.outputs(self.writers[0])

    @property
    def may_shift(self) -> bool:
        """A reader that pads with zeros needs them to stay zeros."""
        return not any(map(w.is_padded, self.readers))

    def summed(self, written: Mapping[str, Array]) -> dict[str, Array]:
        """The value that each blob has, given one for each writer's output."""
        values = {x.outputs[0]: written[x.outputs[0]] for x in self.writers}
        for link in self.links:
            values |= dict.fromkeys(link.outputs, np.sum([values[x] for x in link.inputs], 0))
        return values


def find_streams(graph: Graph, shapes: Mapping[str, Sizes]) -> list[Stream]:
    """The graph's streams. None holds an input or an output of the model."""
    streams, seen = [], set[str]()
    for first in filter(_writes, graph):
        if first.outputs[0] in seen:
            continue
        blobs = _linked(graph, first.outputs[0])
        seen |= blobs
        makers = [x for x in graph if blobs.intersection(x.outputs) and not _links(x)]
        takers = [x for x in graph if blobs.intersection(x.inputs) and not _links(x)]
        is_closed = blobs <= graph.consumer.keys() and len({shapes[x] for x in blobs}) == 1
        has_channels = shapes[first.outputs[0]][1:-2] == (w.outputs(first),)
        # A layer that both reads and writes one stream would make its changes depend on each other.
        is_plain = not {x.name for x in makers}.intersection(x.name for x in takers)
        has_ends = all(map(_writes, makers)) and all(map(_reads, takers))
        if is_closed and has_channels and is_plain and has_ends:
            links = [x for x in graph if _links(x) and x.outputs[0] in blobs]
            streams.append(Stream(makers, links, takers))
    return streams


def with_basis(graph: Graph, stream: Stream, matrix: Array, shifts: Mapping[str, Array]) -> Graph:
    """Each writer gives ``matrix @ (output - shift)``. `shifts` are by the blob that it writes."""
    matrix, now = matrix.astype(np.float64), {layer.name: layer for layer in graph}
    inverse, missing = np.linalg.inv(matrix), stream.summed(shifts)
    changed = {}
    for layer in (now[x.name] for x in stream.writers):
        bias = layer.arrays.get("bias", 0) - shifts[layer.outputs[0]]
        changed[layer.name] = [_with(layer, matrix @ w.filters(layer), matrix @ bias)]
    for layer in (now[x.name] for x in stream.readers):
        filters = w.filters(layer).reshape(w.outputs(layer), stream.channels, -1)
        bias = layer.arrays.get("bias", 0) + filters.sum(2) @ missing[layer.inputs[0]]
        changed[layer.name] = [_with(layer, inverse.T @ filters, bias)]
    return graph.with_replaced(changed)


def _with(layer: Layer, filters: Array, bias: Array) -> Layer:
    layer = layer.with_arrays(weight=filters.astype(np.float32).ravel())
    return w.with_bias(layer, bias.astype(np.float32))


def _linked(graph: Graph, blob: str) -> set[str]:
    blobs, waiting = set[str](), [blob]
    while waiting:
        blobs.add(blob := waiting.pop())
        for layer in (graph.producer[blob], graph.consumer.get(blob)):
            if layer and _links(layer):
                waiting += {*layer.inputs, *layer.outputs} - blobs
    return blobs


def _links(layer: Layer) -> bool:
    is_sum = is_binary(layer, "add") and len(layer.inputs) == 2
    return is_sum or layer.type == "Split"


def _is_dense(layer: Layer) -> bool:
    return layer.type == "Convolution" and "weight" in layer.arrays


def _writes(layer: Layer) -> bool:
    return _is_dense(layer) and not w.has_activation(layer)


def _reads(layer: Layer) -> bool:
    return _is_dense(layer) and not (w.is_padded(layer) and w.pad_value(layer))
