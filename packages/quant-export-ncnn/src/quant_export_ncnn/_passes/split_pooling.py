"""Takes the maximum over a large window in steps, since ncnn looks at each value of each window."""

from collections.abc import Iterator
from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Layer, new_layer
from .wiring import Rewrite, Wiring

_LEAST_SIDE = 5


def chain_pooling(layer: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    """Larger windows over the result of this one, as in spatial pyramid pooling."""
    side = _side(layer)
    if side and (larger := [x for x in wiring.readers[layer.inputs[0]] if _side(x) > side]):
        rests = ((x, _side(x) - side + 1) for x in larger)
        yield Rewrite(larger, [_pooling(x, rest, rest, layer.outputs) for x, rest in rests], {})


def split_pooling(layer: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    """Along the rows first, and then along the columns."""
    if (side := _side(layer)) >= _LEAST_SIDE:
        name = wiring.fresh(f"{layer.name}+rows")
        rows = replace(_pooling(layer, side, 1, layer.inputs), name=name, outputs=(name,))
        shapes = {name: wiring.shapes[layer.inputs[0]]}
        yield Rewrite([layer], [rows, _pooling(layer, 1, side, rows.outputs)], shapes)


def _side(layer: Layer) -> int:
    """The side of the window, if the layer takes the maximum around each pixel. Otherwise 0."""
    if layer.type != "Pooling" or layer.choice("pooling_type") != "max":
        return 0
    side, is_padded = layer.integer("kernel_w"), layer.choice("pad_mode") in ("full", "valid")
    if not is_padded or any(map(layer.integer, ("global_pooling", "adaptive_pooling", "featmask"))):
        return 0
    is_centred = {2 * layer.integer(name) + 1 for name in w.PAD_NAMES} == {side}
    return side if is_centred and w.kernel(layer)[1] == side and w.strides(layer) == (1, 1) else 0


def _pooling(layer: Layer, width: int, height: int, inputs: tuple[str, ...]) -> Layer:
    pads = dict(zip(w.PAD_NAMES, (width // 2, width // 2, height // 2, height // 2), strict=True))
    pooling = new_layer("Pooling", layer.name, inputs, layer.outputs, pad_mode="valid", **pads)
    return pooling.with_params(kernel_w=width, kernel_h=height)
