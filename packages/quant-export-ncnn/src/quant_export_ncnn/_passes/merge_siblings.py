"""Writes convolutions that read one blob through the same window as one, and a `Slice` after it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Layer, new_layer
from .._ncnn.layers import activation_layers
from .._ncnn.schema import EQUAL_SHARE
from .wiring import Rewrite, Wiring, bias_of


def merge_siblings(layer: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    if not wiring.is_dense(layer):
        return
    dense = filter(wiring.is_dense, wiring.readers[layer.inputs[0]])
    siblings = [x for x in dense if _window(x) == _window(layer)]
    if len(siblings) < 2 or siblings[0] is not layer:
        return
    filters, bias = (np.concatenate([*map(part, siblings)]) for part in (w.filters, bias_of))
    whole = wiring.fresh(f"{layer.name}+siblings")
    merged = replace(wiring.with_filters(layer, filters, bias, *siblings[1:]), outputs=(whole,))
    shapes = {whole: wiring.with_channels(layer.outputs[0], len(filters))}
    parts, after = [x.outputs[0] for x in siblings], list[Layer]()
    if len({w.activation(x) for x in siblings}) > 1:
        merged = w.with_activation(merged, "none")
        for index, sibling in enumerate(siblings):
            for activation in activation_layers(sibling):
                parts[index] = wiring.fresh(f"{sibling.name}+linear")
                shapes[parts[index]] = wiring.shapes[sibling.outputs[0]]
                after.append(replace(activation, inputs=(parts[index],), outputs=sibling.outputs))
    sizes = *map(w.outputs, siblings[:-1]), EQUAL_SHARE
    cut = new_layer("Slice", wiring.fresh(f"{whole}+slice"), [whole], parts, slices=sizes, axis=0)
    yield Rewrite(siblings, [merged, cut, *after], shapes)


def _window(layer: Layer) -> object:
    return w.kernel(layer), w.strides(layer), w.dilations(layer), w.pads(layer)
