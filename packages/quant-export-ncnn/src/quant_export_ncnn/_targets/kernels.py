"""Which kernel ncnn takes for a layer with weights, and how much of each kind of work that does.

A term is a kind of work and its amount. benchmarks/fit_costs.py finds what each kind costs.
"""

import math
from collections.abc import Iterator

from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .._ncnn.int8 import has_int8_output, is_int8
from .._ncnn.schema import WINOGRAD, Sizes
from .target import Target

Terms = Iterator[tuple[str, float]]
_STEMS = (3, 3, 1, 1), (3, 3, 2, 2), (7, 7, 2, 2)  # Kernels and strides.
_CHEAP_ACTIVATIONS = ("relu", "leaky_relu", "clip")


def lanes(count: int) -> str:
    """How many channels ncnn can pack into one vector."""
    return f"by {8 if count % 8 == 0 else 4 if count % 4 == 0 else 1}"


def _precision(layer: Layer) -> str:
    return "int8" if is_int8(layer) else "float"


def has_fast_depthwise(layer: Layer, target: Target) -> bool:
    is_plain = w.dilations(layer) == (1, 1) and w.strides(layer) in ((1, 1), (2, 2))
    is_packed = w.outputs(layer) % (8 if is_int8(layer) else 4) == 0
    if not is_int8(layer):
        return is_plain and w.kernel(layer) in ((3, 3), (5, 5))[: 1 + is_packed]
    is_simple = w.activation(layer)[0] in ("none", "relu") and (target.is_arm or not is_packed)
    return is_plain and w.kernel(layer) == (3, 3) and is_simple


def _winograd_tile(layer: Layer, inputs: int, outputs: int, target: Target) -> int:
    """The side of the outputs that one tile gives, or 0 without Winograd."""
    if not w.may_use_winograd(layer) or w.goes_without(layer, WINOGRAD):
        return 0
    few, many = sorted((inputs, outputs))
    if not target.is_arm:
        return 0 if many <= 8 else 6 if many <= 32 and not is_int8(layer) else 4
    if is_int8(layer):
        return 4 * (target.has_int8_winograd and few >= 8)
    least = 16 if target.has_fp16 else 8
    return 0 if many < least else 6 if many <= 128 else 4 if few >= least else 2


def _direct(layer: Layer, inputs: int, outputs: int, target: Target) -> str:
    """The kind of kernel, for a float layer that takes neither Winograd nor im2col."""
    form = (*w.kernel(layer), *w.strides(layer)) if w.dilations(layer) == (1, 1) else ()
    is_narrow, pack = max(inputs, outputs) <= 16, 8 if target.has_fp16 else 4
    if inputs % 4 and not outputs % 4 and form in _STEMS and (target.is_arm or is_narrow):
        return "float stem"
    if target.is_arm and not (inputs % pack or outputs % pack):
        is_small = inputs < 64 or outputs < 128 if target.has_fp16 else outputs < 32
        if form == (5, 5, 1, 1) or (form == (3, 3, 2, 2) and is_small):
            return "float unrolled"
    return f"float direct, inputs {'unpacked' if inputs % 4 else 'packed'}" if is_narrow else ""


def convolution(layer: Layer, given: Sizes, made: Sizes, takes_int8: bool, target: Target) -> Terms:
    """The shapes are of three axes."""
    precision, size = _precision(layer), math.prod(made)
    if is_int8(layer) and not takes_int8:
        yield f"rounding {lanes(given[0])}", math.prod(given)
    if w.is_padded(layer):
        yield f"{precision} padding {lanes(given[0])}", math.prod(given)
        yield f"{precision} padding, rows {lanes(given[0])}", given[0] * given[1]
    if (kind := w.activation(layer)[0]) != "none":
        yield f"{precision} fused {'clip' if kind in _CHEAP_ACTIVATIONS else f'curve {kind}'}", size
    output = "requantizing" if has_int8_output(layer) else f"{precision} output"
    if not w.is_depthwise(layer):
        yield f"{output} {lanes(made[0])}", size
        yield from _dense(layer, made, target)
        return
    taps, is_fast = math.prod(w.kernel(layer)), has_fast_depthwise(layer, target)
    name = f"{precision} depthwise{f' {taps}' if is_fast else ''} {lanes(made[0])}"
    yield f"{name}, products", size * taps
    yield f"{name}, {f'stride {w.strides(layer)[0]}' if is_fast else 'outputs'}", size
    yield f"{name}, rows", made[0] * made[1]
    yield f"depthwise {output}", size * is_fast


def _dense(layer: Layer, made: Sizes, target: Target) -> Terms:
    precision, groups, (_, height, width) = _precision(layer), w.groups(layer), made
    inputs, outputs, pixels = w.inputs_per_group(layer), made[0] // groups, height * width
    taps = math.prod(w.kernel(layer))
    yield f"{precision} convolutions", groups
    if tile := _winograd_tile(layer, inputs, outputs, target):
        tiles, name = -(-height // tile) * -(-width // tile), f"{precision} Winograd"
        points = groups * (tile + 2) ** 2
        yield from _product(name, points, outputs, inputs, tiles)
        yield f"{name} {tile}, inputs {lanes(inputs)}", points * tiles * inputs
        yield f"{name} {tile}, outputs {lanes(outputs)}", points * tiles * outputs
    elif not is_int8(layer) and taps > 1 and (name := _direct(layer, inputs, outputs, target)):
        yield f"{name}, outputs {lanes(outputs)}", groups * outputs * inputs * taps * pixels
    else:
        yield from _product(f"{precision} im2col", groups, outputs, inputs * taps, pixels)
        form = "1x1" if taps == 1 and w.strides(layer) == (1, 1) else "windows"
        yield f"{precision} im2col, {form} {lanes(inputs)}", groups * inputs * taps * pixels


def _product(name: str, count: int, rows: int, depth: int, columns: int) -> Terms:
    """The work of `count` matrix products. Kernels are slower on what is left of their blocks."""
    if columns == 1 and name.endswith("im2col"):
        yield f"{name}, one column", count * rows * depth
        return
    width = 8 if name.startswith("int8") else 12
    odd_rows, odd_columns = (rows % 8).bit_count(), (columns % width).bit_count()
    yield f"{name}, products", count * (rows - rows % 8) * depth * columns
    yield f"{name}, odd rows", count * odd_rows * depth * columns
    yield f"{name}, odd columns", count * rows * depth * odd_columns
    yield f"{name}, odd depth", count * rows * (depth % 4) * columns
    yield f"{name}, weights", count * rows * depth


def matrix_product(precision: str, count: int, rows: int, depth: int, columns: int) -> Terms:
    name = f"{precision} Gemm"
    yield from _product(name, count, columns, depth, rows)
    yield f"{name}, inputs {lanes(rows)}", count * rows * depth
    yield f"{name}, outputs {lanes(rows)}", count * rows * columns
    yield f"{name}s", count


def other_weighted(layer: Layer, given: Sizes, made: Sizes) -> Terms:
    precision, weights, size = _precision(layer), w.weight_count(layer), math.prod(made)
    if layer.type == "InnerProduct" or layer.type in w.RECURRENT:
        steps = made[0] if len(made) > 1 else 1
        weights = layer.integer("weight_data_size") if layer.type == "InnerProduct" else weights
        yield f"{precision} InnerProduct", weights * steps
        yield f"{precision} InnerProduct, outputs", size
    elif layer.type in ("Gemm", "MatMul"):
        rows, columns = (1, *made)[-2:]
        depth = layer.integer("k") if layer.type == "Gemm" and layer.integer("k") else given[-1]
        yield from matrix_product(precision, size // (rows * columns), rows, depth, columns)
        if layer.type == "MatMul":
            yield "MatMul, second inputs", size // rows * depth
    elif layer.type in ("MultiHeadAttention", "SDPA"):
        tokens, width = (1, *given)[-2:]
        heads = layer.integer("num_heads") if layer.type != "SDPA" else math.prod(given[:-2])
        if layer.type != "SDPA":
            yield from matrix_product(precision, 4, tokens, width, layer.integer("embed_dim"))
            width = layer.integer("embed_dim") // heads
        yield from matrix_product(precision, heads, tokens, width, tokens)
        yield from matrix_product(precision, heads, tokens, tokens, width)
        yield "Softmax, last axis, packed", heads * tokens**2
    elif layer.type == "Embed":
        yield "other", size
    else:
        pixels = math.prod((given if layer.type.startswith("Deconv") else made)[1:])
        yield "float direct, inputs packed, outputs by 8", weights * pixels
