"""Values onto the grid and back, with ``real = scale * (q - zero_point)``."""

from typing import Any

import torch
from torch import Tensor

from ._errors import ObserverError
from ._readable import readable
from ._spec import QuantSpec, middle

_ALMOST_HALF = 0.5 - 2.0**-25  # Adding 0.5 itself would round 0.49999997 up.


def quantize(
    x: Tensor, scale: Tensor | float, spec: QuantSpec, zero_point: Tensor | int | None = None
) -> Tensor:
    """Return ``clamp(round(x / scale) + zero_point)`` as `spec.dtype`, in the shape of `x`.

    `scale` and `zero_point` have one element, or ``x.shape[spec.axis]`` of them. A symmetric spec
    needs no zero point. `x` must hold no NaN.
    """
    scale, zero_point = _broadcastable(x, scale, zero_point, spec)
    x = x.detach().float()
    q = _nearest(x, scale, spec).add_(zero_point)
    return q.clamp_(spec.qmin, spec.qmax).to(spec.dtype)


def dequantize(
    q: Tensor, scale: Tensor | float, spec: QuantSpec, zero_point: Tensor | int | None = None
) -> Tensor:
    """Return ``scale * (q - zero_point)`` as float32. The arguments are those of `quantize`."""
    scale, zero_point = _broadcastable(q, scale, zero_point, spec)
    return (q.float() - zero_point) * scale


def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec, shifted: bool = False
) -> Tensor:
    """``dequantize(quantize(x))`` in the dtype of `x`, with gradients for `x` and `scale`.

    A symmetric grid has zero in its middle, unless it is `shifted`.
    """
    scale = along_axis(scale, x, spec)
    offset = None if spec.symmetric and not shifted else along_axis(zero_point.float(), x, spec)
    values = x.float()
    if torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad):
        y: Tensor = _StraightThrough.apply(values, scale, offset, spec)
    else:
        y = _saturate(_nearest(values, scale, spec), offset, spec).mul_(scale)
    return y.to(x.dtype)


def along_axis(values: Tensor, x: Tensor, spec: QuantSpec) -> Tensor:
    """Shape one value, or one per channel, so that it broadcasts against `x`."""
    if spec.axis is None:
        if values.numel() != 1:
            raise ObserverError(
                f"Got {values.numel()} scales for a spec with one per tensor. Give the spec the "
                "axis that they belong to, as in QuantSpec(axis=0)."
            )
        return values.reshape(())
    channels = channel_count(x, spec.axis)
    if values.numel() not in (1, channels):
        raise ObserverError(
            f"Got {values.numel()} scales for the {channels} channels on axis {spec.axis} of a "
            f"tensor of shape {tuple(x.shape)}. Use one quantizer per tensor."
        )
    shape = [1] * x.ndim
    shape[spec.axis] = values.numel()
    return values.reshape(shape)


def channel_count(x: Tensor, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ObserverError(
            f"A tensor of shape {tuple(x.shape)} has no axis {axis}. Correct the axis of the spec."
        )
    return x.shape[axis]


def _broadcastable(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int | None, spec: QuantSpec
) -> tuple[Tensor, Tensor]:
    if zero_point is None:
        if not spec.symmetric:
            raise ValueError("An affine spec needs zero_point=, as calculate_qparams() gives it.")
        zero_point = middle(spec)

    def shaped(values: Tensor | float) -> Tensor:
        return along_axis(torch.as_tensor(values, dtype=torch.float32, device=x.device), x, spec)

    return shaped(scale), shaped(zero_point)


def _nearest(x: Tensor, scale: Tensor, spec: QuantSpec) -> Tensor:
    """Whole float32 steps from zero, as a new tensor."""
    if spec.rounding == "half_even":
        return (x / scale).round_()
    # ncnn multiplies by the reciprocal. Near a half, dividing could give the other step.
    return (x * scale.reciprocal()).abs_().add_(_ALMOST_HALF).floor_().copysign_(x)


def _saturate(steps: Tensor, offset: Tensor | None, spec: QuantSpec) -> Tensor:
    """Limit whole steps from zero to the grid, as a new tensor. No offset means the middle."""
    if offset is None:
        return steps.clamp(spec.qmin - middle(spec), spec.qmax - middle(spec))
    return (steps + offset).clamp_(spec.qmin, spec.qmax).sub_(offset)


def _nothing_clips(steps: Tensor, spec: QuantSpec) -> bool:
    """A shortcut for weights, whose scales mostly span them: it saves half of the passes."""
    if spec.axis is None or not spec.symmetric or not readable(steps):
        return False
    limit = spec.qmax - middle(spec)
    return float(steps.amax()) <= limit and float(steps.amin()) >= -limit


class _StraightThrough(torch.autograd.Function):
    """Rounding counts as the identity (Esser et al. 2020, "Learned Step Size Quantization", eq. 3).

    Built from vectorised passes, and keeps one byte per value unless the scale is learned.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, offset: Tensor | None, spec: QuantSpec
    ) -> Tensor:
        steps, inside = _nearest(x, scale, spec), None
        if not _nothing_clips(steps, spec):
            # Judged after rounding, so that an ulp cannot cost the greatest weight its gradient.
            rounded, steps = steps, _saturate(steps, offset, spec)
            inside = rounded.eq_(steps)
        error = None  # Minus the slope of the output over the scale.
        if ctx.needs_input_grad[1]:
            error = x / scale
            if inside is not None:  # The clamp keeps an infinite value from turning into NaN.
                error.clamp_(-512, 512).mul_(inside)
            error.sub_(steps)
        ctx.save_for_backward(None if inside is None else inside.bool().to(torch.uint8), error)
        ctx.scale_shape = scale.shape
        # Compiled by torch 2.11, an output that was written in place gets a gradient of zero.
        return steps * scale if torch.compiler.is_compiling() else steps.mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        inside, error = ctx.saved_tensors
        for_x = for_scale = None
        if ctx.needs_input_grad[0]:
            for_x = grad if inside is None else grad * inside
        if error is not None:  # Embeddings can have sparse gradients.
            for_scale = -(grad * error).to_dense().sum_to_size(ctx.scale_shape)
        return for_x, for_scale, None, None
