"""Named builders for ncnn's layers, which keep track of each blob's shape."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array, Layer, new_layer
from ...._ncnn.schema import FLOAT_MAX, PARAMS, Param, Sizes, size_params

# For each field of a `Window`, the params of its axes, innermost first.
_WINDOW_PARAMS = (
    ("kernel_w", "kernel_h", "kernel_d"),
    ("stride_w", "stride_h", "stride_d"),
    ("dilation_w", "dilation_h", "dilation_d"),
    ("pad_left", "pad_top", "pad_front"),
    ("pad_right", "pad_bottom", "pad_behind"),
)
_OUTPUT_PADS = ("output_pad_right", "output_pad_bottom", "output_pad_behind")


class Blob(NamedTuple):
    """An ncnn blob in the graph that is being built.

    Attributes:
        age: The position of its layer.
    """

    name: str
    shape: Sizes
    age: int


class Window(NamedTuple):
    """How a kernel moves. Each field has a value for each spatial axis, outermost first."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]


def _finite(number: float) -> float:
    return float(np.float32(min(max(number, -FLOAT_MAX), FLOAT_MAX)))


class Builder:
    """A blob may be read often, or never: `tidy` sees to both. Equal layers are made once.

    Attributes:
        owner: The node that the next layers are made for.
        owners: That of each layer, by its name.
    """

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.shapes: dict[str, Sizes] = {}
        self.owner: ir.Node | None = None
        self.owners: dict[str, ir.Node] = {}
        self._made: dict[object, list[Blob]] = {}
        self._reshaped_from: dict[Blob, Blob] = {}

    def _add(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shapes: Sequence[Sequence[int]],
        params: Mapping[str, Param],
        arrays: Mapping[str, Array],
    ) -> list[Blob]:
        name, age = f"{kind.lower()}_{len(self.layers)}", len(self.layers)
        flat = {k: np.ascontiguousarray(x, np.float32).ravel() for k, x in arrays.items()}
        contents = flat["data"].tobytes() if kind == "MemoryData" else bool(flat) and age
        key = (kind, *inputs, *params.items(), contents, age if kind in ("Input", "Noop") else None)
        if key not in self._made:
            names = [f"{name}_{i}" if i else name for i in range(len(shapes))]
            sizes = [tuple(map(int, shape)) for shape in shapes]
            plain = {k: int(x) if isinstance(x, np.integer) else x for k, x in params.items()}
            reads = tuple(x.name for x in inputs)
            self.layers.append(new_layer(kind, name, reads, names, **plain).with_arrays(**flat))
            self.shapes.update(zip(names, sizes, strict=True))
            if self.owner:
                self.owners[name] = self.owner
            self._made[key] = [Blob(*pair, age) for pair in zip(names, sizes, strict=True)]
        return self._made[key]

    def _one(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Sequence[int],
        arrays: Mapping[str, Array] | None = None,
        /,
        **params: Param,
    ) -> Blob:
        return self._add(kind, inputs, [shape], params, arrays or {})[0]

    def input(self, shape: Sequence[int]) -> Blob:
        return self._one("Input", [], shape)

    def constant(self, array: Array) -> Blob:
        """Infinity becomes the greatest float, of which zero times is still zero."""
        data = np.clip(array.astype(np.float32), -FLOAT_MAX, FLOAT_MAX)
        return self._one("MemoryData", [], array.shape, {"data": data}, **size_params(array.shape))

    def alias(self, x: Blob) -> Blob:
        """The same values under a new name."""
        return self._one("Noop", [x], x.shape)

    def reshape(self, x: Blob, shape: Sequence[int]) -> Blob:
        x = x if x.shape == tuple(shape) else self._reshaped_from.get(x, x)
        if x.shape == tuple(shape):
            return x
        self._reshaped_from[y := self._one("Reshape", [x], shape, **size_params(tuple(shape)))] = x
        return y

    def permute(self, x: Blob, order: Sequence[int]) -> Blob:
        kind = list(itertools.permutations(range(len(order)))).index(tuple(order))
        return self._one("Permute", [x], [x.shape[axis] for axis in order], order_type=kind)

    def shuffle_channels(self, x: Blob, groups: int) -> Blob:
        return self._one("ShuffleChannel", [x], x.shape, group=groups)

    def shuffle_pixels(self, x: Blob, factor: int, blocks_first: bool) -> Blob:
        shape = x.shape[0] // factor**2, x.shape[1] * factor, x.shape[2] * factor
        return self._one("PixelShuffle", [x], shape, upscale_factor=factor, mode=int(blocks_first))

    def crop(self, x: Blob, axis: int, start: int, stop: int) -> Blob:
        shape = _with(x.shape, axis, stop - start)
        return self._one("Crop", [x], shape, starts=(int(start),), ends=(int(stop),), axes=(axis,))

    def flip(self, x: Blob, axis: int) -> Blob:
        return self._one("Flip", [x], x.shape, axes=(axis,))

    def tile(self, x: Blob, axis: int, count: int) -> Blob:
        shape = _with(x.shape, axis, x.shape[axis] * count)
        return self._one("Tile", [x], shape, axis=axis, tiles=count)

    def concat(self, parts: Sequence[Blob], axis: int) -> Blob:
        shape = _with(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self._one("Concat", parts, shape, axis=axis)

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
        shape = np.broadcast_shapes(a.shape, b.shape)
        return self._one("BinaryOp", [a, b], shape, op_type=kind)

    def with_number(self, kind: str, x: Blob, number: float, number_first: bool) -> Blob:
        kind = f"r{kind}" if number_first and kind in ("sub", "div", "pow") else kind
        return self._one("BinaryOp", [x], x.shape, op_type=kind, with_scalar=1, b=_finite(number))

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
        return self._one(kind, [x], x.shape, affine_size=x.shape[-1], eps=float(epsilon), affine=0)

    def normalize_groups(self, x: Blob, groups: int, epsilon: float) -> Blob:
        params = {"group": groups, "channels": x.shape[0], "eps": float(epsilon), "affine": 0}
        return self._one("GroupNorm", [x], x.shape, **params)

    def prelu(self, x: Blob, slopes: Array) -> Blob:
        """Add a `PReLU`, with a slope for each index of the first axis."""
        return self._one("PReLU", [x], x.shape, {"data": slopes}, num_slope=slopes.size)

    def matmul(self, a: Blob, b: Blob, b_is_transposed: bool) -> Blob:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = *batch, a.shape[-2], b.shape[-2 if b_is_transposed else -1]
        return self._one("MatMul", [a, b], shape, trans_b=int(b_is_transposed))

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
        sizes: Sequence[int],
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
        for names, values in zip(
            (*_WINDOW_PARAMS, _OUTPUT_PADS), (*window, extra or ()), strict=True
        ):
            params.update(zip(names, reversed(values), strict=False))
        kind += {1: "1D", 2: "", 3: "3D"}[len(sizes)]
        return self._one(kind, [x], (len(weight), *sizes), {"weight": weight}, **params)

    def pool(self, kind: str, x: Blob, window: Window, counts_pads: bool) -> Blob:
        params: dict[str, Param] = {"pooling_type": kind, "pad_mode": "valid"}
        params["avgpool_count_include_pad"] = int(counts_pads)
        for names, values in zip(_WINDOW_PARAMS, window._replace(dilations=()), strict=True):
            params.update(zip(names, reversed(values), strict=False))
        axes = zip(x.shape[1:], *window, strict=True)
        sizes = [
            (size + before + after - k) // step + 1 for size, k, step, _, before, after in axes
        ]
        return self._one("Pooling", [x], (x.shape[0], *sizes), **params)

    def resize(self, x: Blob, mode: str, sizes: Sequence[int], align_corners: bool) -> Blob:
        params = {
            "output_height": sizes[0],
            "output_width": sizes[1],
            "align_corner": int(align_corners),
        }
        return self._one("Interp", [x], (x.shape[0], *sizes), resize_type=mode, **params)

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


def _with(shape: Sizes, axis: int, size: int) -> Sizes:
    return *shape[:axis], size, *shape[axis + 1 :]
