"""What turns a kernel's sums into its output."""

from typing import Any

from torch import Tensor

from .._watch.steps import Activation, Step
from .grid import Grid


class Epilogue:
    """``activation(sums * the input's scale * scale + bias)``, with one of each per channel.

    Each remembers what was last made of it. Between the kernels of a small network, the few ops
    that fold a BatchNorm would take as long as the convolution.

    Attributes:
        arguments: For a kernel to keep what it has worked out from this.
    """

    __slots__ = ("_next", "activation", "arguments", "bias", "scale")

    def __init__(
        self, scale: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> None:
        self.scale, self.bias, self.activation = scale, bias, activation
        self.arguments: Any = None
        self._next: tuple[Step, Epilogue] | None = None

    def then(self, step: Step) -> "Epilogue":
        if (known := self._next) is not None and known[0] is step:
            return known[1]
        scale, bias = self.scale, self.bias
        if step.factor is not None:
            scale, bias = scale * step.factor, None if bias is None else bias * step.factor
        if step.shift is not None:
            bias = step.shift if bias is None else bias + step.shift
        self._next = known = step, Epilogue(scale, bias, step.activation)
        return known[1]

    def finish_(self, y: Tensor, output: Grid | None) -> Tensor:
        """The steps that follow the bias."""
        y = y if self.activation is None else self.activation.apply_(y)
        return y if output is None else output.integers(y)[0]
