"""Spells out the fused ops that ONNX Runtime writes when it saves an optimized model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

_DOMAIN = "com.microsoft"
# The attributes of each activation, in the order in which a fused op lists their values.
_ARGUMENTS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}
_Maybe = ir.Value | None


class _Writer:
    """Adds standard nodes in front of a fused one. They are valid in every opset."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset, self.made = node, opset, list[ir.Node]()

    def get(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def input(self, index: int) -> _Maybe:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node. An input that is a number or a list becomes a constant."""
        values = [x if isinstance(x, _Maybe) else self._constant(x) for x in inputs]
        self.made.append(node := ir.node(kind, values, attributes))
        node.outputs[0].name = f"{self.node.outputs[0].name}/{kind}_{len(self.made)}"
        return node.outputs[0]

    def _constant(self, given: Any) -> ir.Value:
        array = np.asarray(given)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self("Constant", value=ir.tensor(array))

    def itself(self, kind: str, count: int, *left_out: str) -> ir.Value:
        """The standard op of which the fused one has the first inputs, and the attributes."""
        own = {k: x for k, x in self.node.attributes.items() if not k.startswith(left_out)}
        return self(kind, *self.node.inputs[:count], **own)

    def plus(self, x: ir.Value, *others: _Maybe) -> ir.Value:
        for other in (value for value in others if value is not None):
            x = self("Add", x, other)
        return x

    def activated(self, x: ir.Value, arguments: list[float]) -> ir.Value:
        if (kind := self.get("activation")) == "Clip" and self.opset >= 11:
            return self(kind, x, *arguments)
        return self(kind, x, **dict(zip(_ARGUMENTS.get(kind, ()), arguments, strict=False)))

    def mean(self, x: ir.Value) -> ir.Value:
        return self("ReduceMean", x, [-1]) if self.opset >= 18 else self("ReduceMean", x, axes=[-1])

    def normalized(self, x: ir.Value, scale: _Maybe, bias: _Maybe, epsilon: float) -> ir.Value:
        if "Simplified" not in self.node.op_type:
            x = self("Sub", x, self.mean(x))
        variance = self("Add", self.mean(self("Mul", x, x)), self.get("epsilon", epsilon))
        return self.plus(self("Mul", self("Div", x, self("Sqrt", variance)), scale), bias)


_Outputs = list[_Maybe]


def _conv(op: _Writer) -> _Outputs:
    y = op.plus(op.itself("Conv", 3, "activation"), op.input(3))
    return [op.activated(y, list(op.get("activation_params", ()))) if op.get("activation") else y]


def _gemm(op: _Writer) -> _Outputs:
    arguments = (op.get(f"activation_{name}") for name in ("alpha", "beta"))
    y = op.itself("Gemm", 3, "activation")
    return [op.activated(y, [x for x in arguments if x is not None])]


def _matmul(op: _Writer) -> _Outputs | None:
    if op.get("transBatchA") or op.get("transBatchB"):
        return None
    pair: list[ir.Value | None] = []
    for x, name in zip(op.node.inputs, ("transA", "transB"), strict=True):
        if op.get(name) and x is not None and x.shape is not None:
            rank = len(x.shape)
            pair.append(op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]))
        elif op.get(name) and op.opset < 12:
            return None
        else:
            pair.append(op("Einsum", x, equation="...ij->...ji") if op.get(name) else x)
    return [op("Mul", op("MatMul", *pair), op.get("alpha", 1.0))]


def _gelu(op: _Writer) -> _Outputs:
    x = op.plus(op("Identity", op.input(0)), op.input(1))
    if op.node.op_type == "FastGelu":
        cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
        bent = op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5))
    else:
        bent = op("Erf", op("Mul", x, 0.5**0.5))
    return [op("Mul", op("Mul", x, op("Add", bent, 1.0)), 0.5)]


def _quick_gelu(op: _Writer) -> _Outputs:
    return [op("Mul", op.input(0), op("Sigmoid", op("Mul", op.input(0), op.get("alpha", 1.702))))]


def _norm(op: _Writer) -> _Outputs | None:
    is_last = op.get("axis", -1) == -1
    return (
        [op.normalized(op("Identity", op.input(0)), op.input(1), op.input(2), 1e-5)]
        if is_last
        else None
    )


def _skip_norm(op: _Writer) -> _Outputs:
    beta, bias = (None, op.input(3)) if "Simplified" in op.node.op_type else map(op.input, (3, 4))
    total = op("Add", op.plus(op("Identity", op.input(0)), bias), op.input(1))
    return [op.normalized(total, op.input(2), beta, 1e-12), None, None, total]


def _embed_norm(op: _Writer) -> _Outputs | None:
    ids, segments, words, positions, kinds, gamma, beta, mask, places = map(op.input, range(9))
    if op.opset < 11:
        return None
    if places is None:
        places = op("Range", 0, op("Gather", op("Shape", ids), 1), 1)
    total = op("Add", op("Gather", words, ids), op("Gather", positions, places))
    total = op.plus(total, None if segments is None else op("Gather", kinds, segments))
    lengths = None
    if mask is not None:
        if op.opset >= 13:
            lengths = op("ReduceSum", mask, [1], keepdims=0)
        else:
            lengths = op("ReduceSum", mask, keepdims=0, axes=[1])
    return [op.normalized(total, gamma, beta, 1e-12), lengths, total]


def _attention(op: _Writer) -> _Outputs | None:
    """An encoder's attention, with a mask of tokens or with their number."""
    x, weight, bias, mask, past, added = map(op.input, range(6))
    table = ir.convenience.get_const_tensor(weight) if weight else None
    is_plain = not any(map(op.get, ("unidirectional", "do_rotary"))) and past is None
    if table is None or not is_plain or op.opset < 11:
        return None
    heads = op.get("num_heads")
    widths = op.get("qkv_hidden_sizes", [table.numpy().shape[1] // 3] * 3)
    joined, parts = op.plus(op("MatMul", x, weight), bias), []
    for index, order in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])):
        part = op("Slice", joined, [sum(widths[:index])], [sum(widths[: index + 1])], [2])
        parts.append(op("Transpose", op("Reshape", part, [0, 0, heads, -1]), perm=order))
    scale = op.get("scale") or (widths[0] / heads) ** -0.5
    scores = op.plus(op("Mul", op("MatMul", *parts[:2]), scale), added)
    if mask is not None:
        if (rank := _mask_rank(mask)) not in (1, 2):
            return None
        kept = op("Cast", op("Reshape", mask, [0, 1, 1, -1] if rank == 2 else [-1, 1, 1, 1]), to=1)
        if rank == 1:
            places = op("Cast", op("Range", 0, op("Gather", op("Shape", x), 1), 1), to=1)
            kept = op("Cast", op("Less", places, kept), to=1)
        hidden = op("Mul", op("Sub", 1.0, kept), op.get("mask_filter_value", -1e4))
        scores = op("Add", scores, hidden)
    mixed = op("MatMul", op("Softmax", scores, axis=3), parts[2])
    return [op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])]


def _mask_rank(mask: ir.Value) -> int | None:
    if mask.shape is not None:
        return len(mask.shape)
    if (maker := mask.producer()) and maker.op_type == "Cast" and maker.inputs[0]:
        return _mask_rank(maker.inputs[0])
    return 1 if maker and maker.op_type == "ReduceSum" else None


_RULES: dict[tuple[str, str], Callable[[_Writer], _Outputs | None]] = {
    (_DOMAIN, "FusedConv"): _conv,
    (_DOMAIN, "FusedGemm"): _gemm,
    (_DOMAIN, "FusedMatMul"): _matmul,
    **{(_DOMAIN, kind): _gelu for kind in ("Gelu", "BiasGelu", "FastGelu")},
    (_DOMAIN, "QuickGelu"): _quick_gelu,
    (_DOMAIN, "SkipLayerNormalization"): _skip_norm,
    (_DOMAIN, "SkipSimplifiedLayerNormalization"): _skip_norm,
    (_DOMAIN, "EmbedLayerNormalization"): _embed_norm,
    (_DOMAIN, "Attention"): _attention,
    ("", "SimplifiedLayerNormalization"): _norm,
}


def unfuse(model: ir.Model) -> None:
    """Change the model in place. A form with no rule stays, and is later refused by name."""
    for node in list(model.graph.all_nodes()):
        if (rule := _RULES.get((node.domain, node.op_type))) is None or node.graph is None:
            continue
        results = rule(op := _Writer(node, model.opset_imports[""])) or []
        pairs = [
            (old, new) for old, new in zip(node.outputs, results, strict=False) if new is not None
        ]
        used = {value for value in node.outputs if value.uses() or value.is_graph_output()}
        if not pairs or not used <= {old for old, _ in pairs}:
            for made in op.made:
                made.resize_inputs(0)
            continue
        weighted = (x for x in op.made if x.op_type in ("Conv", "Gemm", "MatMul"))
        next(weighted, op.made[-1]).name = node.name
        olds, news = zip(*pairs, strict=True)
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], op.made, olds, news)
