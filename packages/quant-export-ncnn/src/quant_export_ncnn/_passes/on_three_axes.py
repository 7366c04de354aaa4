"""Merges two of four axes around the layers that old releases would skip or get wrong."""

from .._ncnn.graph import Graph, Layer, chain, helper
from .._ncnn.schema import Sizes, size_params
from .._options import OLDEST_NCNN
from .._targets.releases import first_release, traits_of
from .context import Context

_ALONG_AN_AXIS = {"Softmax", "CumulativeSum", "Tile", "GLU"}
_BY_ROW = {"LayerNorm", "RMSNorm"}
# These treat all the values of a channel alike.
_BY_CHANNEL = {"AbsVal", "BNLL", "Dropout", "Erf", "Exp", "InstanceNorm", "Log", "MVN"}
_BY_CHANNEL |= {"Normalize", "Power", "PReLU", "ShuffleChannel", "Softplus", "Threshold"}


def on_three_axes(graph: Graph, context: Context) -> Graph:
    parts = {}
    for layer in (x for x in graph if x.type in _ALONG_AN_AXIS | _BY_ROW | _BY_CHANNEL):
        blobs, traits = (layer.inputs[0], layer.outputs[0]), [*traits_of(layer)]
        given, made = (context.shapes.get(blob, ())[1:] for blob in blobs)
        if len(given) != 4 or len(made) != 4 or context.dynamic_axes.get(blobs[0]):
            continue
        if first_release(layer.type, *traits, rank=4) > OLDEST_NCNN and (
            found := _merged(layer, given)
        ):
            first, changed = found
            three = (*given[:first], given[first] * given[first + 1], *given[first + 2 :])
            steps = [
                helper(layer, "Reshape", "merge", **size_params(three)),
                changed,
                helper(layer, "Reshape", "part", **size_params(made)),
            ]
            parts[layer.name] = chain(layer, steps)
    return graph.with_replaced(parts)


def _merged(layer: Layer, sizes: Sizes) -> tuple[int, Layer] | None:
    """The first of the two axes to merge, and the layer for the result.

    The first axis stays where it can, since ncnn packs along it.
    """
    if layer.type == "Tile" and not layer.has("tiles"):
        return None
    if layer.type in _ALONG_AN_AXIS:
        first = (2, 2, 0, 1)[axis := layer.integer("axis") % 4]
        return first, layer.with_params(axis=axis - 1 if axis > first else axis)
    is_by_plane = layer.type in _BY_ROW and layer.integer("affine_size") == sizes[2] * sizes[3]
    return (2 if is_by_plane else 1), layer
