"""The keys and values that a decoder's `SDPA` layers keep from one step to the next.

ncnn lays its own caches out for the CPU's kernels, so they can only be handed back to it. The plain
form of such a model computes the same, and takes and gives caches as ONNX has them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from .._support.text import read_text
from .graph import Layer, new_layer
from .param import format_param, parse_param
from .schema import NARROW_FLOATS, VULKAN


def has_own_cache(layer: Layer) -> bool:
    return layer.type == "SDPA" and bool(layer.integer("kv_cache"))


def own_caches(layers: Iterable[Layer]) -> Iterator[tuple[str, str]]:
    """The blob that each cache is taken from, and the one that it is given in."""
    for layer in filter(has_own_cache, layers):
        yield from zip(layer.inputs[-2:], layer.outputs[1:], strict=True)


def appending(name: str, past: str, new: str, whole: str, axis: int) -> list[Layer]:
    """The layers that join two blobs, of which the first may be empty.

    ncnn neither narrows nor packs an empty blob, and `Concat` needs both alike. So it stays in
    float32, and the first axis must have size 1 unless it is the one that grows.
    """
    wide = f"{name}+float32"
    return [
        new_layer("Squeeze", wide, [new], [wide]),
        new_layer(
            "Concat", name, [past, wide], [whole], axis=axis, featmask=NARROW_FLOATS | VULKAN
        ),
    ]


def plain_param(param: Path) -> str | None:
    """The text of the plain form, for the same .bin. None if the model has no caches."""
    if b"SDPA" not in param.read_bytes():
        return None
    layers = parse_param(read_text(param))
    if not any(map(has_own_cache, layers)):
        return None
    return format_param([x for layer in layers for x in _plain(layer)])


def _plain(layer: Layer) -> Iterator[Layer]:
    if not has_own_cache(layer):
        yield layer
        return
    inputs = list(layer.inputs[:-2])
    for index, (past, present) in enumerate(own_caches([layer]), 1):
        new, joined, read, whole = (f"{present}+{x}" for x in ("new", "joined", "read", "whole"))
        yield new_layer("Reshape", new, [inputs[index]], [new], shape_expr="0w,0h,0c,1")
        yield from appending(joined, past, new, joined, axis=2)
        yield new_layer("Split", read, [joined], [read, present])
        yield new_layer("Reshape", whole, [read], [whole], shape_expr="0w,0h,0d")
        inputs[index] = whole
    if layer.integer("featmask") & NARROW_FLOATS:  # It would read fp16 as float32.
        for index in (1, 2):
            yield new_layer("Squeeze", wide := f"{inputs[index]}+float32", [inputs[index]], [wide])
            inputs[index] = wide
    yield replace(layer, inputs=tuple(inputs), outputs=layer.outputs[:1]).without_params("kv_cache")
