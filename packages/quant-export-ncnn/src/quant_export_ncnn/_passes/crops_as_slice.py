"""Writes the `Crop` layers that share out a blob's channels as one `Slice`.

Each `Crop` at an odd channel unpacks the whole blob, and `Slice` does that once at most.
"""

import itertools

from .._ncnn.graph import Graph, Layer, new_layer, tidy
from .._ncnn.schema import EQUAL_SHARE
from .context import Context
from .patterns import shape_of, source_of


def crops_as_slice(graph: Graph, context: Context) -> Graph:
    by_source: dict[str, list[Layer]] = {}
    for layer in filter(_crops_channels, graph):
        by_source.setdefault(source_of(graph, layer.inputs[0]), []).append(layer)
    parts: dict[str, list[Layer]] = {}
    for source, crops in by_source.items():
        ordered = sorted(crops, key=lambda crop: crop.numbers("starts"))
        starts, ends = ([int(x.numbers(name)[0]) for x in ordered] for name in ("starts", "ends"))
        shape = shape_of(graph, source, context)
        if len(crops) < 2 or not shape or starts != [0, *ends[:-1]] or ends[-1] < shape[0]:
            continue
        if 0 in context.dynamic_axes.get(source, ()):
            continue
        sizes = (*(end - start for start, end in itertools.pairwise(starts)), EQUAL_SHARE)
        first, outputs = crops[0], [crop.outputs[0] for crop in ordered]
        parts |= {crop.name: [] for crop in crops}
        name = min((crop.name for crop in crops), key=len)  # That of the node, if one has it.
        parts[first.name] = [new_layer("Slice", name, first.inputs, outputs, slices=sizes, axis=0)]
    return tidy(graph.with_replaced(parts), context.outputs) if parts else graph


def _crops_channels(layer: Layer) -> bool:
    if layer.type != "Crop" or len(layer.inputs) != 1 or layer.numbers("axes") != (0,):
        return False
    starts, ends = layer.numbers("starts"), layer.numbers("ends")
    return len(starts) == len(ends) == 1 and 0 <= starts[0] < ends[0]
