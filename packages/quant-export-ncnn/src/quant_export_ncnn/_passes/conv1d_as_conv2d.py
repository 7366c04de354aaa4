"""Writes a 1-D convolution as a 2-D one over a single row, which has a static int8 form."""

from collections.abc import Iterator
from dataclasses import replace

from .._ncnn.graph import Graph, Layer, chain, helper
from .context import Context

HEIGHT = (1,)  # The axis that is added before the layer, and taken away after it.
_TYPES = ("Convolution1D", "ConvolutionDepthWise1D")


def conv1d_as_conv2d(graph: Graph, _: Context) -> Graph:
    def parts(layer: Layer) -> Iterator[Layer]:
        squeeze = helper(layer, "Squeeze", "squeeze", axes=HEIGHT)
        return chain(layer, [add_height(layer), as_2d(layer), squeeze])

    found = (x for x in graph if x.type in _TYPES and "weight" in x.arrays)
    return graph.with_replaced({layer.name: parts(layer) for layer in found})


def add_height(layer: Layer) -> Layer:
    return helper(layer, "ExpandDims", "expand", axes=HEIGHT)


def as_2d(layer: Layer) -> Layer:
    vertical = min(layer.integer("pad_left"), 0)  # A negative one stands for a rule.
    return replace(layer, type=layer.type.removesuffix("1D")).with_params(
        kernel_h=1, dilation_h=1, stride_h=1, pad_top=vertical, pad_bottom=vertical
    )
