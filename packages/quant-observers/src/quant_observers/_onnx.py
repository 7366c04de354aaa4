"""A fake quantizer as ONNX's QuantizeLinear and DequantizeLinear, for both of torch's exporters."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ._arithmetic import along_axis, fake_quantize
from ._spec import QuantSpec


def _tracing() -> bool:
    return getattr(torch.jit, "is_tracing", bool)()  # torch is removing its tracer, name by name.


def export_format() -> Literal["onnx", "torch"] | None:
    """How the model is being written out, if it is. That must leave it unchanged."""
    if not torch.compiler.is_exporting() and not _tracing():
        return None
    return "onnx" if torch.onnx.is_in_onnx_export() else "torch"


# Dynamo must run this, not trace it: it would take every torch.compile for an export (torch 2.11)
# and none for ONNX. This is `assume_constant_result` without the import of the compiler.
export_format._dynamo_marked_constant = True  # type: ignore[attr-defined]


def quantize_dequantize(x: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec) -> Tensor:
    y, traced = x.float(), _tracing()
    # QuantizeLinear saturates at the limits of its type only. Clipping ahead of it keeps the pair
    # adjacent, which is the pattern that runtimes fuse.
    if spec.symmetric or spec.bits < 8:
        low, high = (along_axis((q - zero_point) * scale, x, spec) for q in (spec.qmin, spec.qmax))
        if traced or spec.axis is not None:
            y = y.clamp(low, high)
        else:  # onnxscript makes an invalid graph of two clamps of one tensor.
            y = torch.onnx.ops.symbolic("Clip", (y, low, high), dtype=y.dtype, shape=y.shape)
    zero_point = zero_point.to(spec.dtype)
    if spec.axis is None:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    if traced:
        y = _Traced.apply(y, scale, zero_point, spec)
    else:
        attributes: dict[str, Any] = {} if spec.axis is None else {"axis": spec.axis}
        for op, dtype in (("QuantizeLinear", spec.dtype), ("DequantizeLinear", torch.float32)):
            inputs = (y, scale, zero_point)
            y = torch.onnx.ops.symbolic(op, inputs, attributes, dtype=dtype, shape=x.shape)
    return y.to(x.dtype)


class _Traced(torch.autograd.Function):
    """The Q/DQ nodes for ``dynamo=False``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec) -> Tensor:
        return fake_quantize(x, scale, zero_point, spec)

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero_point: Any, spec: QuantSpec) -> Any:
        attributes = {} if spec.axis is None else {"axis_i": spec.axis}
        q = graph.op("QuantizeLinear", x, scale, zero_point, **attributes)
        return graph.op("DequantizeLinear", q, scale, zero_point, **attributes).setType(x.type())


def quantize_clip_dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec, channel_scale: Tensor | None
) -> Tensor:
    """The nodes for a fitted input. Its integers are clipped, at limits that suit all channels."""
    axis, zero_point = None, zero_point.to(spec.dtype)
    if channel_scale is None:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    else:
        axis, scale = x.ndim - channel_scale.ndim, scale / channel_scale.flatten()
        zero_point = zero_point.repeat(len(scale) // len(zero_point))
    low, high = (zero_point.new_full((), end) for end in (spec.qmin, spec.qmax))
    y: Tensor
    if _tracing():
        y = _TracedClipping.apply(x.float(), scale, zero_point, low, high, axis)
    else:
        attributes: dict[str, Any] = {} if axis is None else {"axis": axis}
        op, grid = partial(torch.onnx.ops.symbolic, shape=x.shape), (scale, zero_point)
        q = op("QuantizeLinear", (x.float(), *grid), attributes, dtype=spec.dtype)
        q = op("Clip", (q, low, high), dtype=spec.dtype)
        y = op("DequantizeLinear", (q, *grid), attributes, dtype=torch.float32)
    return y.to(x.dtype)


class _TracedClipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *grid: Any) -> Tensor:
        scale, zero_point, low, high, axis = grid
        if axis is not None:
            scale, zero_point = (t.view(-1, *[1] * (x.ndim - axis - 1)) for t in grid[:2])
        q = ((x / scale).round() + zero_point).clamp(low.float(), high.float())
        return (q - zero_point) * scale  # type: ignore[no-any-return]

    @staticmethod
    def symbolic(graph: Any, x: Any, *grid: Any) -> Any:
        scale, zero_point, low, high, axis = grid
        attributes = {} if axis is None else {"axis_i": axis}
        q = graph.op("QuantizeLinear", x, scale, zero_point, **attributes)
        q = graph.op("Clip", q, low, high)
        return graph.op("DequantizeLinear", q, scale, zero_point, **attributes).setType(x.type())
