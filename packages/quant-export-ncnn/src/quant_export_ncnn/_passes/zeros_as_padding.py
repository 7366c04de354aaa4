"""Writes a `Concat` with constant channels of zeros as a `Padding`, which need not store them."""

from collections.abc import Iterator

from .._ncnn.graph import Layer, new_layer
from .wiring import Rewrite, Wiring


def zeros_as_padding(concat: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    if concat.type != "Concat" or concat.integer("axis") or len(concat.inputs) != 2:
        return
    image, zeros = concat.inputs
    constant = wiring.graph.producer[zeros]
    is_zero = (
        constant.type == "MemoryData" and constant.arrays and not constant.arrays["data"].any()
    )
    if is_zero and wiring.is_image(image) and wiring.only_reader(zeros):
        count = wiring.shapes[zeros][1]
        padding = new_layer("Padding", concat.name, [image], concat.outputs, behind=count)
        yield Rewrite([concat, constant], [padding], {})
