"""Computes on a vector where the model has an image of one pixel, as in squeeze-and-excite."""

from collections.abc import Iterator
from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .._ncnn.layers import is_binary
from .._ncnn.schema import size_params
from .convolution_as_inner_product import as_inner_product
from .wiring import POINTWISE, Rewrite, Wiring


def keep_vectors(reshape: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    if not _makes_a_pixel(reshape, wiring):
        return
    old, new, shapes = [reshape], list[Layer](), {}
    vector, pixel = reshape.inputs[0], reshape.outputs[0]
    while (reader := wiring.only_reader(pixel)) and (
        reader.type in POINTWISE or wiring.is_one_by_one(reader)
    ):
        pixel, given, vector = reader.outputs[0], vector, wiring.fresh(f"{reader.name}+vector")
        shapes[vector] = wiring.shapes[pixel][:2]
        layer = as_inner_product(reader) if reader.type in w.STATIC_INT8 else reader
        old.append(reader)
        new.append(replace(layer, inputs=(given,), outputs=(vector,)))
    if reader and _takes_a_vector(reader, pixel, wiring):
        inputs = tuple(vector if blob == pixel else blob for blob in reader.inputs)
        yield Rewrite([*old, reader], [*new, replace(reader, inputs=inputs)], shapes)
    elif new:
        last = replace(reshape, inputs=(vector,), outputs=(pixel,))
        yield Rewrite(
            old, [*new, last.with_params(**size_params(wiring.shapes[pixel][1:]))], shapes
        )


def _makes_a_pixel(layer: Layer, wiring: Wiring) -> bool:
    if layer.type != "Reshape" or len(layer.inputs) > 1 or len(wiring.shapes[layer.inputs[0]]) != 2:
        return False
    if layer.has("shape_expr", "input_batch_axis", "output_batch_axis", "d"):
        return False
    return layer.integer("w") == layer.integer("h") == 1 and layer.integer("c") > 1


def _takes_a_vector(layer: Layer, pixel: str, wiring: Wiring) -> bool:
    """ncnn lines a vector up with the channels of an image, if it has their number."""
    if is_binary(layer, "mul", "add") and len(layer.inputs) == 2 and layer.inputs[1] == pixel:
        image = layer.inputs[0]
        return wiring.is_image(image) and wiring.shapes[image][1] == wiring.shapes[pixel][1]
    return layer.type in ("Flatten", "InnerProduct")
