"""The grid that a QuantizeLinear, with any clip before it, gives an activation."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from ...._ncnn.schema import QMAX
from .constants import Constants

NARROWED = "quant_ncnn.narrowed"  # Marks a QuantizeLinear whose integers were clipped to ±127.
REARRANGING = {
    *("Identity", "Cast", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
    *("Slice", "Split"),
}


@dataclass(frozen=True, eq=False)
class Rounding:
    """The grid of an activation. Each array has one value, or one per channel.

    Attributes:
        name: That of its QuantizeLinear.
        low: The least value, in steps from zero.
        axis: That of the channels, as the node states it.
    """

    name: str
    scale: Array
    low: Array
    high: Array
    axis: int = 1

    @property
    def fits(self) -> bool:
        """Whether ncnn's grid has the same steps. It only lacks -128."""
        return len(self.scale) == 1 and self.low[0] >= -QMAX - 1 and self.high[0] <= QMAX

    def nearest(self, by_channel: bool) -> tuple[float, int]:
        """The scale and zero point of ncnn's grid, -127..127, that comes nearest.

        With `by_channel`, the scale is the widest channel's, and each channel keeps its own.
        """
        scale = float(self.scale.max())
        widths = 1 if by_channel else self.scale / scale
        low, high = float((self.low * widths).min()), float((self.high * widths).max())
        if high - low > 2 * QMAX + 1:  # With one step too many, the outermost is given up instead.
            coarser = (high - low) / (2 * QMAX)
            scale, low, high = scale * coarser, low / coarser, high / coarser
        if low >= -QMAX - 1 and high <= QMAX + (low <= -QMAX):
            return scale, 0
        # The end that is nearer to zero is exact, since a ReLU puts many values there.
        return scale, -QMAX - round(min(low, 0)) if high > -low else QMAX - round(max(high, 0))


def before(value: ir.Value | None, through: set[str]) -> ir.Value:
    while value is not None and (node := value.producer()) and node.op_type in through:
        value = node.inputs[0]
    assert value is not None
    return value


def clip_limits(node: ir.Node | None, constants: Constants) -> tuple[float, float] | None:
    """The limits of a Relu, or of a Clip between two constants."""
    if node is None or node.op_type not in ("Relu", "Clip"):
        return None
    low = 0.0 if node.op_type == "Relu" else node.attributes.get_float("min", -np.inf)
    limits = [low, node.attributes.get_float("max", np.inf)]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if not constants.has(value):
                return None
            limits[index] = float(constants.of(value).item())
    return limits[0], limits[1]


def rounding_of(node: ir.Node, constants: Constants) -> Rounding:
    if not all(constants.has(x) for x in node.inputs[1:] if x is not None):
        raise ValueError(f"its node {node.name!r} finds its scale as the model runs")
    scale, zero = constants.grid(node)
    low, high = (end - zero for end in constants.ends(node))
    if node.meta.get(NARROWED):
        low, high = -QMAX - zero, QMAX - zero
    elif limits := clip_limits(before(node.inputs[0], {"Cast"}).producer(), constants):
        low, high = (np.rint(np.clip(limit / scale, low, high)) for limit in limits)
    name = node.name or node.outputs[0].name or ""
    return Rounding(name, scale, low, high, node.attributes.get_int("axis", 1))
