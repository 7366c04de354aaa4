"""Pads in float where the value is not zero, since an int8 convolution would leave it unscaled."""

from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer
from .context import Context


def separate_pad_values(graph: Graph, _: Context) -> Graph:
    padded = (x for x in graph if x.type in w.STATIC_INT8 and w.pad_value(x))
    return graph.with_replaced({x.name: separate_padding(x) for x in padded if w.pads(x)[0] >= 0})


def separate_padding(layer: Layer) -> list[Layer]:
    """A `Padding`, and the convolution without any."""
    sides = dict(zip(("left", "right", "top", "bottom"), w.pads(layer), strict=True))
    padded = (f"{layer.name}+padded",)
    bare = layer.with_params(**dict.fromkeys(w.PAD_NAMES, 0), pad_value=0.0)
    return [
        new_layer(
            "Padding", f"{layer.name}+pad", layer.inputs, padded, **sides, value=w.pad_value(layer)
        ),
        replace(bare, inputs=padded),
    ]
