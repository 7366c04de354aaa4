"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array
from ..evaluate import evaluate
from .sizes import plain
from .tensor import Tensor, UnsupportedError, Value

VIEWING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}


class NotConstantError(UnsupportedError):
    """A rule needs a constant, and got a value that depends on the input.

    Attributes:
        value: The one that would have to be a constant.
    """

    def __init__(self, message: str, value: ir.Value) -> None:
        super().__init__(message)
        self.value = value


@dataclass(frozen=True)
class Op:
    """A node with at least one input that is no constant.

    Attributes:
        inputs: None for those left out.
        value_of: Of any earlier value of the graph.
        dtype_of: Its type in ONNX.
        floor_of: The least constant that was added to it or put into it, as a mask is.
    """

    node: ir.Node
    opset: int
    inputs: Sequence[Value]
    value_of: Callable[[ir.Value | None], Value]
    dtype_of: Callable[[ir.Value | None], np.dtype[Any]]
    floor_of: Callable[[ir.Value | None], float]

    @property
    def x(self) -> Tensor:
        """The first input, for an op whose others only say what to do with it."""
        if not isinstance(self.inputs[0], Tensor):
            self.constant(next(i for i, x in enumerate(self.inputs) if isinstance(x, Tensor)))
        first: Tensor = self.inputs[0]
        return first

    def input(self, index: int, default: Value = None) -> Value:
        given = self.inputs[index] if index < len(self.inputs) else None
        return default if given is None else given

    def constant(self, index: int, default: Any = None) -> Any:
        if isinstance(given := self.input(index, default), Tensor):
            value = self.node.inputs[index]
            assert value is not None
            why = f"needs a constant for its input {index}, and gets one computed from the data"
            raise NotConstantError(why, value)
        return given

    def get(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def integers(self, name: str, index: int, default: Any = None) -> Any:
        """A list that old opsets have as an attribute, and new ones as an input."""
        given = self.get(name) if name in self.node.attributes else self.constant(index)
        return default if given is None else [plain(x) for x in np.ravel(given)]

    def axis(self, default: int | None = None) -> int:
        rank = next(x for x in self.inputs if isinstance(x, Tensor)).ndim
        return int(self.get("axis", default) % max(rank, 1))

    def require(self, name: str, *allowed: Any) -> Any:
        """The attribute, whose default is the first that is `allowed`."""
        if (given := self.get(name, allowed[0])) not in allowed:
            raise UnsupportedError(f"has {name}={given!r}, which ncnn has no form of")
        return given

    def is_used(self, output: int) -> bool:
        values = self.node.outputs[output : output + 1]
        return any(value.uses() or value.is_graph_output() for value in values)

    def evaluate(self, inputs: Sequence[Array | None]) -> list[Array]:
        """The node on other inputs."""
        return evaluate(self.node, self.opset, inputs)


Rule = Callable[[Op], Value]  # It gives the output, or a list of several.
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register
