"""The oldest ncnn that runs a graph. An older one may load it, and give garbage without a word."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import is_int8
from .._ncnn.schema import Sizes
from .._options import OLDEST_NCNN

TYPES_SINCE = {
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
    """A release, and the layer that needs it.

    Attributes:
        is_for_sizes: Whether a model of one fixed size would do without it.
    """

    release: int
    layer: str
    feature: str
    is_for_sizes: bool = False

    def __str__(self) -> str:
        return f"the layer {self.layer!r} is {self.feature}"


def _needs(layer: Layer, has_four_axes: bool) -> Iterator[Need]:
    kind, name = layer.type, layer.name
    if kind in TYPES_SINCE:
        yield Need(TYPES_SINCE[kind], name, f"a {kind}")
    if kind == "Softmax" and has_four_axes:
        yield Need(20250428, name, "a Softmax on four axes of computed sizes", is_for_sizes=True)
    if kind in INT8_SINCE and is_int8(layer):
        yield Need(INT8_SINCE[kind], name, f"an int8 {kind}")
    if text := kind in _SIZE_EXPRESSIONS and layer.get(_SIZE_EXPRESSIONS[kind]):
        yield Need(20250428, name, f"a {kind} with computed sizes", is_for_sizes=True)
    if kind == "Reshape" and (
        layer.has("input_batch_axis", "output_batch_axis")
        or "n" in str(text or "").replace("min", "")
    ):
        yield Need(20261020, name, "a Reshape through the batch axis")
    if kind in _LAST_OLD_OPERATION and layer.integer("op_type") > _LAST_OLD_OPERATION[kind]:
        yield Need(20260526, name, f"a {kind} of type {layer.integer('op_type')}")
    if kind == "MultiHeadAttention":
        width, heads = layer.integer("embed_dim"), layer.integer("num_heads")
        usual = (width / heads) ** -0.5
        scale = layer.number("scale") or usual
        if abs(scale / usual - 1) > 1e-4 or layer.integer("weight_data_size") != width**2:
            yield Need(20240820, name, "attention with a scale or a width of its own")
        if layer.integer("kv_cache"):
            yield Need(20260114, name, "attention with a cache")


def greatest_need(graph: Graph, shapes: Mapping[str, Sizes] | None = None) -> Need | None:
    """The newest release that a layer needs, or None if the oldest that we test will do.

    `shapes` are by blob, with the batch first.
    """
    wide = {blob for blob, shape in (shapes or {}).items() if len(shape) == 5}
    needs = (need for x in graph for need in _needs(x, x.outputs[0] in wide))
    found = (need for need in needs if need.release > OLDEST_NCNN)
    return max(found, key=lambda need: need.release, default=None)
