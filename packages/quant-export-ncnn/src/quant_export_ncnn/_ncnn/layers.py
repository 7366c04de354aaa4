"""Builders and named params for the layers without trained weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import weighted as w
from .builder import BINARY, INTERPOLATIONS, SIZE_KEYS
from .graph import MOVING, Array, Graph, Layer
from .param import FLOAT_MAX

_SHAPE_HINTS = 30
# Their outputs are some of their inputs, or averages of them.
_SIGN_KEEPING = MOVING | {"Concat", "ShuffleChannel", "PixelShuffle", "Reorg", "Pooling"}


def passes_int8(layer: Layer) -> bool:
    """Whether the layer takes an int8 blob and gives the same integers."""
    if layer.type == "Padding":
        # Only the sides, and with no value but zero, which int8 padding would leave unscaled.
        return not any(layer.params.get(key) for key in (5, 6, 7, 8))
    return layer.type in ("Split", "Flatten")


def rectifies(layer: Layer) -> bool:
    """Whether the output is at least 0 whatever the input."""
    if layer.type in w.STATIC_INT8:
        kind = layer.integer(w.ACTIVATION)
        if kind == w.CLIP:
            return min(layer.numbers(w.ACTIVATION_ARGUMENTS)) >= 0
        return kind in (w.RELU, w.SIGMOID)
    if layer.type == "Clip":
        return min(layer.number(0, -1.0), layer.number(1)) >= 0
    return layer.type == "Sigmoid" or (layer.type == "ReLU" and not layer.number(0))


def keeps_sign(layer: Layer) -> bool:
    if layer.type == "Interp":
        return layer.integer(0) in (1, 2)  # Nearest and bilinear. Bicubic overshoots.
    return layer.type in _SIGN_KEEPING or passes_int8(layer)


def is_division(layer: Layer) -> bool:
    """Of one blob by another."""
    return layer.type == "BinaryOp" and len(layer.inputs) == 2 and layer.integer(0) == BINARY["div"]


def stated_sizes(source: Layer) -> list[int | None]:
    """What an `Input` says of its shape, outermost first, with None for any size."""
    stated = {key: size for key in SIZE_KEYS[4] if (size := source.integer(key)) > 0}
    keys = next(keys for keys in ((), *SIZE_KEYS.values()) if stated.keys() <= set(keys))
    return [stated.get(key) for key in keys]


def constant_sizes(constant: Layer) -> list[int]:
    return [size for key in SIZE_KEYS[4] if (size := constant.integer(key))] or [1]


def with_stated_sizes(source: Layer, sizes: Sequence[int]) -> Layer:
    return source.with_params(dict(zip(SIZE_KEYS.get(len(sizes), ()), sizes, strict=False)))


def without_shape_hints(layer: Layer) -> Layer:
    """They hold for one size and one graph, and ncnn would believe them."""
    return replace(layer, params={k: x for k, x in layer.params.items() if k != _SHAPE_HINTS})


def scale_channels(name: str, blob: str, factors: Array, offsets: Array) -> list[Layer]:
    """From `blob` to ``<name>_scaled``, with a factor and an offset for each channel."""
    layer = by_channel(f"{name}_gain", factors, offsets)
    return [replace(layer, inputs=(blob,), outputs=(f"{name}_scaled",))]


def by_channel(name: str, factors: Array, offsets: Array) -> Layer:
    """Not a `Scale`, which gives garbage on ARM with fp16 in the releases of 2024."""
    arrays = {"gamma": factors, "mean": 0 * factors, "variance": 0 * factors + 1, "beta": offsets}
    return Layer("BatchNorm", name, (), (), {0: len(factors)}, arrays)


def upper_limit(layer: Layer) -> float | None:
    """If it clips its output to between zero and that."""
    limits: tuple[float, ...] = (
        (layer.number(0, -1.0), layer.number(1, FLOAT_MAX)) if layer.type == "Clip" else ()
    )
    if layer.type in w.STATIC_INT8 and w.activation(layer)[0] == w.CLIP:
        limits = w.activation(layer)[1]
    return limits[1] if limits and limits[0] == 0 else None


def without_upper_limit(layer: Layer) -> Layer:
    is_fused = layer.type in w.STATIC_INT8
    return w.with_activation(layer, w.RELU) if is_fused else replace(layer, type="ReLU", params={})


def may_be_callers_memory(graph: Graph, blob: str) -> bool:
    """Whether it is an input, or could be a view of one."""
    while (layer := graph.producer[blob]).type in MOVING:
        blob = layer.inputs[0]
    return layer.type == "Input"


def copy_of(name: str, blob: str) -> Layer:
    """From `blob` to `name`, in memory of its own."""
    return Layer("Concat", name, (blob,), (name,), {0: 0})


def scale_columns(name: str, blob: str, factors: Array, offset: float) -> list[Layer]:
    """The same for the columns of a matrix, with one offset for all."""
    data, end = f"{name}_gains", (f"{name}_scaled",)
    product = (f"{name}_product",) if offset else end
    layers = [
        # As one row. A vector would be matched with the rows whenever there are as many.
        Layer("MemoryData", data, (), (data,), {0: len(factors), 1: 1}, {"data": factors}),
        Layer("BinaryOp", f"{name}_gain", (blob, data), product, {0: BINARY["mul"]}),
    ]
    shift = Layer("BinaryOp", f"{name}_shift", product, end, {0: BINARY["add"], 1: 1, 2: offset})
    return [*layers, shift] if offset else layers


@dataclass(frozen=True)
class ComputedResize:
    """An `Interp` whose `size` is an expression of the sides of its second input."""

    mode: str
    align_corners: bool
    size: str

    def layer(self, name: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Layer:
        mode, corners = INTERPOLATIONS[self.mode], int(self.align_corners)
        return Layer("Interp", name, inputs, outputs, {0: mode, 6: corners, 9: self.size})
