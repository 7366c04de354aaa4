"""Moves a 1 x 1 convolution in front of a resizing, where the image has fewer pixels.

If the resized image is one part of a `Concat`, the weights for that part move, and a sum follows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Layer, new_layer
from .._ncnn.layers import activation_layers
from .wiring import MARK, Rewrite, Wiring


def convolve_before_upsampling(resizing: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    if resizing.type != "Interp" or len(resizing.inputs) > 1:
        return
    reader = wiring.only_reader(resizing.outputs[0])
    if (
        not reader
        or not wiring.is_image(resizing.inputs[0])
        or "c" in str(resizing.get("size_expr"))
    ):
        return
    if wiring.is_one_by_one(reader):
        yield _whole(resizing, reader, wiring)
    elif reader.type == "Concat" and reader.integer("axis") == 0 and len(reader.inputs) > 1:
        convolution = wiring.only_reader(reader.outputs[0])
        if convolution and wiring.is_one_by_one(convolution):
            yield _one_part(resizing, reader, convolution, wiring)


def _whole(resizing: Layer, convolution: Layer, wiring: Wiring) -> Rewrite:
    """The weights of an interpolation add up to one, so a bias passes through it."""
    small = wiring.fresh(f"{convolution.name}+small")
    moved = wiring.with_filters(convolution, w.filters(convolution), convolution.arrays.get("bias"))
    moved = replace(moved, inputs=resizing.inputs, outputs=(small,))
    last = [replace(resizing, inputs=(small,), outputs=convolution.outputs)]
    shapes = {small: wiring.with_channels(resizing.inputs[0], w.outputs(moved))}
    if resizing.choice("resize_type") != "nearest":
        moved, last = w.with_activation(moved, "none"), _activated(last[0], convolution, wiring)
        shapes[last[0].outputs[0]] = wiring.shapes[convolution.outputs[0]]
    return Rewrite([resizing, convolution], [moved, *last], shapes)


def _one_part(resizing: Layer, concat: Layer, convolution: Layer, wiring: Wiring) -> Rewrite:
    counts = [wiring.shapes[blob][1] for blob in concat.inputs]
    is_resized = np.repeat([blob == resizing.outputs[0] for blob in concat.inputs], counts)
    small, large, rest, joined = (
        wiring.fresh(f"{convolution.name}+{x}") for x in ("small", "large", "rest", "joined")
    )
    linear, filters = w.with_activation(convolution, "none"), w.filters(convolution)
    moved = wiring.with_filters(linear, filters[:, is_resized], None)
    moved = replace(
        moved, name=wiring.fresh(small + MARK), inputs=resizing.inputs, outputs=(small,)
    )
    others = tuple(blob for blob in concat.inputs if blob != resizing.outputs[0])
    joins = [replace(concat, inputs=others, outputs=(joined,))] if len(others) > 1 else []
    stays = wiring.with_filters(linear, filters[:, ~is_resized], linear.arrays.get("bias"))
    stays = replace(stays, inputs=(joined,) if joins else others, outputs=(rest,))
    name = wiring.fresh(f"{convolution.name}+sum")
    total = new_layer("BinaryOp", name, (rest, large), convolution.outputs, op_type="add")
    last = _activated(total, convolution, wiring)
    shapes = dict.fromkeys((large, rest, last[0].outputs[0]), wiring.shapes[convolution.outputs[0]])
    shapes[small] = wiring.with_channels(resizing.inputs[0], len(filters))
    shapes[joined] = wiring.with_channels(concat.outputs[0], int((~is_resized).sum()))
    resized = replace(resizing, inputs=(small,), outputs=(large,))
    return Rewrite([resizing, concat, convolution], [moved, resized, *joins, stays, *last], shapes)


def _activated(layer: Layer, convolution: Layer, wiring: Wiring) -> list[Layer]:
    """The layer, and after it the activation that was fused into the convolution."""
    for activation in activation_layers(convolution):
        linear = (wiring.fresh(f"{convolution.name}+linear"),)
        after = replace(activation, inputs=linear, outputs=layer.outputs)
        return [replace(layer, outputs=linear), after]
    return [layer]
