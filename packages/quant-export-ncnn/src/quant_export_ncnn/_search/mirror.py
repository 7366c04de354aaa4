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

from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .._ncnn.schema import Sizes

# These only pick values, in many modes. It is simpler to ask ncnn which ones.
PICKING = {"Crop", "Padding", "Tile", "Flip", "ShuffleChannel", "PixelShuffle", "Reorg"}
_RESHAPING = {"Reshape", "Flatten", "Squeeze", "ExpandDims", "Noop", "Split"}
# The other modes of `UnaryOp` and `BinaryOp` have the names of torch's functions.
_BINARY: dict[str, Any] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rsub": lambda a, b: b - a,
    "rdiv": lambda a, b: b / a,
    "rpow": lambda a, b: b**a,
}
_REDUCTIONS: dict[str, Any] = {
    "sum": torch.sum,
    "sum of squares": lambda x, axes: x.square().sum(axes),
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
_FUSED: dict[str, Any] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "clip": functional.hardtanh,
    "sigmoid": torch.sigmoid,
    "mish": functional.mish,
    "hardswish": lambda x, a, b: x * functional.hardtanh(x * a + b, 0, 1),
}


class Mirror:
    """One layer, with its arrays as tensors."""

    def __init__(self, layer: Layer) -> None:
        if layer.type not in (*_RULES, *_RESHAPING, "Slice"):
            raise NotImplementedError(layer.type)
        self.layer, self.integer, self.number = layer, layer.integer, layer.number
        self.choice = layer.choice
        self.arrays = {
            role: torch.from_numpy(np.require(x, np.float32, "W"))
            for role, x in layer.arrays.items()
        }

    def __call__(self, inputs: Sequence[Tensor], shapes: Sequence[Sizes]) -> list[Tensor]:
        """Compute the layer. `shapes` are those that ncnn gives the outputs."""
        if self.layer.type in _RESHAPING:
            return [inputs[0].reshape(shape) for shape in shapes]
        if self.layer.type == "Slice":
            axis = self.integer("axis")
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
    if left != right or top != bottom or w.pad_value(layer):
        x, left, top = functional.pad(x, pads, value=w.pad_value(layer)), 0, 0
    weight = filters.view(len(filters), -1, *w.kernel(layer)[::-1])
    geometry = w.strides(layer)[::-1], (top, left), w.dilations(layer)[::-1], w.groups(layer)
    x = x.contiguous(memory_format=torch.channels_last)
    return _activated(layer, functional.conv2d(x, weight, bias, *geometry))


def _deconvolution(m: Mirror, shape: Sizes, x: Tensor) -> Tensor:
    layer, groups = m.layer, w.groups(m.layer)
    weight = m.arrays["weight"].view(groups, shape[0] // groups, -1, *w.kernel(layer)[::-1])
    geometry = w.strides(layer)[::-1], 0, 0, groups, w.dilations(layer)[::-1]
    y = functional.conv_transpose2d(x[None], weight.transpose(1, 2).flatten(0, 1), None, *geometry)
    left, _, top, _ = w.pads(layer)
    y = functional.pad(
        y[0], (-left, shape[2] + left - y.shape[3], -top, shape[1] + top - y.shape[2])
    )
    return _activated(layer, y + m.by_channel("bias", y))


def _pooling(m: Mirror, shape: Sizes, x: Tensor) -> Tensor:
    is_mean = m.choice("pooling_type") == "mean"
    if m.integer("global_pooling") or m.integer("adaptive_pooling"):
        pool: Any = functional.adaptive_avg_pool2d if is_mean else functional.adaptive_max_pool2d
        return pool(x, shape[1:] or 1)  # type: ignore[no-any-return]
    kernel, stride = ((m.integer(f"{x}_h"), m.integer(f"{x}_w")) for x in ("kernel", "stride"))
    starts, pads = (m.integer("pad_top"), m.integer("pad_left")), list[int]()
    for size, new, k, step, start in zip(
        x.shape[1:], shape[1:], kernel, stride, starts, strict=True
    ):
        total = (new - 1) * step + k - size
        halves = {"same upper": max(total, 0) // 2, "same lower": (max(total, 0) + 1) // 2}
        start = halves.get(m.choice("pad_mode"), start)
        pads[:0] = start, total - start
    padded = functional.pad(x[None], pads, value=0 if is_mean else -math.inf)
    if not is_mean:
        return functional.max_pool2d(padded, kernel, stride)
    shares = functional.avg_pool2d(functional.pad(torch.ones_like(x[:1]), pads), kernel, stride)
    return functional.avg_pool2d(padded, kernel, stride) / (
        1 if m.integer("avgpool_count_include_pad") else shares
    )


def _operation(m: Mirror) -> Any:
    kind = m.choice("op_type")
    return _BINARY.get(kind) or vars(torch)[kind]


def _binary(m: Mirror, _: Sizes, a: Tensor, b: Tensor | None = None) -> Tensor:
    def lined_up(x: Tensor, other: Tensor) -> Tensor:
        is_inner = x.ndim == 1 and len(x) != len(other)  # Otherwise ncnn matches the outer axes.
        return x if is_inner else x.reshape(*x.shape, *[1] * (other.ndim - x.ndim))

    pair = (a, a.new_tensor(m.number("b"))) if b is None else (lined_up(a, b), lined_up(b, a))
    return _operation(m)(*pair)  # type: ignore[no-any-return]


def _eltwise(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    factors = m.layer.numbers("coeffs") if m.choice("op_type") == "add" else ()
    terms = map(torch.mul, inputs, factors) if factors else inputs
    return reduce(_operation(m), terms)


def _reduction(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    axes = range(x.ndim) if m.integer("reduce_all") else map(int, m.layer.numbers("axes"))
    return _REDUCTIONS[m.choice("operation")](x, tuple(axes)) * m.number("coeff")  # type: ignore[no-any-return]


def _interp(m: Mirror, shape: Sizes, x: Tensor, *_: Tensor) -> Tensor:
    mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[m.choice("resize_type")]
    corners = None if mode == "nearest" else bool(m.integer("align_corner"))
    x = x.reshape(1, *x.shape, *[1] * (3 - x.ndim))
    return functional.interpolate(x, shape[1:], mode=mode, align_corners=corners)


def _row_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    rows, gamma = x.reshape(-1, m.integer("affine_size")), m.arrays.get("gamma")
    if m.layer.type == "RMSNorm":
        return functional.rms_norm(rows, rows.shape[1:], gamma, m.number("eps"))
    beta = m.arrays.get("beta")
    return functional.layer_norm(rows, rows.shape[1:], gamma, beta, m.number("eps"))


def _group_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    groups = m.integer("group") if m.layer.type == "GroupNorm" else len(x)
    affine = m.arrays.get("gamma"), m.arrays.get("beta")
    return functional.group_norm(x[None], groups, *affine, m.number("eps"))


def _batch_norm(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    gain = m.by_channel("gamma", x) / (m.by_channel("variance", x) + m.number("eps")).sqrt()
    return torch.addcmul(m.by_channel("beta", x) - m.by_channel("mean", x) * gain, x, gain)


def _gemm(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    given, k = iter(inputs), m.integer("k")
    a = (
        m.arrays["weight_a"].view((k, -1) if m.integer("trans_a") else (-1, k))
        if m.integer("constant_a")
        else next(given)
    )
    b = (
        m.arrays["weight_b"].view((-1, k) if m.integer("trans_b") else (k, -1))
        if m.integer("constant_b")
        else next(given)
    )
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    y = (a.T if m.integer("trans_a") else a) @ (b.T if m.integer("trans_b") else b)
    if (c := m.arrays.get("bias", next(given, None))) is not None:
        has_rows = m.choice("broadcast_type_c") in ("by row", "column", "matrix")
        y = y + m.number("beta") * c.view(len(y) if has_rows else 1, -1)
    return m.number("alpha") * (y.T if m.integer("output_transpose") else y)


def _attention(m: Mirror, _: Sizes, *inputs: Tensor) -> Tensor:
    given, mask = (inputs[:-1], inputs[-1]) if m.integer("attn_mask") else (inputs, None)

    def projected(x: Tensor, part: str) -> Tensor:
        weight = m.arrays[f"weight_{part}"].view(-1, x.shape[-1])
        return functional.linear(x, weight, m.arrays[f"bias_{part}"])

    q, k, v = (
        torch.unflatten(
            projected(given[min(i, len(given) - 1)], part), 1, (m.integer("num_heads"), -1)
        ).transpose(0, 1)
        for i, part in enumerate("qkv")
    )
    scale = m.number("scale") or None
    y = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return projected(y.transpose(0, 1).flatten(1), "out")


def _sdpa(
    m: Mirror, _: Sizes, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    scale = m.number("scale") or None
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def _hard_sigmoid(m: Mirror, _: Sizes, x: Tensor) -> Tensor:
    return functional.hardtanh(x * m.number("alpha") + m.number("beta"), 0, 1)


_RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(w.STATIC_INT8, _weighted),
    **dict.fromkeys(("Deconvolution", "DeconvolutionDepthWise"), _deconvolution),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _row_norm),
    **dict.fromkeys(("GroupNorm", "InstanceNorm"), _group_norm),
    "BatchNorm": _batch_norm,
    "BinaryOp": _binary,
    "Clip": lambda m, _, x: x.clamp(m.number("min"), m.number("max")),
    "Concat": lambda m, _, *inputs: torch.cat(inputs, m.integer("axis")),
    "Dropout": lambda m, _, x: x * m.number("scale"),
    "ELU": lambda m, _, x: functional.elu(x, m.number("alpha")),
    "Eltwise": _eltwise,
    "Erf": lambda _, __, x: x.erf(),
    "GELU": lambda m, _, x: functional.gelu(
        x, approximate="tanh" if m.integer("fast_gelu") else "none"
    ),
    "Gemm": _gemm,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda m, shape, x: x * _hard_sigmoid(m, shape, x),
    "Interp": _interp,
    "MatMul": lambda m, _, a, b: a @ (b.mT if m.integer("trans_b") else b),
    "Mish": lambda _, __, x: functional.mish(x),
    "MultiHeadAttention": _attention,
    "Permute": lambda m, _, x: x.permute(
        [*itertools.permutations(range(x.ndim))][m.integer("order_type")]
    ),
    "Pooling": _pooling,
    "PReLU": lambda m, _, x: x.where(x > 0, x * m.by_channel("data", x)),
    "Reduction": _reduction,
    "ReLU": lambda m, _, x: functional.leaky_relu(x, m.number("slope")),
    "SDPA": _sdpa,
    "Sigmoid": lambda _, __, x: x.sigmoid(),
    "Softmax": lambda m, _, x: x.softmax(m.integer("axis")),
    "Softplus": lambda _, __, x: functional.softplus(x),
    "Swish": lambda _, __, x: functional.silu(x),
    "TanH": lambda _, __, x: x.tanh(),
    "UnaryOp": lambda m, _, x: _operation(m)(x),
}
