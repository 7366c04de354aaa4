"""Rewrites that change nothing on x86, and keep a model right on other devices and releases."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from . import weighted as w
from .builder import BINARY, SIZE_KEYS, Sizes
from .graph import MOVING, Graph, Layer, chain, helper, tidy
from .int8 import has_int8_output, is_int8
from .layers import by_channel, passes_int8

FP16_MAX = 65504.0
_FP16_STEP = 2.0**15
_EXPRESSIONS = {"Reshape": (6, 12, 13), "Interp": (9,)}


def portable(graph: Graph) -> Graph:
    """For a float graph."""
    indices = {name for x in graph if x.type == "Embed" for name in _movers(graph, x.inputs[0])}
    return Graph(
        # In fp16, and on the GPU, their integers would be taken for floats and rounded.
        w.without(part, w.NARROW_FLOATS | w.VULKAN) if layer.name in indices else part
        for layer in graph
        for part in _portable(layer)
    )


def _movers(graph: Graph, blob: str) -> Iterator[str]:
    while (layer := graph.producer[blob]).type in {*MOVING, "Noop"}:
        yield layer.name
        blob = layer.inputs[0]


def _portable(layer: Layer) -> Iterator[Layer]:
    if layer.type == "Scale" and "scale" in layer.arrays:
        factors = layer.arrays["scale"]
        made = by_channel(layer.name, factors, layer.arrays.get("bias", 0 * factors))
        return chain(layer, [made])
    if layer.type == "ExpandDims" and len(axes := layer.numbers(3)) > 1 and min(axes) >= 0:
        # Old releases put several new axes in other places.
        parts = (helper(layer, layer.type, f"axis{x:.0f}", {3: (int(x),)}) for x in sorted(axes))
        return chain(layer, list(parts))
    is_product = layer.type == "BinaryOp" and layer.integer(0) == BINARY["mul"]
    if is_product and layer.integer(1) and (factor := layer.number(2)) < -FP16_MAX:
        # A mask. In fp16 its factor is infinite, and zero times that is NaN.
        count = math.ceil(math.log(-factor / FP16_MAX, _FP16_STEP))
        step = {0: BINARY["mul"], 1: 1, 2: _FP16_STEP}
        steps = [helper(layer, "BinaryOp", f"grow{index}", step) for index in range(count)]
        return chain(layer, [layer.with_params({2: factor / _FP16_STEP**count}), *steps])
    return iter([layer])


def with_literal_sizes(
    graph: Graph, shapes: Mapping[str, Sizes], outputs: Collection[str], is_fixed: bool
) -> Graph:
    """In place of expressions, which only recent releases read. `shapes` start with the batch."""
    if any(shape[0] > 1 for shape in shapes.values()):
        return graph

    def literal(layer: Layer) -> Layer:
        keys, sizes = _EXPRESSIONS[layer.type], shapes[layer.outputs[0]][1:]
        text = str(layer.params.get(keys[0], ""))
        varies = re.search(r"\d[whdc]|-1", text) or not text
        if layer.params.keys().isdisjoint(keys) or (varies and not is_fixed):
            return layer
        kept = {k: x for k, x in layer.params.items() if k not in keys}
        if layer.type == "Interp":
            params = kept | {3: sizes[-2], 4: sizes[-1]}
        else:
            params = {k: x for k, x in kept.items() if k not in SIZE_KEYS[4]}
            params |= dict(zip(SIZE_KEYS[len(sizes)], sizes, strict=True))
        return replace(layer, inputs=layer.inputs[:1], params=params)

    layers = [literal(x) if x.type in _EXPRESSIONS else x for x in graph]
    is_same = all(new is old for new, old in zip(layers, graph, strict=True))
    return graph if is_same else tidy(layers, outputs)


def with_softmax_on_three_axes(graph: Graph, shapes: Mapping[str, Sizes]) -> Graph:
    """For a model of one size. Old releases leave a blob of four axes as it is."""

    def parts(layer: Layer) -> Iterator[Layer]:
        sizes, axis = shapes[layer.inputs[0]][1:], layer.integer(0) % 4
        # The first axis stays where it can, since ncnn packs along it.
        merged = (2, 2, 0, 1)[axis]
        three = (*sizes[:merged], sizes[merged] * sizes[merged + 1], *sizes[merged + 2 :])
        before, after = (dict(zip(SIZE_KEYS[len(x)], x, strict=True)) for x in (three, sizes))
        softmax = layer.with_params({0: axis - (axis > merged)})
        ends = helper(layer, "Reshape", "merge", before), helper(layer, "Reshape", "part", after)
        return chain(layer, [ends[0], softmax, ends[1]])

    found = {
        x.name: parts(x) for x in graph if x.type == "Softmax" and len(shapes[x.inputs[0]]) == 5
    }
    return graph.with_replaced(found) if found else graph


def with_int8_kept_on_the_cpu(graph: Graph) -> Graph:
    """Vulkan hands a layer with a pad value to the CPU, which cannot hand int8 back.

    And its int8 Gemm crashes.
    """
    on_cpu, layers = set[str](), []
    for layer in graph:
        follows = not on_cpu.isdisjoint(layer.inputs)
        pads = has_int8_output(layer) and layer.number(w.PAD_VALUE)
        if pads or (follows and (has_int8_output(layer) or passes_int8(layer))):
            on_cpu.update(layer.outputs)
        leaves = follows or (layer.type == "Gemm" and is_int8(layer))
        layers.append(w.without(layer, w.VULKAN) if leaves else layer)
    return Graph(layers)
