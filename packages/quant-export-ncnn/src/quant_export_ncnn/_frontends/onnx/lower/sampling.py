"""Rules for resizing and sampling.

Each axis of a `Resize` is a matrix. If ncnn's `Interp` has the same matrices it does the work, and
otherwise they are applied as they are.
"""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from ...._ncnn.graph import Array
from .indexing import MOST_SELECTOR_VALUES, concat, crop, mixed, planes, take
from .op import Op, rule
from .sizes import Dim, is_dynamic, on_sample, plain, require_equal
from .tensor import Layout, Tensor, UnsupportedError, Value, as_blob, lead_of, where

_MOST_DENOMINATOR, _MOST_REGIONS = 1024, 300
_TRANSFORMS = [
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
]


@dataclass(frozen=True, kw_only=True)
class _Axis:
    """ONNX's attributes, for one axis. The defaults are those of ncnn's `Interp`."""

    size: int
    count: int
    scale: float
    mode: str
    transform: str = "half_pixel"
    nearest: str = "floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    region: tuple[float, float] = (0, 1)

    def places(self) -> Array:
        """Each output's place in the input. It is float32, which decides where a tie falls."""
        size, count, scale = self.size, self.count, np.float32(self.scale)
        out = np.arange(count, dtype=np.float32)
        match self.transform:
            case "asymmetric":
                return out / scale
            case "tf_half_pixel_for_nn":
                return (out + 0.5) / scale
            case "align_corners":
                return out * (size - 1) / max(count - 1, 1)
            case "tf_crop_and_resize":
                share = out / (count - 1) if count > 1 else out + 0.5
                return (self.region[0] + share * (self.region[1] - self.region[0])) * (size - 1)
            case "pytorch_half_pixel" if count == 1:
                return out
            case "half_pixel_symmetric":
                return size / 2 * (1 - count / (scale * size)) + (out + 0.5) / scale - 0.5
        return (out + 0.5) / scale - 0.5

    def taps(self) -> tuple[Array, Array]:
        """The inputs that each output is made of, and their weights, as a row for each output."""
        places = self.places()[:, None].astype(np.float64)
        if self.mode == "nearest":
            rounded = {
                "floor": np.floor(places),
                "ceil": np.ceil(places),
                "round_prefer_floor": np.ceil(places - 0.5),
                "round_prefer_ceil": np.floor(places + 0.5),
            }[self.nearest]
            return rounded.clip(0, self.size - 1).astype(int), np.ones_like(places)
        stretch = min(self.scale, 1) if self.antialias else 1
        reach = int(np.ceil((2 if self.mode == "cubic" else 1) / stretch))
        indices = np.floor(places).astype(int) + np.arange(1 - reach, reach + 1)
        d, a = np.abs(indices - places) * stretch, self.cubic
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            far = np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
            weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < self.size))
        sums = weights.sum(1, keepdims=True)
        return indices.clip(0, self.size - 1), weights / np.where(sums, sums, 1)

    def matrix(self) -> Array:
        if self.size * self.count > MOST_SELECTOR_VALUES:
            raise UnsupportedError(
                f"resizes an axis from {self.size:,} to {self.count:,} with "
                f"coordinate_transformation_mode={self.transform!r}, which ncnn has no form of"
            )
        matrix, (indices, weights) = np.zeros((self.count, self.size)), self.taps()
        np.add.at(matrix, (np.arange(self.count)[:, None], indices), weights)
        return matrix

    def is_like(self, other: "_Axis") -> bool:
        probe = np.random.default_rng(0).random(self.size)
        a, b = (
            (probe[indices] * weights).sum(1) for indices, weights in (self.taps(), other.taps())
        )
        return bool(np.abs(a - b).max() < 1e-4)

    def fits_interp(self, corners: bool) -> bool:
        transform = "align_corners" if corners else "half_pixel"
        own = _Axis(size=self.size, count=self.count, scale=self.count / self.size, mode=self.mode)
        if self.mode == "nearest":  # It multiplies by the inverse, which rounds otherwise.
            places = np.arange(self.count, dtype="f") * (
                np.float32(self.size) / np.float32(self.count)
            )
            return np.array_equal(places.astype(int).clip(0, self.size - 1), self.taps()[0].ravel())
        # Its kernels read whole groups of neighbours.
        is_wide = self.size >= (4 if self.mode == "cubic" else 2) and (
            self.count > 1 or not corners
        )
        return is_wide and self.is_like(replace(own, transform=transform))


def _new_sizes(op: Op) -> tuple[dict[int, Dim], Array]:
    """The size that each of the op's axes gets, and the scales if it has those."""
    x, is_old = op.x, op.opset < 11 or op.node.op_type == "Upsample"
    axes = [axis % x.ndim for axis in op.get("axes", range(x.ndim))]
    scales = np.asarray(op.get("scales", op.constant(1 if is_old else 2, ())), np.float32)
    if not scales.size:
        return dict(zip(axes, map(plain, op.constant(3)), strict=True)), scales
    counts = {}
    for axis, scale in zip(axes, scales, strict=True):
        size, ratio = x.shape[axis], Fraction(float(scale))
        if is_dynamic(size) and ratio.denominator <= _MOST_DENOMINATOR:
            counts[axis] = size * ratio // 1
            if (size * ratio).value == on_sample([counts[axis]])[0]:
                # ncnn takes the scale from the two sizes, so it must give a whole number.
                require_equal(size * ratio.numerator % ratio.denominator, 0)
                continue
        counts[axis] = int(np.float32(int(size)) * scale)
    return counts, scales


def _axes(op: Op, sizes: dict[int, Dim], scales: Array) -> dict[int, _Axis]:
    """The axes that change, as they are on the sample."""
    x, is_old = op.x, op.opset < 11 or op.node.op_type == "Upsample"
    axes, shape, counts = list(sizes), on_sample(x.shape), np.array(on_sample(sizes.values()))
    old = np.array([shape[axis] for axis in axes], np.float32)
    policy = op.require("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if not scales.size:
        scales = counts.astype(np.float32) / old
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            counts = np.floor(old * scales + 0.5)
    transform = (
        "asymmetric" if is_old else op.require("coordinate_transformation_mode", *_TRANSFORMS)
    )
    is_cropping = transform == "tf_crop_and_resize"
    regions = op.constant(1).reshape(2, -1).T if is_cropping else [(0, 1)] * len(axes)
    return {
        axis: _Axis(
            size=shape[axis],
            count=int(count),
            scale=float(scale),
            mode=op.require("mode", "nearest", "linear", "bilinear", "cubic").removeprefix("bi"),
            transform=transform,
            nearest=op.get("nearest_mode", "round_prefer_floor")
            if not is_old
            else "floor"
            if scale >= 1
            else "ceil",
            cubic=op.get("cubic_coeff_a", -0.75),
            antialias=bool(op.get("antialias")),
            exclude_outside=bool(op.get("exclude_outside")),
            region=(region[0], region[1]),
        )
        for axis, count, scale, region in zip(axes, counts, scales, regions, strict=True)
        if scale != 1 or tuple(region) != (0, 1) or _may_differ(sizes[axis], x.shape[axis])
    }


def _may_differ(a: Dim, b: Dim) -> bool:
    return is_dynamic(a, b) and a != b


def _resize_any_size(x: Tensor, axes: dict[int, _Axis], sizes: dict[int, Dim]) -> Tensor | None:
    """The result by an `Interp`, if that has the op's matrices at every size."""
    first = next(iter(axes.values()))
    corners = first.transform == "align_corners"
    if first.mode == "nearest":
        factors = [sizes[axis] // x.shape[axis] for axis in axes]
        fits = (first.transform, first.nearest) == ("asymmetric", "floor") or all(
            sizes[axis] == factor * x.shape[axis]
            and not is_dynamic(factor)
            and not corners
            and replace(each, size=3, count=3 * factor).fits_interp(False)
            for (axis, each), factor in zip(axes.items(), factors, strict=True)
        )
    else:
        is_plain = not first.antialias and not first.exclude_outside
        is_plain &= first.mode == "linear" or first.cubic == _Axis.cubic
        fits = (
            is_plain
            and first.transform in _TRANSFORMS[:4]
            and all(
                x.shape[axis] >= (4 if first.mode == "cubic" else 2)
                and (first.transform == "half_pixel" or sizes[axis] >= 2)
                for axis in axes
            )
        )
    if not fits or len(axes) > 2:
        return None
    others, *inner = planes(x, list(axes)).groups
    layout = Layout(x.net, [others, *filter(None, inner)])
    blob = x.net.resize(layout.blob(x), first.mode, [sizes[axis] for axis in axes], corners)
    return layout.tensor(blob, [sizes[i] if i in axes else n for i, n in enumerate(x.shape)])


@rule("Resize", "Upsample")
def _resize(op: Op) -> Value:
    sizes, scales = _new_sizes(op)
    x, axes = op.x, _axes(op, sizes, scales)
    if is_dynamic(*(size for axis in axes for size in (sizes[axis], x.shape[axis]))):
        is_stretched = op.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        is_whole = all(abs(each.size * each.scale - each.count) < 1e-3 for each in axes.values())
        if is_stretched and is_whole and (result := _resize_any_size(x, axes, sizes)):
            return result
        for axis in axes:
            require_equal(sizes[axis], *on_sample([sizes[axis]]))
        x = x.expand([int(n) if axis in axes else n for axis, n in enumerate(x.shape)])
    for corners in (False, True) if len(axes) == 2 else ():
        if all(each.fits_interp(corners) for each in axes.values()):
            layout, (rows, columns) = planes(x, list(axes)), axes.values()
            blob = x.net.resize(layout.blob(x), rows.mode, (rows.count, columns.count), corners)
            shape = [axes[i].count if i in axes else size for i, size in enumerate(x.shape)]
            x = layout.tensor(blob, shape)
            break
    else:
        for axis, each in axes.items():
            is_nearest = each.mode == "nearest"
            x = (
                take(x, axis, each.taps()[0].ravel())
                if is_nearest
                else mixed(x, axis, each.matrix())
            )
    for axis, each in axes.items():
        if each.transform == "tf_crop_and_resize":
            inside = (each.places() >= 0) & (each.places() <= each.size - 1)
            outside = np.float32(op.get("extrapolation_value", 0))
            x = where(inside.reshape(-1, *[1] * (x.ndim - axis - 1)), x, outside)
    return x


@rule("GridSample")
def _grid_sample(op: Op) -> Value:
    mode = op.get("mode", "linear").removeprefix("bi")
    border, corners = (
        op.require("padding_mode", "zeros", "border", "reflection"),
        op.get("align_corners"),
    )
    net, results = lead_of(op.inputs).net, []
    if (rank := op.inputs[0].ndim) != 4 and (rank != 5 or mode == "cubic"):
        raise UnsupportedError(f"samples {rank - 2} axes with mode={mode!r}, which ncnn cannot")
    for index in range(op.inputs[0].shape[0]):
        x, grid = (as_blob(net, crop(v, 0, index, index + 1), v.shape[1:]) for v in op.inputs)
        blob = net.sample(x, grid, mode, border, bool(corners))
        results.append(Tensor.of(net, blob, (1, *blob.shape)))
    return concat(results, 0)


@rule("RoiAlign")
def _roi_align(op: Op) -> Value:
    op.require("mode", "avg")
    net, (x, boxes, _) = lead_of(op.inputs).net, op.inputs
    if boxes.shape[0] > _MOST_REGIONS:
        raise UnsupportedError(f"has over {_MOST_REGIONS} regions, and ncnn takes one a layer")
    usual = "half_pixel" if op.opset >= 16 else "output_half_pixel"
    sizes = op.get("output_height", 1), op.get("output_width", 1)
    params = {
        "spatial_scale": float(op.get("spatial_scale", 1)),
        "sampling_ratio": op.get("sampling_ratio", 0),
        "aligned": int(op.get("coordinate_transformation_mode", usual) == "half_pixel"),
    }
    regions = []
    for index in range(boxes.shape[0]):
        owner = 0 if x.shape[0] == 1 else int(op.constant(2)[index])
        image = as_blob(net, crop(x, 0, owner, owner + 1), x.shape[1:])
        box = as_blob(net, crop(boxes, 0, index, index + 1), [4])
        blob = net.pool_region(image, box, sizes, **params)
        regions.append(Tensor.of(net, blob, (1, *blob.shape)))
    return concat(regions, 0)
