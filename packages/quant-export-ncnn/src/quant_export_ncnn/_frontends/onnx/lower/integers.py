"""Keeps arithmetic on whole numbers within what float32, in which ncnn does it, holds exactly."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from .op import Op
from .sizes import Size, bounds
from .tensor import Tensor, UnsupportedError

EXACT = 2**24
_LIMITS = 2.0 ** np.arange(25)  # Those that are tried for the magnitude of the inputs.
_LONGEST = 2**12  # What a dynamic length is taken for.


class WholeNumbers:
    """Bounds each computed integer, for each limit that could be put on the model's inputs."""

    def __init__(self) -> None:
        self._bounds: dict[ir.Value | None, Array] = {}
        self._is_exact = np.ones(len(_LIMITS), bool)

    @property
    def limit(self) -> int:
        """The greatest magnitude of integer inputs at which every result is exact."""
        return int(_LIMITS[self._is_exact].max())

    def see(self, op: Op, dtype: np.dtype[Any]) -> None:
        """Note an op whose result has this type."""
        if dtype.kind not in "iu":
            return
        kind = op.node.op_type
        count = len(op.inputs) if kind in _OF_ALL_INPUTS else 1
        given = [self._bound(op, index) for index in range(count)]
        with np.errstate(over="ignore"):
            bound = functools.reduce(_OF_ALL_INPUTS.get(kind, np.maximum), given)
        if kind in ("CumSum", "ReduceSum"):
            bound = bound * max(map(_greatest, op.inputs[0].shape), default=1)
        # A division multiplies its quotient back, which may be one too great.
        self._is_exact &= (given[0] * 2 if kind in ("Div", "Mod") else bound) <= EXACT
        if not self._is_exact.any():
            self._is_exact[0] = True
            raise UnsupportedError(f"computes integers above {EXACT:,}, which ncnn would round")
        self._bounds.update(dict.fromkeys(op.node.outputs, bound))

    def _bound(self, op: Op, index: int) -> Array:
        x, value = op.inputs[index], op.node.inputs[index]
        if not isinstance(x, Tensor):
            return np.full_like(_LIMITS, np.abs(np.asarray(x, float)).max(initial=0))
        maker = value.producer() if value else None
        while maker and value not in self._bounds and maker.op_type in _HANDING_ON:
            maker = value.producer() if (value := maker.inputs[0]) else None
        if value in self._bounds:
            return self._bounds[value]
        if op.dtype_of(value).kind not in "iu":
            return np.ones_like(_LIMITS)  # A boolean, or a float that was as coarse before.
        return np.full_like(_LIMITS, _LONGEST) if maker and maker.inputs else _LIMITS


def _greatest(size: int | Size) -> float:
    most = bounds(size)[1]
    return most if math.isfinite(most) else _LONGEST


_HANDING_ON = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"}
_OF_ALL_INPUTS: dict[str, Any] = {
    **dict.fromkeys(("Add", "Sub", "Sum"), np.add),
    **dict.fromkeys(("Max", "Min", "Where", "Concat"), np.maximum),
    "Mul": np.multiply,
    "Pow": np.power,
    "Mod": lambda _, divisor: divisor,
}
