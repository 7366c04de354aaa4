"""The functions that compute, and where each has its operands."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Kind = Literal["linear", "matmul", "conv", "transposed", "table", "pair", "cat", "float"]


@dataclass(frozen=True, slots=True)
class Op:
    """One spelling of an op.

    Attributes:
        name: What all of its spellings are called in rules and keys.
        parameters: The leading parameters, which may be given by position or by keyword.
        first: The position of the first operand. The second follows it.
        why_float: For the kind "float".
    """

    name: str
    kind: Kind
    parameters: tuple[str, ...] = ()
    first: int = 0
    why_float: str = ""

    @property
    def on_request(self) -> bool:
        return self.kind in ("pair", "cat")


@dataclass(slots=True)
class Call:
    op: Op
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        index = self.op.parameters.index(name)
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def operands(self) -> list[Any]:
        return [self.get(name) for name in self.op.parameters[self.op.first :][:2]]

    def run(self, *operands: Any) -> Any:
        """Make the call, with other operands if they are given."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for index, operand in enumerate(operands, self.op.first):
            if index < len(args):
                args[index] = operand
            else:
                kwargs[self.op.parameters[index]] = operand
        return self.func(*args, **kwargs)


def _spellings(*names: str) -> Iterator[Callable[..., Any]]:
    for name in names:
        for home in (torch, Tensor, functional, torch.linalg):
            if (func := getattr(home, name, None)) is not None:
                yield func


def _table() -> Iterator[tuple[Op, tuple[str, ...]]]:
    weighted, pair = ("input", "weight", "bias"), ("input", "other")
    yield Op("linear", "linear", weighted), ("linear",)
    yield Op("matmul", "matmul", pair), ("matmul", "__matmul__")
    yield Op("matmul", "matmul", ("input", "mat2")), ("mm", "bmm")
    yield Op("addmm", "matmul", ("input", "mat1", "mat2"), 1), ("addmm",)
    yield Op("addmm", "matmul", ("input", "batch1", "batch2"), 1), ("baddbmm",)
    sliding = (*weighted, "stride", "padding")
    for dims in "123":
        name = f"conv{dims}d"
        yield Op(name, "conv", (*sliding, "dilation", "groups")), (name,)
        name = f"conv_transpose{dims}d"
        yield Op(name, "transposed", (*sliding, "output_padding", "groups", "dilation")), (name,)
    for name in ("add", "mul"):
        yield Op(name, "pair", pair), (name, f"{name}_", f"__{name}__", f"__i{name}__")
    yield Op("cat", "cat", ("tensors",)), ("cat", "concat", "concatenate")
    floats = {
        "no int8 kernel beats the fused float one": ("scaled_dot_product_attention",),
        "it is one opaque call; use nn.MultiheadAttention": ("multi_head_attention_forward",),
        "it is one opaque call; use a plain nn.LSTM or nn.GRU": ("lstm", "gru"),
        "it has no int8 form; write it with matmul": (
            *("einsum", "tensordot", "mv", "addmv", "addbmm", "inner", "multi_dot"),
            *("addmm_", "baddbmm_", "grouped_mm", "_grouped_mm"),
        ),
        "it has no int8 form": (
            *("bilinear", "rnn_tanh", "rnn_relu", "convolution", "conv_tbc"),
            *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
        ),
    }
    for why, names in floats.items():
        for name in names:
            yield Op(name, "float", why_float=why), (name,)


OPS: dict[Any, Op] = {func: op for op, names in _table() for func in _spellings(*names)}
# Not torch.embedding and torch.embedding_bag, which take their arguments in another order.
OPS[functional.embedding] = Op("embedding", "table", ("input", "weight"))
OPS[functional.embedding_bag] = Op("embedding_bag", "table", ("input", "weight"))

BY_NAME = {op.name: op for op in OPS.values()}
_OPERATORS: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd), "add"),
    **dict.fromkeys((operator.mul, operator.imul), "mul"),
    operator.matmul: "matmul",
}


def op_name(function: Any) -> str:
    """What a function in a rule is called. A string is the name of a tensor's method."""
    if isinstance(function, str):
        function = getattr(Tensor, function, function)
    if function in OPS:
        return OPS[function].name
    return _OPERATORS.get(function) or str(getattr(function, "__name__", function))


def writes_in_place(func: Any) -> bool:
    name: str = getattr(func, "__name__", "")
    dunders = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__")
    return name in dunders or (name.endswith("_") and not name.endswith("__"))
