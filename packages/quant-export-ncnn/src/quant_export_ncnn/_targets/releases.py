"""The oldest ncnn that runs a graph. An older one may load it, and give garbage without a word."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import is_int8
from .._ncnn.schema import Sizes
from .._options import OLDEST_NCNN

_TYPES = {
    "RMSNorm": 20240820,
    "Spectrogram": 20241226,
    "InverseSpectrogram": 20241226,
    "Flip": 20250916,
    "SDPA": 20260114,
    "RotaryEmbed": 20260114,
}
INT8_SINCE = {
    **dict.fromkeys(w.RECURRENT, 20240820),
    **dict.fromkeys(("Gemm", "Embed", "MultiHeadAttention"), 20241226),
}
_SIZE_EXPRESSIONS = {"Reshape": "shape_expr", "Crop": "starts_expr", "Interp": "size_expr"}
_LAST_OLD_OPERATION = {"UnaryOp": 19, "BinaryOp": 11}


class Need(NamedTuple):
    release: int
    layer: str
    feature: str

    def __str__(self) -> str:
        return f"the layer {self.layer!r} is {self.feature}"


def _needs(layer: Layer, has_four_axes: bool) -> Iterator[tuple[int, str]]:
    kind = layer.type
    if kind in _TYPES:
        yield _TYPES[kind], f"a {kind}"
    if kind == "Softmax" and has_four_axes:
        yield 20250428, "a Softmax on four axes of computed sizes"
    if kind in INT8_SINCE and is_int8(layer):
        yield INT8_SINCE[kind], f"an int8 {kind}"
    if text := kind in _SIZE_EXPRESSIONS and layer.get(_SIZE_EXPRESSIONS[kind]):
        yield 20250428, f"a {kind} with computed sizes"
    if kind == "Reshape" and (
        layer.has("input_batch_axis", "output_batch_axis")
        or "n" in str(text or "").replace("min", "")
    ):
        yield 20261020, "a Reshape through the batch axis"
    if kind in _LAST_OLD_OPERATION and layer.integer("op_type") > _LAST_OLD_OPERATION[kind]:
        yield 20260526, f"a {kind} of type {layer.integer('op_type')}"
    if kind == "MultiHeadAttention":
        width, heads = layer.integer("embed_dim"), layer.integer("num_heads")
        usual = (width / heads) ** -0.5
        scale = layer.number("scale") or usual
        if abs(scale / usual - 1) > 1e-4 or layer.integer("weight_data_size") != width**2:
            yield 20240820, "attention with a scale or a width of its own"
        if layer.integer("kv_cache"):
            yield 20260114, "attention with a cache"


def greatest_need(graph: Graph, shapes: Mapping[str, Sequence[Sizes]] | None = None) -> Need | None:
    """None if the oldest release that we test will do. `shapes` are as `by_layer` gives them."""
    wide = {name for name, some in (shapes or {}).items() if len(some[0]) == 5}
    needs = (Need(since, x.name, what) for x in graph for since, what in _needs(x, x.name in wide))
    found = (need for need in needs if need.release > OLDEST_NCNN)
    return max(found, key=lambda need: need.release, default=None)
