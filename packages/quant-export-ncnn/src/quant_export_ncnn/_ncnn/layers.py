"""What can be told about a layer from its params, and the small layers that we add."""

from collections.abc import Sequence
from dataclasses import replace

from . import weighted as w
from .graph import MOVING, Array, Graph, Layer, helper, new_layer
from .schema import NARROW_FLOATS, PARAMS, SIZE_NAMES, size_params

# Their outputs are some of their inputs, or averages of them.
_SIGN_KEEPING = MOVING | {"Concat", "ShuffleChannel", "PixelShuffle", "Reorg", "Pooling"}
_ACTIVATIONS = {
    "relu": "ReLU",
    "leaky_relu": "ReLU",
    "clip": "Clip",
    "sigmoid": "Sigmoid",
    "mish": "Mish",
    "hardswish": "HardSwish",
}


def passes_int8(layer: Layer) -> bool:
    """Whether the layer takes an int8 blob and gives the same integers."""
    if layer.type == "Padding":
        # Only the sides, and with no value but zero, which int8 padding would leave unscaled.
        return not any(map(layer.get, ("value", "per_channel_pad_data_size", "front", "behind")))
    return layer.type in ("Split", "Flatten")


def _clip_limits(layer: Layer) -> tuple[float, ...]:
    """The limits of a `Clip`, on its own or fused. Any other layer has none."""
    if layer.type in w.STATIC_INT8 and w.activation(layer)[0] == "clip":
        return w.activation(layer)[1]
    return (layer.number("min"), layer.number("max")) if layer.type == "Clip" else ()


def rectifies(layer: Layer) -> bool:
    """Whether the output is at least 0 whatever the input."""
    if limits := _clip_limits(layer):
        return min(limits) >= 0
    if layer.type in w.STATIC_INT8:
        return w.activation(layer)[0] in ("relu", "sigmoid")
    return layer.type == "Sigmoid" or (layer.type == "ReLU" and not layer.number("slope"))


def upper_limit(layer: Layer) -> float | None:
    """The limit, if the layer clips its output to between zero and one, as ReLU6 does."""
    limits = _clip_limits(layer)
    return limits[1] if limits and limits[0] == 0 else None


def without_upper_limit(layer: Layer) -> Layer:
    is_fused = layer.type in w.STATIC_INT8
    return w.with_activation(layer, "relu") if is_fused else replace(layer, type="ReLU", params={})


def activation_layers(layer: Layer) -> list[Layer]:
    """The fused activation as a layer of its own that has no blobs yet, if there is one."""
    if not w.has_activation(layer):
        return []
    name, arguments = w.activation(layer)
    kind = _ACTIVATIONS[name]
    params = dict(zip(PARAMS.get(kind, ()), arguments, strict=False))
    return [helper(layer, kind, "activation", **params)]


def keeps_sign(layer: Layer) -> bool:
    if layer.type == "Interp":
        return layer.choice("resize_type") in ("nearest", "linear")  # Bicubic overshoots.
    return layer.type in _SIGN_KEEPING or passes_int8(layer)


def is_binary(layer: Layer, *kinds: str) -> bool:
    """Whether it is a `BinaryOp` of one of these kinds."""
    return layer.type == "BinaryOp" and layer.choice("op_type") in kinds


def is_float32(layer: Layer) -> bool:
    """Whether the layer is kept from using fp16."""
    return layer.integer("featmask") & NARROW_FLOATS == NARROW_FLOATS


def stated_sizes(source: Layer) -> list[int | None]:
    """What an `Input` says of its shape, outermost first, with None for any size."""
    stated = {name: size for name in SIZE_NAMES[4] if (size := source.integer(name)) > 0}
    names = next(names for names in ((), *SIZE_NAMES.values()) if stated.keys() <= set(names))
    return [stated.get(name) for name in names]


def with_stated_sizes(source: Layer, sizes: Sequence[int]) -> Layer:
    return source.with_params(**size_params(tuple(sizes))) if len(sizes) in SIZE_NAMES else source


def constant_sizes(constant: Layer) -> list[int]:
    return [size for name in SIZE_NAMES[4] if (size := constant.integer(name))] or [1]


def constant(name: str, data: Array) -> Layer:
    """A `MemoryData` whose blob has its name and the shape of `data`."""
    layer = new_layer("MemoryData", name, (), [name], **size_params(data.shape))
    return layer.with_arrays(data=data.ravel())


def by_channel(name: str, factors: Array, offsets: Array) -> Layer:
    """A layer that multiplies and shifts each channel. It has no blobs yet."""
    # Not a `Scale`, which gives garbage on ARM with fp16 in the releases of 2024.
    layer = new_layer("BatchNorm", name, (), (), channels=len(factors))
    return layer.with_arrays(
        gamma=factors, mean=0 * factors, variance=0 * factors + 1, beta=offsets
    )


def scale_channels(name: str, blob: str, factors: Array, offsets: Array) -> list[Layer]:
    """The layers from `blob` to ``<name>+scaled``, with a factor and an offset for each channel."""
    layer = by_channel(f"{name}+gain", factors, offsets)
    return [replace(layer, inputs=(blob,), outputs=(f"{name}+scaled",))]


def round_channels(name: str, blob: str, inv_scales: Array) -> Layer:
    """A layer from `blob` to the integers ``<name>+rounded``, with a scale for each channel."""
    made = f"{name}+rounded"
    layer = new_layer("Quantize", f"{name}+round", [blob], [made], scale_data_size=len(inv_scales))
    return layer.with_arrays(scale=inv_scales)


def scale_columns(name: str, blob: str, factors: Array, offset: float) -> list[Layer]:
    """`scale_channels` for the columns of a matrix, with one offset for all."""
    # As one row. A vector would be matched with the rows whenever there are as many.
    data, end = constant(f"{name}+gains", factors[None]), [f"{name}+scaled"]
    product = [f"{name}+product"] if offset else end
    layers = [
        data,
        new_layer("BinaryOp", f"{name}+gain", (blob, data.name), product, op_type="mul"),
    ]
    shift = new_layer(
        "BinaryOp", f"{name}+shift", product, end, op_type="add", with_scalar=1, b=offset
    )
    return [*layers, shift] if offset else layers


def may_be_callers_memory(graph: Graph, blob: str) -> bool:
    """Whether the blob is an input, or could be a view of one."""
    while (layer := graph.producer[blob]).type in MOVING:
        blob = layer.inputs[0]
    return layer.type == "Input"


def copy_of(name: str, blob: str) -> Layer:
    """A layer that copies `blob` to the blob `name`, in memory of its own."""
    return new_layer("Concat", name, [blob], [name], axis=0)
