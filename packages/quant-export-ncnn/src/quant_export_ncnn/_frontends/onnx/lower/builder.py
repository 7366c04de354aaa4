"""Named builders for ncnn's layers, which keep track of each blob's shape."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ...._ncnn.caches import appending
from ...._ncnn.graph import Array, Layer, new_layer
from ...._ncnn.schema import (
    EQUAL_SHARE,
    FLOAT_MAX,
    PARAMS,
    SAME_UPPER,
    SIZE_READERS,
    TO_THE_END,
    Param,
    size_params,
)
from .expressions import Blob, Expressions
from .sizes import (
    Assumptions,
    Dim,
    Shape,
    Size,
    bounds,
    broadcast,
    is_dynamic,
    on_sample,
    plain,
    quotient,
    smaller,
)

# For each field of a `Window`, the params of its axes, innermost first.
_WINDOW_PARAMS = (
    ("kernel_w", "kernel_h", "kernel_d"),
    ("stride_w", "stride_h", "stride_d"),
    ("dilation_w", "dilation_h", "dilation_d"),
    ("pad_left", "pad_top", "pad_front"),
    ("pad_right", "pad_bottom", "pad_behind"),
)
_OUTPUT_PADS = ("output_pad_right", "output_pad_bottom", "output_pad_behind")


class Window(NamedTuple):
    """How a kernel moves. Each field has a value for each spatial axis, outermost first."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Dim]
    after: Sequence[Dim]


class Forms(NamedTuple):
    """Which of ncnn's newer layers may be written.

    Attributes:
        sdpa: Whether attention becomes one layer.
        own_caches: Whether that layer also keeps a decoder's keys and values.
    """

    sdpa: bool = False
    own_caches: bool = False


def _finite(number: float) -> float:
    return float(np.float32(min(max(number, -FLOAT_MAX), FLOAT_MAX)))


class Builder:
    """A blob may be read often, or never: `tidy` sees to both. Equal layers are made once.

    Attributes:
        assumptions: The conditions on dynamic sizes. Its owner is the node that is being lowered.
        owners: The node that each layer was made for, by its name.
        ramps: The first value and the step of each blob that is known to count up, or to repeat.
        growing: The inputs that may be empty, such as a decoder's cache. Only `append` takes those.
        appended: For each result of `append`, its two parts.
        cached: For those that an `SDPA` keeps as its own cache, that layer's output.
    """

    def __init__(self, forms: Forms = Forms()) -> None:  # noqa: B008 (It is frozen.)
        self.forms = forms
        self.growing: set[str] = set()
        self.appended: dict[str, tuple[Blob, Blob]] = {}
        self.cached: dict[str, Blob] = {}
        self.layers: list[Layer] = []
        self.shapes: dict[str, Shape] = {}
        self.assumptions = Assumptions()
        self.owners: dict[str, ir.Node] = {}
        self.ramps: dict[str, tuple[Dim, int]] = {}
        self._inputs: list[Blob] = []
        self._made: dict[object, Layer] = {}
        self._ages: dict[str, int] = {}
        self._reshaped_from: dict[Blob, Blob] = {}

    def _add(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shapes: Sequence[Sequence[Dim]],
        params: Mapping[str, Param],
        arrays: Mapping[str, Array],
    ) -> list[Blob]:
        name, age = f"{kind.lower()}_{len(self.layers)}", len(self.layers)
        flat = {k: np.ascontiguousarray(x, np.float32).ravel() for k, x in arrays.items()}
        contents = flat["data"].tobytes() if kind == "MemoryData" else bool(flat) and age
        given = {k: int(x) if isinstance(x, np.integer | Size) else x for k, x in params.items()}
        if kind != "SDPA" or not params.get("kv_cache"):
            for x in inputs[: 1 if kind in SIZE_READERS else None]:
                self.require_values(x)
        reads, sizes = tuple(x.name for x in inputs), [tuple(map(plain, x)) for x in shapes]
        key = (kind, reads, *given.items(), contents, age if kind in ("Input", "Noop") else None)
        if key not in self._made:
            names = [f"{name}_{i}" if i else name for i in range(len(shapes))]
            self._made[key] = new_layer(kind, name, reads, names, **given).with_arrays(**flat)
            self.layers.append(self._made[key])
            self.shapes.update(zip(names, sizes, strict=True))
            self._ages[name] = age
            if self.assumptions.owner:
                self.owners[name] = self.assumptions.owner
        layer = self._made[key]
        return [Blob(*x, self._ages[layer.name]) for x in zip(layer.outputs, sizes, strict=True)]

    def _one(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Sequence[Dim],
        arrays: Mapping[str, Array] | None = None,
        /,
        **params: Param,
    ) -> Blob:
        return self._add(kind, inputs, [shape], params, arrays or {})[0]

    def require_values(self, x: Blob) -> None:
        """Make it a condition that an input which may be empty is not, since ncnn would fail."""
        for size in x.shape if x.name in self.growing else ():
            if bounds(size)[0] < 1:
                self.assumptions.add(size, ">=", 1)

    def input(self, shape: Sequence[Dim], grows: bool = False) -> Blob:
        self._inputs.append(self._one("Input", [], shape))
        self.growing |= {self._inputs[-1].name} if grows else set()
        return self._inputs[-1]

    def constant(self, array: Array) -> Blob:
        """Infinity becomes the greatest float, of which zero times is still zero."""
        data = np.clip(array.astype(np.float32), -FLOAT_MAX, FLOAT_MAX)
        y = self._one("MemoryData", [], array.shape, {"data": data}, **size_params(array.shape))
        values = data.ravel()
        if values.size == max(data.shape) and not values[0] % 1 and (np.diff(values) == 1).all():
            self.ramps[y.name] = int(values[0]), int(values.size > 1)
        return y

    def count_up(self, count: Dim) -> Blob:
        """The numbers from 0 on."""
        ones = self.reshape(self.tile(self.constant(np.ones((1, 1))), 1, count), [count])
        y = self.with_number("sub", self.cumulative_sum(ones, 0), 1, number_first=False)
        self.ramps[y.name] = 0, 1
        return y

    def as_floats(self, integers: Blob) -> Blob:
        """The values of an input that ncnn is given as int32."""
        return self._one("Dequantize", [integers], integers.shape, {"scale": np.ones(1)})

    def alias(self, x: Blob) -> Blob:
        """The same values under a new name."""
        return self._one("Noop", [x], x.shape)

    def reshape(self, x: Blob, shape: Sequence[Dim]) -> Blob:
        x = x if x.shape == tuple(shape) else self._reshaped_from.get(x, x)
        if x.shape == tuple(shape):
            return x
        sizes = list(shape)
        if is_dynamic(*sizes):
            sizes[[*map(is_dynamic, sizes)].index(True)] = -1
        if is_dynamic(*sizes):
            text = (write := Expressions(x, self._inputs))(*reversed(sizes))
            y = self._one("Reshape", write.inputs, shape, shape_expr=text)
        else:
            y = self._one("Reshape", [x], shape, **size_params(tuple(sizes)))
        self._reshaped_from[y] = x
        if x.name in self.ramps:
            self.ramps[y.name] = self.ramps[x.name]
        return y

    def relabel(self, x: Blob, shape: Sequence[Dim]) -> Blob:
        """The same blob, with other expressions for sizes that are assumed to be equal."""
        y = x._replace(shape=tuple(shape))
        if x in self._reshaped_from:
            self._reshaped_from[y] = self._reshaped_from[x]
        return y

    def permute(self, x: Blob, order: Sequence[int]) -> Blob:
        kind = list(itertools.permutations(range(len(order)))).index(tuple(order))
        return self._one("Permute", [x], [x.shape[axis] for axis in order], order_type=kind)

    def shuffle_channels(self, x: Blob, groups: int) -> Blob:
        return self._one("ShuffleChannel", [x], x.shape, group=groups)

    def shuffle_pixels(self, x: Blob, factor: int, blocks_first: bool) -> Blob:
        shape = x.shape[0] // factor**2, x.shape[1] * factor, x.shape[2] * factor
        return self._one("PixelShuffle", [x], shape, upscale_factor=factor, mode=int(blocks_first))

    def crop(self, x: Blob, axis: int, start: Dim, stop: Dim) -> Blob:
        shape, size = _with(x.shape, axis, stop - start), x.shape[axis]
        first, last = _place(start, size), _place(stop, size)
        if last is None and (most := bounds(stop)[1]) < TO_THE_END:
            last = int(most) if stop == smaller(int(most), size) else None  # ncnn clamps it too.
        if first is None or last is None:
            write = Expressions(x, self._inputs)
            texts = {"starts_expr": write(start), "ends_expr": write(stop), "axes_expr": str(axis)}
            # Releases before 2026 misread a text that has no comma, if another follows it.
            params = {key: x if "," in x else f"+({x},0)" for key, x in texts.items()}
            if x.shape[0] != 1 and len(shape) < 4 and self.growing & {y.name for y in write.inputs}:
                # To unpack `x`, ncnn would copy the empty input too, and take that for a failure.
                whole = self.crop(self.reshape(x, (1, *x.shape)), axis + 1, start, stop)
                y = self.reshape(whole, shape)
            else:
                y = self._one("Crop", write.inputs, shape, **params)
        else:
            y = self._one("Crop", [x], shape, starts=(first,), ends=(last,), axes=(axis,))
        if x.name in self.ramps and size == math.prod(x.shape):
            value, step = self.ramps[x.name]
            self.ramps[y.name] = value + start * step, step
        return y

    def flip(self, x: Blob, axis: int) -> Blob:
        return self._one("Flip", [x], x.shape, axes=(axis,))

    def tile(self, x: Blob, axis: int, count: Dim) -> Blob:
        shape = _with(x.shape, axis, x.shape[axis] * count)
        if not is_dynamic(count):
            return self._one("Tile", [x], shape, axis=axis, tiles=count)
        # `Tile` takes no expression, and a row that is resized to more rows repeats as well.
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
        rows = self.resize(self.reshape(x, (outer, 1, inner)), "nearest", (count, inner), False)
        return self.reshape(rows, shape)

    def concat(self, parts: Sequence[Blob], axis: int) -> Blob:
        shape = _with(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self._one("Concat", parts, shape, axis=axis)

    def append(self, past: Blob, new: Blob, axis: int) -> Blob:
        """Add a `Concat` whose first part is an input that may be empty."""
        widening, joining = appending("", past.name, new.name, "", axis)
        params = {name: joining.get(name) for name in ("axis", "featmask")}
        parts = [past._replace(shape=()), self._one(widening.type, [new], new.shape)]
        shape = _with(past.shape, axis, past.shape[axis] + new.shape[axis])
        y = self._one(joining.type, parts, shape, **params)
        self.appended[y.name] = past, new
        return y

    def pad(self, x: Blob, sides: Sequence[int], mode: str, value: float) -> Blob:
        """Add a `Padding`. `sides` are the top, bottom, left and right of each channel."""
        shape = x.shape[0], x.shape[1] + sum(sides[:2]), x.shape[2] + sum(sides[2:])
        params = dict(zip(("top", "bottom", "left", "right"), sides, strict=True))
        return self._one("Padding", [x], shape, **params, mode=mode, value=_finite(value))

    def unary(self, kind: str, x: Blob) -> Blob:
        return self._one("UnaryOp", [x], x.shape, op_type=kind)

    def activation(self, kind: str, x: Blob, *arguments: float) -> Blob:
        """Add an activation.

        `kind` is ncnn's type, and the arguments are its params in their order.
        """
        values = arguments if kind == "GELU" else map(_finite, arguments)
        return self._one(
            kind, [x], x.shape, **dict(zip(PARAMS.get(kind, ()), values, strict=False))
        )

    def binary(self, kind: str, a: Blob, b: Blob) -> Blob:
        """Add a `BinaryOp`. Both have one rank, since ncnn lines up others by guessing."""
        shape = broadcast(a.shape, b.shape)
        return self._one("BinaryOp", [a, b], shape, op_type=kind)

    def with_number(self, kind: str, x: Blob, number: float, number_first: bool) -> Blob:
        kind = f"r{kind}" if number_first and kind in ("sub", "div", "pow") else kind
        y = self._one("BinaryOp", [x], x.shape, op_type=kind, with_scalar=1, b=_finite(number))
        if x.name in self.ramps and kind == "add" and not number % 1:
            self.ramps[y.name] = self.ramps[x.name][0] + int(number), self.ramps[x.name][1]
        return y

    def reduce(self, kind: str, x: Blob, axes: Sequence[int]) -> Blob:
        if len(x.shape) == 3 and tuple(axes) == (1, 2) and kind in ("max", "mean"):
            return self._one("Pooling", [x], x.shape[:1], pooling_type=kind, global_pooling=1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        params = {"reduce_all": 0, "keepdims": 1, "fixbug0": 1}
        return self._one("Reduction", [x], shape, operation=kind, axes=tuple(axes), **params)

    def softmax(self, x: Blob, axis: int) -> Blob:
        return self._one("Softmax", [x], x.shape, axis=axis, fixbug0=1)

    def cumulative_sum(self, x: Blob, axis: int) -> Blob:
        return self._one("CumulativeSum", [x], x.shape, axis=axis)

    def normalize_rows(self, x: Blob, epsilon: float, centred: bool) -> Blob:
        kind = "LayerNorm" if centred else "RMSNorm"
        width = on_sample(x.shape)[-1]  # Without weights, ncnn takes it from the blob.
        return self._one(kind, [x], x.shape, affine_size=width, eps=float(epsilon), affine=0)

    def normalize_groups(self, x: Blob, groups: int, epsilon: float) -> Blob:
        params = {"group": groups, "channels": x.shape[0], "eps": float(epsilon), "affine": 0}
        return self._one("GroupNorm", [x], x.shape, **params)

    def prelu(self, x: Blob, slopes: Array) -> Blob:
        """Add a `PReLU`, with a slope for each index of the first axis."""
        return self._one("PReLU", [x], x.shape, {"data": slopes}, num_slope=slopes.size)

    def matmul(self, a: Blob, b: Blob, b_is_transposed: bool) -> Blob:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
        shape = *batch, a.shape[-2], b.shape[-2 if b_is_transposed else -1]
        return self._one("MatMul", [a, b], shape, trans_b=int(b_is_transposed))

    def attend(self, given: Sequence[Blob], scale: float, wholes: Sequence[Blob] = ()) -> Blob:
        """Add an `SDPA` of queries, keys, values and perhaps a mask.

        With `wholes`, the keys and values are only the parts that were last appended to these.
        """
        params: dict[str, Param] = {"attn_mask": len(given) - 3, "scale": _finite(scale)}
        params |= {"kv_cache": 1} if wholes else {}
        inputs = [*given, *(self.appended[x.name][0] for x in wholes)]
        shapes = [(*given[0].shape[:2], given[2].shape[2]), *(x.shape for x in wholes)]
        result, *caches = self._add("SDPA", inputs, shapes, params, {})
        self.cached.update(zip((x.name for x in wholes), caches, strict=True))
        return result

    def linear(self, x: Blob, weight: Array) -> Blob:
        """Add a linear layer over a vector or rows. `weight` is ``[outputs, inputs]``."""
        shape, params = (
            (*x.shape[:-1], len(weight)),
            {"num_output": len(weight), "weight_data_size": weight.size},
        )
        return self._one("InnerProduct", [x], shape, {"weight": weight}, **params)

    def embed(self, indices: Blob, table: Array) -> Blob:
        """Add an `Embed`. `indices` is a vector of int32."""
        params = {
            "num_output": table.shape[1],
            "input_dim": len(table),
            "weight_data_size": table.size,
        }
        return self._one(
            "Embed", [indices], (*indices.shape, table.shape[1]), {"weight": table}, **params
        )

    def convolve(
        self,
        x: Blob,
        weight: Array,
        groups: int,
        window: Window,
        sizes: Sequence[Dim],
        extra: Sequence[int] | None = None,
    ) -> Blob:
        """Add a convolution.

        `weight` is ``[outputs, inputs of a group, ...]``, and `sizes` are those of the result.

        It is transposed if `extra` says how much to add at the end of each axis.
        """
        kind = "Convolution" if extra is None else "Deconvolution"
        params = {"num_output": len(weight), "weight_data_size": weight.size}
        if groups > 1:
            kind, params["group"] = f"{kind}DepthWise", groups
        params |= _window_params(window)
        params.update(zip(_OUTPUT_PADS, reversed(extra or ()), strict=False))
        kind += {1: "1D", 2: "", 3: "3D"}[len(sizes)]
        return self._one(kind, [x], (len(weight), *sizes), {"weight": weight}, **params)

    def convolve_deformed(self, x: Sequence[Blob], weight: Array, window: Window) -> Blob:
        """Add a `DeformableConv2D` of an input, its offsets and perhaps a mask."""
        params = {"num_output": len(weight), "weight_data_size": weight.size}
        shape, arrays = (len(weight), *x[1].shape[1:]), {"weight": weight}
        return self._one("DeformableConv2D", x, shape, arrays, **params, **_window_params(window))

    def pool(
        self, kind: str, x: Blob, window: Window, sizes: Sequence[Dim], counts_pads: bool
    ) -> Blob:
        params: dict[str, Param] = {"pooling_type": kind, "pad_mode": "valid"}
        params["avgpool_count_include_pad"] = int(counts_pads)
        if window.before[-1] < 0:
            params["pad_mode"] = "same upper" if window.before[-1] == SAME_UPPER else "same lower"
            window = window._replace(before=(), after=())
        params |= _window_params(window._replace(dilations=()))
        return self._one("Pooling", [x], (x.shape[0], *sizes), **params)

    def pool_region(self, x: Blob, box: Blob, sizes: Sequence[int], **params: Param) -> Blob:
        """Add a `ROIAlign`, in the version that computes what ONNX's does."""
        params |= {"pooled_height": sizes[0], "pooled_width": sizes[1], "version": 1}
        return self._one("ROIAlign", [x, box], (x.shape[0], *sizes), **params)

    def resize(self, x: Blob, mode: str, sizes: Sequence[Dim], align_corners: bool) -> Blob:
        """Add an `Interp`. `sizes` are a height and a width, or for a matrix only the width."""
        inputs, factors = [x], list(map(quotient, sizes, x.shape[1:]))
        params: dict[str, Any]
        if not is_dynamic(*sizes):
            params = {"output_height": sizes[0], "output_width": sizes[-1]}
        elif None not in factors and not is_dynamic(*factors):  # Old releases read this form too.
            params = {
                "height_scale": float(factors[0] or 0),
                "width_scale": float(factors[-1] or 0),
            }
        else:
            write = Expressions(x, self._inputs)
            inputs, params = write.inputs, {"size_expr": write(*reversed(sizes))}
        params |= {"resize_type": mode, "align_corner": int(align_corners)}
        return self._one("Interp", inputs, (x.shape[0], *sizes), **params)

    def sample(self, x: Blob, grid: Blob, mode: str, border: str, align_corners: bool) -> Blob:
        shape, modes = (x.shape[0], *grid.shape[:-1]), {"sample_type": mode, "padding_mode": border}
        return self._one("GridSample", [x, grid], shape, **modes, align_corner=int(align_corners))

    def recurrent(
        self, kind: str, x: Blob, states: Sequence[Blob], direction: str, **arrays: Array
    ) -> list[Blob]:
        """The outputs of all steps, then the last states. The arrays are in ncnn's gate order."""
        directions, _, hidden = arrays["weight_hidden"].shape
        size = arrays["weight_input"].size
        params: dict[str, Param] = {
            "num_output": hidden,
            "weight_data_size": size,
            "direction": direction,
        }
        last = [(directions, hidden)] * (2 if kind == "LSTM" else 1)
        shapes = [(x.shape[0], directions * hidden), *last]
        return self._add(kind, [x, *states], shapes, params, arrays)


def _with(shape: Shape, axis: int, size: Dim) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _window_params(window: Window) -> dict[str, int]:
    fields = zip(_WINDOW_PARAMS, window, strict=True)
    return {k: x for names, values in fields for k, x in zip(names, values[::-1], strict=False)}


def _place(place: Dim, size: Dim) -> int | None:
    """A place on an axis as `Crop` takes it, counted from either end. None if it is neither."""
    if not is_dynamic(place):
        return int(place)
    if is_dynamic(from_end := place - size) or from_end == EQUAL_SHARE:  # That means the whole.
        return None
    return int(from_end) or TO_THE_END
