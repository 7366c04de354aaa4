"""The custom layers of ncnn's own examples, as layers that every ncnn has."""

from collections.abc import Iterator

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, chain, helper, new_layer

# `YoloV5Focus` takes the pixels of each 2 x 2 block by columns, and `Reorg` by rows.
_BLOCK_ORDER = (0, 2, 1, 3)


def without_custom_layers(graph: Graph) -> Graph:
    """The graph itself if it has none."""
    parts: dict[str, list[Layer]] = {}
    for focus in graph:
        if focus.type != "YoloV5Focus" or len(focus.inputs + focus.outputs) != 2:
            continue
        reorg = new_layer("Reorg", focus.name, focus.inputs, focus.outputs, stride=2, mode=1)
        reader = graph.consumer.get(focus.outputs[0])
        is_alone = sum(focus.outputs[0] in layer.inputs for layer in graph) == 1
        if reader and is_alone and _can_reorder(reader):
            blocks = w.filters(reader).reshape(w.outputs(reader), len(_BLOCK_ORDER), -1)
            reordered = reader.with_arrays(weight=np.take(blocks, _BLOCK_ORDER, 1).ravel())
            parts |= {focus.name: [reorg], reader.name: [reordered]}
        else:
            parts[focus.name] = list(_between_transpositions(reorg))
    return graph.with_replaced(parts) if parts else graph


def _can_reorder(reader: Layer) -> bool:
    is_convolution = reader.type == "Convolution" and "weight" in reader.arrays
    return is_convolution and w.input_channels(reader) % len(_BLOCK_ORDER) == 0


def _between_transpositions(reorg: Layer) -> Iterator[Layer]:
    before, after = (helper(reorg, "Permute", name, order_type=1) for name in ("columns", "rows"))
    return chain(reorg, [before, reorg, after])
