"""An estimate of the work that ncnn does for a graph, with its conversions between layers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer
from .._ncnn.int8 import has_int8_output, is_int8
from .._ncnn.layers import constant_sizes, is_binary, is_float32, passes_int8
from .._ncnn.schema import SIZE_NAMES, Sizes
from . import kernels
from .kernels import Terms
from .target import TARGETS, Target

# By a layer's name, the shapes of its outputs, with the batch first.
Shapes = Mapping[str, Sequence[Sizes]]
# These take only float32, with one channel to a vector. That is from ncnn's source.
_PLAIN = {
    *("Permute", "Reduction", "Tile", "ExpandDims", "Squeeze", "Embed", "Reorg", "Flip", "Exp"),
    *("Normalize", "GridSample", "CumulativeSum", "Einsum", "Input", "MemoryData"),
}
_UNPACKED = {"MatMul", "SDPA", *w.RECURRENT}
_MOST_GROUPS = 4  # Of a shuffle that keeps its channels packed.
_FREE = {"Input", "Split", "Noop"}
_COSTS_AS = {
    **dict.fromkeys(("Clip", "PReLU", "Dropout", "AbsVal", "HardSigmoid"), "ReLU"),
    **dict.fromkeys(("TanH", "ELU", "SELU", "Erf", "Exp", "Softplus"), "Sigmoid"),
    **dict.fromkeys(("RMSNorm", "GroupNorm", "InstanceNorm"), "LayerNorm"),
    **dict.fromkeys(("Flatten", "Squeeze", "ExpandDims"), "Reshape"),
    **{"Mish": "GELU", "Scale": "BatchNorm", "Eltwise": "BinaryOp", "Reorg": "Permute"},
    **dict.fromkeys(("Slice", "Tile", "Flip"), "Crop"),
}


class _Blob(NamedTuple):
    batch: int
    shape: Sizes
    bits: int = 32
    pack: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def by_layer(graph: Graph, shapes: Mapping[str, Sizes]) -> dict[str, list[Sizes]]:
    """Lowering renames blobs, and keeps the names of layers."""
    return {layer.name: [shapes[blob] for blob in layer.outputs] for layer in graph}


class Work(NamedTuple):
    """The work of a graph's float layers and of its int8 ones, in the target's unit."""

    in_float: float
    in_int8: float

    @property
    def total(self) -> float:
        return self.in_float + self.in_int8


def estimate(graph: Graph, shapes: Shapes, target: Target) -> Work:
    """A graph's work. `shapes` may lack the layers that lowering added."""
    totals = [0.0, 0.0]
    for layer, amount in _by_layer(graph, shapes, target):
        totals[_counts_as_int8(layer)] += amount
    return Work(*totals)


def layer_times(graph: Graph, shapes: Shapes, target: Target) -> Iterator[float]:
    """Each layer's work, weighted to be in proportion to its time on real cores."""
    for layer, amount in _by_layer(graph, shapes, target):
        yield amount * (target.int8_weight if _counts_as_int8(layer) else 1)


def _counts_as_int8(layer: Layer) -> bool:
    return is_int8(layer) or layer.type == "Quantize"


def _by_layer(graph: Graph, shapes: Shapes, target: Target) -> Iterator[tuple[Layer, float]]:
    for layer, terms in work(graph, shapes, target):
        costs = _kernels_of(layer, target).costs
        yield layer, sum(costs.get(kind, costs["other"]) * amount for kind, amount in terms)


def _kernels_of(layer: Layer, target: Target) -> Target:
    """A float32 layer runs the kernels of a CPU that has no fp16."""
    is_wide = target.has_fp16 and is_float32(layer) and not is_int8(layer)
    return TARGETS["armv8"] if is_wide else target


def work(
    graph: Graph, shapes: Shapes, target: Target
) -> Iterator[tuple[Layer, list[tuple[str, float]]]]:
    blobs: dict[str, _Blob] = {}
    for layer in graph:
        given, terms = [], [("layers", 1.0)]
        for before in map(blobs.__getitem__, layer.inputs):
            given.append(after := _as_taken(layer, before, target))
            terms.append((f"cast to {after.bits}", after.size * (after.bits != before.bits)))
            packs = (
                f"repacking {'to' if after.pack == 1 else 'from' if before.pack == 1 else 'not'} 1"
            )
            terms.append((packs, after.size * (after.pack != before.pack)))
        made = [_as_made(layer, given, x, target) for x in _shapes_of(layer, given, shapes)]
        blobs.update(zip(layer.outputs, made, strict=True))
        terms += () if layer.type in _FREE else _terms(layer, given, made, target)
        yield layer, [(kind, amount * made[0].batch) for kind, amount in terms if amount]


def _as_taken(layer: Layer, blob: _Blob, target: Target) -> _Blob:
    if layer.type == "Permute" and not target.is_arm:
        return blob
    # The input of a part of a graph comes as most layers give it.
    is_plain = layer.type in _PLAIN and not layer.name.startswith("from+")
    is_narrow = target.has_fp16 and not is_plain and not is_float32(layer)
    bits = 8 if blob.bits == 8 else 16 if is_narrow else 32
    widths = (8,) if bits == 8 else (8, 4) if bits == 16 or not target.is_arm else (4,)
    packs = not is_plain and layer.type not in _UNPACKED
    if layer.type == "ShuffleChannel":
        groups = layer.integer("group")
        packs = (blob.shape[0] // groups if layer.integer("reverse") else groups) <= _MOST_GROUPS
    pack = next((x for x in widths if packs and blob.shape[0] % x == 0), 1)
    return blob._replace(bits=bits, pack=pack)


def _as_made(layer: Layer, given: Sequence[_Blob], shape: Sizes, target: Target) -> _Blob:
    is_rounded = has_int8_output(layer) or (passes_int8(layer) and given[0].bits == 8)
    is_rounded = is_rounded or layer.type == "Quantize"
    blob = _as_taken(layer, _Blob(shape[0], shape[1:], 8 if is_rounded else 32), target)
    if w.is_depthwise(layer) and is_int8(layer) and not is_rounded:
        return blob if kernels.has_fast_depthwise(layer, target) else blob._replace(bits=32)
    return blob


def _shapes_of(layer: Layer, given: Sequence[_Blob], known: Shapes) -> Sequence[Sizes]:
    is_convolution = (
        layer.type in ("Convolution", "ConvolutionDepthWise") and len(given[0].shape) == 3
    )
    if layer.name in known and not is_convolution:
        return known[layer.name]
    if layer.type == "MemoryData":
        return [(1, *constant_sizes(layer))]
    sizes, count = list(given[0].shape), len(layer.outputs)
    if is_convolution:
        left, right, top, bottom = w.pads(layer)
        axes = zip(
            w.kernel(layer),
            w.dilations(layer),
            w.strides(layer),
            (left + right, top + bottom),
            (2, 1),
            strict=True,
        )
        for kernel, dilation, stride, pads, axis in axes:
            reach = 1 if pads < 0 else (kernel - 1) * dilation + 1 - pads
            sizes[axis] = (sizes[axis] - reach) // stride + 1
        sizes[0] = w.outputs(layer)
    elif layer.type == "Padding":
        sizes[-2] += layer.integer("top") + layer.integer("bottom")
        sizes[-1] += layer.integer("left") + layer.integer("right")
    elif layer.type == "Crop":  # Lowering adds only those that cut columns off.
        sizes[-1] += int(sum(layer.numbers("ends")))
    elif layer.type in ("Slice", "Concat"):
        sizes[0] = sum(x.shape[0] for x in given) // count
    elif layer.type == "Permute":
        sizes.reverse()
    elif layer.type == "Reshape":
        sizes = [size for key in SIZE_NAMES[3] if (size := layer.integer(key))]
        sizes[-1] = given[0].size // math.prod(sizes[:-1])
    return [(given[0].batch, *sizes)] * count


def _terms(layer: Layer, given: Sequence[_Blob], made: Sequence[_Blob], target: Target) -> Terms:
    if layer.type == "MemoryData":
        yield "constants", made[0].size
    elif layer.type in ("Convolution", "ConvolutionDepthWise") and len(given[0].shape) == 3:
        target = _kernels_of(layer, target)
        yield from kernels.convolution(
            layer, given[0].shape, made[0].shape, given[0].bits == 8, target
        )
    elif layer.type == "Quantize":
        yield f"rounding {kernels.lanes(made[0].shape[0])}", made[0].size
    elif layer.type in w.WEIGHTED:
        yield from kernels.other_weighted(layer, given[0].shape, made[0].shape)
    else:
        kind, size = _kind(layer, given, made[0]), sum(x.size for x in made)
        is_packed = min(x.pack for x in (given[0], *made)) > 1
        name = f"{kind}, {'packed' if is_packed else 'unpacked'}"
        if kind in ("global Pooling", "Reduction"):
            size = given[0].size
        elif layer.type == "Pooling":
            size *= math.prod(w.kernel(layer))
        yield name, size
        packs = [min(x.pack for x in side) for side in (given, made)]
        if layer.type in ("Concat", "Slice") and packs[0] != packs[1]:  # They repack within.
            yield f"repacking {'to' if packs[1] < packs[0] else 'from'} 1", size
        yield "channels", made[0].shape[0] / made[0].pack * (len(made[0].shape) > 1)


def _kind(layer: Layer, given: Sequence[_Blob], made: _Blob) -> str:
    kind, first = _COSTS_AS.get(layer.type, layer.type), given[0]
    if kind == "Pooling":
        if layer.integer("global_pooling"):
            return "global Pooling"
        is_small = w.kernel(layer) in ((2, 2), (3, 3)) and w.strides(layer) == (2, 2)
        return (
            "fast Pooling" if is_small and layer.choice("pooling_type") == "max" else "any Pooling"
        )
    if layer.type == "GELU" and layer.integer("fast_gelu"):
        return "Swish"
    if is_binary(layer, "div", "pow"):
        return "slow BinaryOp"
    if kind == "BinaryOp" and len(given) == 1:
        return "ReLU"
    if (
        kind == "Reshape"
        and first.pack == made.pack
        and (made.pack == 1 or made.shape[0] == first.shape[0])
    ):
        return "Reshape in place"
    if kind == "Softmax":
        is_last = layer.integer("axis") % len(made.shape) == len(made.shape) - 1
        return f"Softmax, {'last' if is_last else 'other'} axis"
    if kind == "Permute" and made.shape[-1] == first.shape[-1]:
        return "Permute of rows"
    if kind == "Interp" and layer.choice("resize_type") == "nearest":
        return "nearest Interp"
    return f"int8 {kind}" if first.bits == 8 else kind
