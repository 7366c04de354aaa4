"""ncnn's float layers in torch, which can differentiate them. Blobs have no batch axis here.

Only the usual forms are written out. The caller checks the result against ncnn.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import weighted as w
from .builder import Sizes
from .graph import Layer

# These only pick values, in many modes. It is simpler to ask ncnn which ones.
PICKING = {"Crop", "Padding", "Tile", "Flip", "ShuffleChannel", "PixelShuffle", "Reorg"}
_RESHAPING = {"Reshape", "Flatten", "Squeeze", "ExpandDims", "Noop", "Split"}
_UNARY: list[Any] = [
    *(torch.abs, torch.neg, torch.floor, torch.ceil, torch.square, torch.sqrt, torch.rsqrt),
    *(torch.exp, torch.log, torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan),
    *(torch.reciprocal, torch.tanh, torch.log10, torch.round, torch.trunc),
]
_BINARY: list[Any] = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.pow),
    *(lambda a, b: b - a, lambda a, b: b / a, lambda a, b: b**a),
]
_REDUCTIONS: dict[int, Any] = {
    0: torch.sum,
    2: lambda x, axes: x.square().sum(axes),
    3: torch.mean,
    4: torch.amax,
    5: torch.amin,
}
_FUSED: dict[int, Any] = {
    0: lambda x: x,
    w.RELU: torch.relu,
    w.LEAKY_RELU: functional.leaky_relu,
    w.CLIP: functional.hardtanh,
    w.SIGMOID: torch.sigmoid,
    w.MISH: functional.mish,
    w.HARDSWISH: lambda x, a, b: x * functional.hardtanh(x * a + b, 0, 1),
}


class Mirror:
    """One layer, with its arrays as tensors."""

    def __init__(self, layer: Layer) -> None:
        if layer.type not in (*_RULES, *_RESHAPING, "Slice"):
            raise NotImplementedError(layer.type)
        self.layer, self.integer, self.number = layer, layer.integer, layer.number
        self.arrays = {
            role: torch.from_numpy(np.require(x, np.float32, "W"))
            for role, x in layer.arrays.items()
        }

    def __call__(self, inputs: Sequence[Tensor], shapes: Sequence[Sizes]) -> list[Tensor]:
        """`shapes` are those that ncnn gives the outputs."""
        if self.layer.type in _RESHAPING:
            return [inputs[0].reshape(shape) for shape in shapes]
        if self.layer.type == "Slice":
            axis = self.integer(1)
            return [*torch.split(inputs[0], [shape[axis] for shape in shapes], axis)]
        return [_RULES[self.layer.type](self, shapes[0], *inputs).reshape(shapes[0])]

    def by_channel(self, role: str, x: Tensor, default: float = 0) -> Tensor:
        return self.arrays.get(role, x.new_full([1], default)).view(-1, *[1] * (x.ndim - 1))


def _activated(layer: Layer, x: Tensor) -> Tensor:
    kind, arguments = w.activation(layer)
    return _FUSED[kind](x, *arguments)  # type: ignore[no-any-return]


def _weighted(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    layer, bias = m.layer, m.arrays.get("bias")
    filters = m.arrays["weight"].view(w.outputs(layer), -1)
    if layer.type == "InnerProduct":
        rows = x.reshape(-1, filters.shape[1])
        return _activated(layer, functional.linear(rows, filters, bias))
    x = x.reshape(1, *x.shape, *[1] * (3 - x.ndim))
    left, right, top, bottom = pads = w.pads_for(layer, x.shape[3], x.shape[2])
    if left != right or top != bottom or layer.number(w.PAD_VALUE):
        x, left, top = functional.pad(x, pads, value=layer.number(w.PAD_VALUE)), 0, 0
    weight = filters.view(len(filters), -1, *w.kernel(layer)[::-1])
    geometry = w.strides(layer)[::-1], (top, left), w.dilations(layer)[::-1], w.groups(layer)
    x = x.contiguous(memory_format=torch.channels_last)
    return _activated(layer, functional.conv2d(x, weight, bias, *geometry))


def _deconvolution(m: Mirror, shape: Sizes, x: Tensor) -> Tensor:
    layer, groups = m.layer, m.integer(7, 1)
    weight = m.arrays["weight"].view(groups, shape[0] // groups, -1, *w.kernel(layer)[::-1])
    geometry = w.strides(layer)[::-1], 0, 0, groups, w.dilations(layer)[::-1]
    y = functional.conv_transpose2d(x[None], weight.transpose(1, 2).flatten(0, 1), None, *geometry)
    left, _, top, _ = w.pads(layer)
    y = functional.pad(
        y[0], (-left, shape[2] + left - y.shape[3], -top, shape[1] + top - y.shape[2])
    )
    return _activated(layer, y + m.by_channel("bias", y))


def _pooling(m: Mirror, shape: Sizes, x: Tensor) -> Tensor:
    is_mean = m.integer(0)
    if m.integer(4) or m.integer(7):
        pool: Any = functional.adaptive_avg_pool2d if is_mean else functional.adaptive_max_pool2d
        return pool(x, shape[1:] or 1)  # type: ignore[no-any-return]
    kernel, stride = ((m.integer(key + 10, m.integer(key, 1)), m.integer(key, 1)) for key in (1, 2))
    starts, pads = (m.integer(13, m.integer(3)), m.integer(3)), list[int]()
    for size, new, k, step, start in zip(
        x.shape[1:], shape[1:], kernel, stride, starts, strict=True
    ):
        total = (new - 1) * step + k - size
        start = (max(total, 0) + m.integer(5) - 2) // 2 if m.integer(5) > 1 else start
        pads[:0] = start, total - start
    padded = functional.pad(x[None], pads, value=0 if is_mean else -math.inf)
    if not is_mean:
        return functional.max_pool2d(padded, kernel, stride)
    shares = functional.avg_pool2d(functional.pad(torch.ones_like(x[:1]), pads), kernel, stride)
    return functional.avg_pool2d(padded, kernel, stride) / (1 if m.integer(6) else shares)


def _binary(m: Mirror, _: Sizes, a: Tensor, b: Tensor | None = None) -> Tensor:
    def lined_up(x: Tensor, other: Tensor) -> Tensor:
        is_inner = x.ndim == 1 and len(x) != len(other)  # Otherwise ncnn matches the outer axes.
        return x if is_inner else x.reshape(*x.shape, *[1] * (other.ndim - x.ndim))

    pair = (a, a.new_tensor(m.number(2))) if b is None else (lined_up(a, b), lined_up(b, a))
    return _BINARY[m.integer(0)](*pair)  # type: ignore[no-any-return]


def _eltwise(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    factors = m.layer.numbers(1) if m.integer(0) == 1 else ()
    terms = map(torch.mul, inputs, factors) if factors else inputs
    combine: list[Any] = [torch.mul, torch.add, torch.maximum]
    return reduce(combine[m.integer(0)], terms)


def _reduction(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    axes = range(x.ndim) if m.integer(1, 1) else map(int, m.layer.numbers(3))
    return _REDUCTIONS[m.integer(0)](x, tuple(axes)) * m.number(2, 1)  # type: ignore[no-any-return]


def _interp(m: Mirror, shape: Sizes, x: Tensor, *_: Tensor) -> Tensor:
    mode = {1: "nearest", 2: "bilinear", 3: "bicubic"}[m.integer(0)]
    corners = None if mode == "nearest" else bool(m.integer(6))
    x = x.reshape(1, *x.shape, *[1] * (3 - x.ndim))
    return functional.interpolate(x, shape[1:], mode=mode, align_corners=corners)


def _row_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    rows, gamma = x.reshape(-1, m.integer(0)), m.arrays.get("gamma")
    if m.layer.type == "RMSNorm":
        return functional.rms_norm(rows, [m.integer(0)], gamma, m.number(1, 1e-3))
    beta = m.arrays.get("beta")
    return functional.layer_norm(rows, [m.integer(0)], gamma, beta, m.number(1, 1e-3))


def _group_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    groups, key = (m.integer(0, 1), 2) if m.layer.type == "GroupNorm" else (len(x), 1)
    affine = m.arrays.get("gamma"), m.arrays.get("beta")
    return functional.group_norm(x[None], groups, *affine, m.number(key, 1e-3))


def _batch_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    gain = m.by_channel("gamma", x) / (m.by_channel("variance", x) + m.number(1)).sqrt()
    return torch.addcmul(m.by_channel("beta", x) - m.by_channel("mean", x) * gain, x, gain)


def _gemm(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    given, k = iter(inputs), m.integer(9)
    a = (
        m.arrays["weight_a"].view((k, -1) if m.integer(2) else (-1, k))
        if m.integer(4)
        else next(given)
    )
    b = (
        m.arrays["weight_b"].view((-1, k) if m.integer(3) else (k, -1))
        if m.integer(5)
        else next(given)
    )
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    y = (a.T if m.integer(2) else a) @ (b.T if m.integer(3) else b)
    if (c := m.arrays.get("bias", next(given, None))) is not None:
        y = y + m.number(1, 1) * c.view(len(y) if m.integer(10) in (1, 2, 3) else 1, -1)
    return m.number(0, 1) * (y.T if m.integer(14) else y)


def _attention(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    given, mask = (inputs[:-1], inputs[-1]) if m.integer(5) else (inputs, None)

    def projected(x: Tensor, part: str) -> Tensor:
        weight = m.arrays[f"weight_{part}"].view(-1, x.shape[-1])
        return functional.linear(x, weight, m.arrays[f"bias_{part}"])

    q, k, v = (
        torch.unflatten(
            projected(given[min(i, len(given) - 1)], part), 1, (m.integer(1, 1), -1)
        ).transpose(0, 1)
        for i, part in enumerate("qkv")
    )
    scale = m.number(6, q.shape[-1] ** -0.5)
    y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return projected(y.transpose(0, 1).flatten(1), "out")


def _sdpa(
    m: Mirror, _: Sizes, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    scale = m.number(6) or None
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def _hard_sigmoid(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    return functional.hardtanh(x * m.number(0, 0.2) + m.number(1, 0.5), 0, 1)


_RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(w.STATIC_INT8, _weighted),
    **dict.fromkeys(("Deconvolution", "DeconvolutionDepthWise"), _deconvolution),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _row_norm),
    **dict.fromkeys(("GroupNorm", "InstanceNorm"), _group_norm),
    "BatchNorm": _batch_norm,
    "BinaryOp": _binary,
    "Clip": lambda m, _, x: x.clamp(m.number(0, -math.inf), m.number(1, math.inf)),
    "Concat": lambda m, _, *inputs: torch.cat(inputs, m.integer(0)),
    "Dropout": lambda m, _, x: x * m.number(0, 1),
    "ELU": lambda m, _, x: functional.elu(x, m.number(0, 0.1)),
    "Eltwise": _eltwise,
    "Erf": lambda _, __, x: x.erf(),
    "GELU": lambda m, _, x: functional.gelu(x, approximate="tanh" if m.integer(0) else "none"),
    "Gemm": _gemm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda m, shape, x: x * _hard_sigmoid(m, shape, x),
    "Interp": _interp,
    "MatMul": lambda m, _, a, b: a @ (b.mT if m.integer(0) else b),
    "Mish": lambda _, __, x: functional.mish(x),
    "MultiHeadAttention": _attention,
    "Permute": lambda m, _, x: x.permute([*itertools.permutations(range(x.ndim))][m.integer(0)]),
    "Pooling": _pooling,
    "PReLU": lambda m, _, x: x.where(x > 0, x * m.by_channel("data", x)),
    "Reduction": _reduction,
    "ReLU": lambda m, _, x: functional.leaky_relu(x, m.number(0)),
    "SDPA": _sdpa,
    "Sigmoid": lambda _, __, x: x.sigmoid(),
    "Softmax": lambda m, _, x: x.softmax(m.integer(0)),
    "Softplus": lambda _, __, x: functional.softplus(x),
    "Swish": lambda _, __, x: functional.silu(x),
    "TanH": lambda _, __, x: x.tanh(),
    "UnaryOp": lambda m, _, x: _UNARY[m.integer(0)](x),
}
