"""What `FakeQuantize` needs to know about an observer that is not one of ours."""

import torch
from torch import Tensor

from ._errors import NotObservedError, ObserverError
from ._protocols import Observer
from ._spec import LEAST_SCALE, QuantSpec, middle


def spec_of(observer: Observer) -> QuantSpec:
    """The observer's `spec`, or the grid that it states in torch.ao's way, or the default."""
    if isinstance(spec := getattr(observer, "spec", None), QuantSpec):
        return spec
    grid = (getattr(observer, "quant_min", None), getattr(observer, "quant_max", None))
    if None in grid:
        return QuantSpec()
    affine = getattr(observer, "qscheme", None) in (
        torch.per_tensor_affine,
        torch.per_channel_affine,
    )
    for bits in range(2, 9):
        for symmetric in (False,) if affine else (False, True):
            for signed in (True, False):
                axis = getattr(observer, "ch_axis", None)
                spec = QuantSpec(bits=bits, symmetric=symmetric, signed=signed, axis=axis)
                if (spec.qmin, spec.qmax) == grid:
                    return spec
    raise ValueError(
        f"{type(observer).__name__} has the grid {grid[0]}..{grid[1]}, which is no QuantSpec. Use "
        "a whole range of 2 to 8 bits, or a symmetric one such as -127..127."
    )


def checked_qparams(observer: Observer, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """Ask for the scale and zero point, and refuse any that cannot be right on this grid."""
    name = type(observer).__name__
    low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
    if isinstance(low, Tensor) and isinstance(high, Tensor) and (low > high).all():
        # torch.ao's observers would answer with a scale of 1.
        raise NotObservedError(f"{name} has seen no values. Call it on data that reaches it.")
    scale, zero_point = (
        torch.as_tensor(t).detach().flatten() for t in observer.calculate_qparams()
    )
    scale = scale.float()
    if not len(scale) or not ((scale >= LEAST_SCALE) & scale.isfinite()).all():
        raise ObserverError(f"{name} gave the scale {scale}, which is not finite and positive.")
    if spec.axis is None and len(scale) > 1:
        raise ObserverError(
            f"{name} gave {len(scale)} scales, but its spec has no axis. Pass one, as in "
            "FakeQuantize(observer, spec=QuantSpec(axis=0))."
        )
    least, most = (middle(spec),) * 2 if spec.symmetric else (spec.qmin, spec.qmax)
    fits = (zero_point == zero_point.int().clamp(least, most)).all()
    if not fits or len(zero_point) not in (1, len(scale)):
        raise ObserverError(
            f"{name} gave the zero point {zero_point}, which does not fit {spec}. Pass the right "
            "grid, as in FakeQuantize(observer, spec=QuantSpec(symmetric=False))."
        )
    return scale, zero_point.int().expand(len(scale))
