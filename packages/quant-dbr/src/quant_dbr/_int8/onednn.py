"""oneDNN's int8 kernels, and what this CPU makes of them."""

import functools
import platform
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from quant_observers import get_qconfig

from .epilogue import Epilogue
from .grid import Grid
from .kernels import Form, Kernel

_OPS: Any = torch.ops.onednn
_MOST_SHAPES = 1024


class _Packed:
    """Weights as oneDNN wants them for each shape of input. Shapes with one layout share a copy.

    Given another layout, oneDNN would convert it in every call, at many times the cost of the call.
    """

    def __init__(self) -> None:
        self.by_shape: dict[Any, tuple[Tensor, Any]] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def add(self, shape: Any, packed: Tensor, geometry: Any) -> None:
        if len(self.by_shape) >= _MOST_SHAPES:
            self.by_shape.clear()
        layout = bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).tolist())
        self.by_shape[shape] = self._by_layout.setdefault(layout, packed), geometry


class OneDnn(Kernel):
    """Convolutions, with channels last. A matrix product runs as one of 1 by 1."""

    def __init__(self, filters: Tensor, form: Form) -> None:
        super().__init__(filters, form)
        self._filters = filters
        self._totals = filters.flatten(1).sum(1).float()
        self._zeros = torch.zeros_like(self._totals)
        self._zero_points = self._zeros.int()
        self._sides = [size for size in form.padding[::-1] for _ in range(2)] * any(form.padding)
        self._packed = _Packed()

    def __call__(self, q: Tensor, grid: Grid, epilogue: Epilogue, output: Grid | None) -> Tensor:
        known = epilogue.arguments
        if known is None or known[0] is not self or known[1] is not grid or known[2] is not output:
            epilogue.arguments = known = (
                self,
                grid,
                output,
                *self._arguments(grid, epilogue, output),
            )
        y = self._multiply(q, grid, known[3], known[4])
        if output is not None and output.qmax - output.qmin < 255:
            y.clamp_(output.qmin, output.qmax)
        return y

    def _arguments(self, grid: Grid, epilogue: Epilogue, output: Grid | None) -> tuple[Any, Any]:
        scale, bias = epilogue.scale, epilogue.bias
        if grid.zero_point:
            # Told of a zero point, oneDNN packs the weights again in every call.
            bias = self._zeros if bias is None else bias
            bias = torch.addcmul(bias, scale, self._totals, value=-grid.zero_point * grid.scale)
        form = (
            (1.0, 0, torch.float32) if output is None else (output.scale, output.zero_point, None)
        )
        return (scale, self._zero_points, bias), (*form, *(epilogue.activation or ("none", ())), "")

    def _multiply(self, q: Tensor, grid: Grid, weighing: Any, after: Any) -> Tensor:
        dims = len(self.form.stride)
        if pads_itself := bool(grid.zero_point and self._sides):
            q = functional.pad(q, self._sides, value=grid.zero_point)
        if dims < 2:
            q = q.unsqueeze(2) if dims else q.t()[None, :, :, None]
        if (key := (q.shape, pads_itself)) not in self._packed.by_shape:
            self._packed.add(key, *self._pack(q, pads_itself))
        packed, geometry = self._packed.by_shape[key]
        y: Tensor = _OPS.qconv_pointwise.default(
            q, grid.scale, 0, packed, *weighing, *geometry, *after
        )
        return y if dims >= 2 else y.squeeze(2) if dims else y[0, :, :, 0].t()

    def _pack(self, q: Tensor, padded: bool) -> tuple[Tensor, Any]:
        form, filters = self.form, self._filters
        added = q.ndim - filters.ndim
        filters = filters.reshape(*filters.shape[:2], *[1] * added, *filters.shape[2:])
        padding = [0] * added + [0 if padded else size for size in form.padding]
        stride, dilation = ([1] * added + list(sizes) for sizes in (form.stride, form.dilation))
        geometry = (stride, padding, dilation, form.groups)
        return _OPS.qconv_prepack(filters, self._zeros + 1, 1.0, 0, *geometry, q.shape), geometry


class OneDnnLinear(OneDnn):
    """oneDNN's linear kernel.

    Without VNNI this packs its weights in every call, and the convolution is faster.
    """

    def _multiply(self, q: Tensor, grid: Grid, weighing: Any, after: Any) -> Tensor:
        if q.shape not in self._packed.by_shape:
            self._packed.add(q.shape, _OPS.qlinear_prepack(self._filters, q.shape), None)
        packed = self._packed.by_shape[q.shape][0]
        return _OPS.qlinear_pointwise.default(q, grid.scale, 0, packed, *weighing, *after)  # type: ignore[no-any-return]


class InHalves(Kernel):
    """Two passes, each with filters so small that no two products can overflow 16 bits."""

    def __init__(self, filters: Tensor, form: Form) -> None:
        super().__init__(filters, form)
        half = filters >> 1
        self._halves = OneDnn(half, form), OneDnn(filters - half, form)

    def __call__(self, q: Tensor, grid: Grid, epilogue: Epilogue, output: Grid | None) -> Tensor:
        y = self._halves[0](q, grid, Epilogue(epilogue.scale, epilogue.bias), None)
        y.add_(self._halves[1](q, grid, Epilogue(epilogue.scale), None))
        return epilogue.finish_(y, output)


def has_headroom(filters: Tensor, groups: int) -> bool:
    """Whether the filters are exact on a CPU that adds two products in 16 bits."""
    if filters.shape[1] == 1:  # A depthwise kernel widens first. Any other may pair positions.
        return groups == len(filters) > 1 or int(filters.int().abs().max()) <= 64
    observer: Any = get_qconfig("x86").weight().observer  # It knows which weights are paired.
    observer(filters)
    return bool((observer.min_val >= -128).all() and (observer.max_val <= 128).all())


@functools.cache
def support() -> Literal["exact", "saturates", "none"]:
    """Found by trying: ONEDNN_MAX_CPU_ISA and virtual machines make the CPU's flags no guide."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "none"
    try:
        return "exact" if _is_right(127) else "saturates" if _is_right(64) else "none"
    except (AttributeError, RuntimeError):
        return "none"


def _is_right(weight: int) -> bool:
    grid, size = Grid(1.0, 0, 0, 255, False, False), 64
    kernels = ((OneDnnLinear, Form()), (OneDnn, Form("conv", 1, (1, 1), (0, 0), (1, 1))))
    for kind, form in kernels:
        shape = (size, size, *[3] * len(form.stride))
        filters = torch.full(shape, weight, dtype=torch.int8, device="cpu")
        ones = torch.ones(size, dtype=torch.float32, device="cpu")
        y = kind(filters, form)(
            torch.full_like(filters, 255, dtype=torch.uint8), grid, Epilogue(ones), None
        )
        if not (y == 255 * weight * filters[0].numel()).all():
            return False
    return True
