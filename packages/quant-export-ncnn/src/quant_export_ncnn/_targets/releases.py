"""The oldest ncnn that runs a graph. An older one may load it, and give garbage without a word.

releases.json has the forms of layers that some release gets wrong. benchmarks/layer_releases.py
writes it, from runs of each form at each rank in each release.
"""

import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib import resources
from typing import NamedTuple

from .._ncnn.graph import Graph, Layer
from .._ncnn.layout import block_size
from .._ncnn.schema import PARAMS, Sizes
from .._options import OLDEST_NCNN

INT8, COMPUTED_SIZES, BATCH = "int8", "computed sizes", "a batch axis"
OWN_CACHE, BLOCKS = "kv_cache=1", "blocks of weights"
# The params whose value selects other code in ncnn.
_MODES = (
    *("op_type", "operation", "order_type", "resize_type", "mode", "pooling_type"),
    *("pad_mode", "sample_type", "padding_mode", "direction", "reverse", "with_scalar"),
    *("global_pooling", "adaptive_pooling", "keepdims", "dynamic_weight", "attn_mask", "kv_cache"),
)
_EXPRESSIONS = ("shape_expr", "starts_expr", "size_expr")


class Entry(NamedTuple):
    """The first release that is right for the layers of a type that have all of these traits.

    Attributes:
        ranks: Those of the layer's input that it holds for. If there are none, it holds for all.
    """

    type: str
    traits: list[str]
    ranks: list[int]
    release: int


# One run of one layer cannot show these: earlier caches have another form and are copied each step.
_FROM_THE_SOURCE = Entry("SDPA", [OWN_CACHE], [], 20261020), Entry("Gemm", [BLOCKS], [], 20261020)


class Need(NamedTuple):
    """A release, and the layer that needs it."""

    release: int
    layer: str
    entry: Entry

    @property
    def is_for_sizes(self) -> bool:
        """Whether a model of one fixed size may do without it."""
        return COMPUTED_SIZES in self.entry.traits or self.entry.ranks == [4]

    def __str__(self) -> str:
        kind, traits, ranks, _ = self.entry
        details = f", with {' and '.join(traits)}" if traits else ""
        axes = f", on {' or '.join(map(str, ranks))} axes" if ranks else ""
        return f"the layer {self.layer!r} is of the type {kind}{details}{axes}"


@functools.cache
def table() -> list[Entry]:
    text = resources.files(__package__).joinpath("releases.json").read_bytes()
    return [*(Entry(*row) for row in json.loads(text)), *_FROM_THE_SOURCE]


def traits_of(layer: Layer) -> Iterator[str]:
    """What sets the layer's form apart from others of its type."""
    stated = {name: layer.get(name) for name in PARAMS.get(layer.type, ()) if layer.has(name)}
    for name in _MODES:
        if name in stated and stated[name] != PARAMS[layer.type][name].default:
            yield f"{name}={stated[name]}"
    if "axis" in PARAMS.get(layer.type, ()):
        yield f"axis={layer.get('axis')}"
    if stated.get("int8_scale_term"):
        yield INT8
    if block_size(layer):
        yield BLOCKS
    if text := next(filter(None, map(stated.get, _EXPRESSIONS)), ""):
        yield COMPUTED_SIZES
    if (
        layer.type == "Crop"
        and text
        and not all("," in x for x in stated.values() if isinstance(x, str))
    ):
        yield "a text without a comma"  # Old releases read on past its closing quote.
    if {"input_batch_axis", "output_batch_axis"} & stated.keys() or re.search(r"\dn", str(text)):
        yield BATCH
    if len(axes := layer.numbers("axes") if "axes" in stated else ()) > 1:
        yield "several axes"
    if min(axes, default=0) < 0 or "-" in str(stated.get("axes_expr", "")):
        yield "a negative axis"
    if layer.type == "MultiHeadAttention":
        width = layer.integer("embed_dim")
        usual = (width / layer.integer("num_heads")) ** -0.5
        if abs((layer.number("scale") or usual) / usual - 1) > 1e-4:
            yield "a scale of its own"
        if layer.integer("weight_data_size") != width**2:
            yield "a width of its own"


def latest_entry(
    entries: Iterable[Entry], kind: str, traits: Collection[str], rank: int | None
) -> Entry:
    """The entry that decides for a form. An unknown rank meets only those that hold for all."""
    found = (
        x
        for x in entries
        if x.type == kind and set(x.traits) <= set(traits) and (rank in x.ranks or not x.ranks)
    )
    return max(found, key=lambda x: x.release, default=Entry(kind, [], [], OLDEST_NCNN))


def first_release(kind: str, *traits: str, rank: int | None = None) -> int:
    """The oldest release that runs a layer of this type with these traits."""
    return latest_entry(table(), kind, traits, rank).release


def greatest_need(graph: Graph, shapes: Mapping[str, Sizes] | None = None) -> Need | None:
    """The newest release that a layer needs, or None if the oldest that we test will do.

    `shapes` are by blob, with the batch first.
    """
    needs, shapes = [], shapes or {}
    for layer in graph:
        ranks = (len(shapes[x]) - 1 for x in (*layer.inputs[:1], *layer.outputs) if x in shapes)
        entry = latest_entry(table(), layer.type, [*traits_of(layer)], next(ranks, None))
        if entry.release > OLDEST_NCNN:
            needs.append(Need(entry.release, layer.name, entry))
    return max(needs, key=lambda need: need.release, default=None)
