"""Activations that were exported as several ops, known by their values and not by their form."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from .op import Op
from .sizes import broadcast
from .tensor import Tensor, Value

_FAR = np.geomspace(8, 1e5, 16)
_PROBE = np.concatenate([-_FAR, np.linspace(-7.9, 7.9, 96), _FAR])
_erf = np.vectorize(math.erf)
# Each takes the op and its inputs. ONNX's own evaluator takes half a second to import.
_KINDS: dict[str, Callable[..., Array]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": lambda _, a, b: a / b,
    "Pow": lambda _, a, b: a**b,
    "Neg": lambda _, x: -x,
    "Exp": lambda _, x: np.exp(x),
    "Erf": lambda _, x: _erf(x),
    "Tanh": lambda _, x: np.tanh(x),
    "Sigmoid": lambda _, x: (1 + np.tanh(x / 2)) / 2,
    "Softplus": lambda _, x: np.logaddexp(0, x),
    "Clip": lambda op, x, low=None, high=None: x.clip(
        op.get("min", -np.inf) if low is None else low,
        op.get("max", np.inf) if high is None else high,
    ),
    "Relu": lambda _, x: x.clip(min=0),
    "HardSigmoid": lambda op, x: (x * op.get("alpha", 0.2) + op.get("beta", 0.5)).clip(0, 1),
    "Identity": lambda _, x: x,
}
_MOST_ROOTS = 12
_CURVES: dict[tuple[str, tuple[float, ...]], Callable[[Array], Array]] = {
    ("GELU", (0,)): lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    ("GELU", (1,)): lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ("Swish", ()): lambda x: x * (1 + np.tanh(x / 2)) / 2,
    ("Mish", ()): lambda x: x * np.tanh(np.logaddexp(0, x)),
    ("HardSwish", (1 / 6, 0.5)): lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    ("HardSigmoid", (1 / 6, 0.5)): lambda x: np.clip(x / 6 + 0.5, 0, 1),
}
_KNOWN = {key: curve(_PROBE) for key, curve in _CURVES.items()}


class Curves:
    """Follows a probe through chains of ops on one value, to see if they make an activation."""

    def __init__(self) -> None:
        # For a value, what it is on the probe as a function of each earlier one that decides it.
        self._of: dict[ir.Value, dict[ir.Value, Array]] = {}

    def activation(self, op: Op) -> Value | None:
        """The op's output by one layer, if that can be. It must see each op, in order."""
        pairs = list(zip(op.node.inputs, op.inputs, strict=True))
        constants = [x for _, x in pairs if x is not None and not isinstance(x, Tensor)]
        if op.node.op_type not in _KINDS or op.dtype_of(op.node.inputs[0]).kind != "f":
            return None
        own = {
            value: {value: _PROBE, **self._of.get(value, {})}
            for value, x in pairs
            if value and isinstance(x, Tensor)
        }
        roots = [x for x in next(iter(own.values())) if all(x in each for each in own.values())]
        if not (roots := roots[:_MOST_ROOTS]) or any(x.size != 1 for x in constants):
            return None
        probes = [
            np.stack([own[value][root] for root in roots])
            if value and value in own
            else (None if x is None else x.reshape(()))
            for value, x in pairs
        ]
        with np.errstate(all="ignore"):
            results = _KINDS[op.node.op_type](op, *probes)
        found = self._of[op.node.outputs[0]] = dict(zip(roots, results, strict=True))
        shape = broadcast(*(x.shape for _, x in pairs if x is not None))
        for root, values in found.items():
            for (kind, arguments), known in _KNOWN.items():
                if (np.abs(values - known) <= 2e-6 * (1 + np.abs(known))).all():
                    return op.value_of(root).activation(kind, *arguments).expand(shape)
        return None
