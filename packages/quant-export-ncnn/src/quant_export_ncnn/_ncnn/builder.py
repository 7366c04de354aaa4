"""Named builders for ncnn's layers, which keep track of each blob's shape."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .graph import Array, Layer, Param
from .param import FLOAT_MAX

Sizes = tuple[int, ...]
MOST_AXES = 4
# By rank, the params in which a layer states a blob's sizes, outermost first.
SIZE_KEYS = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}
BINARY = {"add": 0, "sub": 1, "mul": 2, "div": 3, "max": 4, "min": 5, "pow": 6}
_REVERSED = {"sub": 7, "div": 8, "pow": 9}
_UNARY = [
    *("abs", "neg", "floor", "ceil", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "reciprocal", "tanh", "log10", "round", "trunc"),
]
_REDUCTIONS = {"sum": 0, "sum of squares": 2, "mean": 3, "max": 4, "min": 5, "prod": 6}
_PADDINGS = {"constant": 0, "edge": 1, "reflect": 2}
INTERPOLATIONS = {"nearest": 1, "linear": 2, "cubic": 3}
_DIRECTIONS = {"forward": 0, "reverse": 1, "bidirectional": 2}
_BORDERS = {"zeros": 1, "border": 2, "reflection": 3}
_EXPLICIT_PADS = 1


class Blob(NamedTuple):
    """Attributes:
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
        owner: Whatever the next layers are made for.
        owners: That of each layer, by its name.
    """

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.shapes: dict[str, Sizes] = {}
        self.owner: object = None
        self.owners: dict[str, object] = {}
        self._made: dict[object, list[Blob]] = {}
        self._reshaped_from: dict[Blob, Blob] = {}

    def _add(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shapes: Sequence[Sequence[int]],
        params: Mapping[int, Param],
        arrays: Mapping[str, Array],
    ) -> list[Blob]:
        name, age = f"{kind.lower()}_{len(self.layers)}", len(self.layers)
        flat = {k: np.ascontiguousarray(x, np.float32).ravel() for k, x in arrays.items()}
        contents = flat["data"].tobytes() if kind == "MemoryData" else bool(flat) and age
        key = (kind, *inputs, *params.items(), contents, age if kind == "Input" else None)
        if key not in self._made:
            names = [f"{name}_{i}" if i else name for i in range(len(shapes))]
            sizes = [tuple(map(int, shape)) for shape in shapes]
            plain = {k: int(x) if isinstance(x, np.integer) else x for k, x in params.items()}
            reads = tuple(x.name for x in inputs)
            self.layers.append(Layer(kind, name, reads, tuple(names), plain, flat))
            self.shapes.update(zip(names, sizes, strict=True))
            self.owners[name] = self.owner
            self._made[key] = [Blob(*pair, age) for pair in zip(names, sizes, strict=True)]
        return self._made[key]

    def _one(
        self,
        kind: str,
        inputs: Sequence[Blob],
        shape: Sequence[int],
        params: Mapping[int, Param],
        **arrays: Array,
    ) -> Blob:
        return self._add(kind, inputs, [shape], params, arrays)[0]

    def input(self, shape: Sequence[int]) -> Blob:
        return self._one("Input", [], shape, {})

    def constant(self, array: Array) -> Blob:
        """Infinity becomes the greatest float, of which zero times is still zero."""
        data = np.clip(array.astype(np.float32), -FLOAT_MAX, FLOAT_MAX)
        return self._one("MemoryData", [], array.shape, _sizes(array.shape), data=data)

    def alias(self, x: Blob, tag: int) -> Blob:
        """The same values under another name for each `tag`."""
        return self._add("Noop", [x], [x.shape], {0: tag}, {})[0]

    def reshape(self, x: Blob, shape: Sequence[int]) -> Blob:
        x = x if x.shape == tuple(shape) else self._reshaped_from.get(x, x)
        if x.shape == tuple(shape):
            return x
        self._reshaped_from[y := self._one("Reshape", [x], shape, _sizes(shape))] = x
        return y

    def permute(self, x: Blob, order: Sequence[int]) -> Blob:
        kind = list(itertools.permutations(range(len(order)))).index(tuple(order))
        return self._one("Permute", [x], [x.shape[axis] for axis in order], {0: kind})

    def shuffle_channels(self, x: Blob, groups: int) -> Blob:
        return self._one("ShuffleChannel", [x], x.shape, {0: groups})

    def shuffle_pixels(self, x: Blob, factor: int, blocks_first: bool) -> Blob:
        shape = x.shape[0] // factor**2, x.shape[1] * factor, x.shape[2] * factor
        return self._one("PixelShuffle", [x], shape, {0: factor, 1: int(blocks_first)})

    def crop(self, x: Blob, axis: int, start: int, stop: int) -> Blob:
        params: dict[int, Param] = {9: (int(start),), 10: (int(stop),), 11: (axis,)}
        return self._one("Crop", [x], _with(x.shape, axis, stop - start), params)

    def flip(self, x: Blob, axis: int) -> Blob:
        return self._one("Flip", [x], x.shape, {0: (axis,)})

    def tile(self, x: Blob, axis: int, count: int) -> Blob:
        shape = _with(x.shape, axis, x.shape[axis] * count)
        return self._one("Tile", [x], shape, {0: axis, 1: count})

    def concat(self, parts: Sequence[Blob], axis: int) -> Blob:
        shape = _with(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
        return self._one("Concat", parts, shape, {0: axis})

    def pad(self, x: Blob, sides: Sequence[int], mode: str, value: float) -> Blob:
        """`sides` are the top, bottom, left and right of each channel."""
        shape = x.shape[0], x.shape[1] + sum(sides[:2]), x.shape[2] + sum(sides[2:])
        params = {**dict(enumerate(sides)), 4: _PADDINGS[mode], 5: _finite(value)}
        return self._one("Padding", [x], shape, params)

    def unary(self, kind: str, x: Blob) -> Blob:
        return self._one("UnaryOp", [x], x.shape, {0: _UNARY.index(kind)})

    def activation(self, kind: str, x: Blob, *arguments: float) -> Blob:
        """`kind` is ncnn's type, and the arguments are its params in their order."""
        params = {i: n if kind == "GELU" else _finite(n) for i, n in enumerate(arguments)}
        return self._one(kind, [x], x.shape, params)

    def binary(self, kind: str, a: Blob, b: Blob) -> Blob:
        """Both have one rank, since ncnn lines up others by guessing."""
        shape = np.broadcast_shapes(a.shape, b.shape)
        return self._one("BinaryOp", [a, b], shape, {0: BINARY[kind]})

    def with_number(self, kind: str, x: Blob, number: float, number_first: bool) -> Blob:
        code = _REVERSED[kind] if number_first and kind in _REVERSED else BINARY[kind]
        return self._one("BinaryOp", [x], x.shape, {0: code, 1: 1, 2: _finite(number)})

    def reduce(self, kind: str, x: Blob, axes: Sequence[int]) -> Blob:
        if len(x.shape) == 3 and tuple(axes) == (1, 2) and kind in ("max", "mean"):
            return self._one("Pooling", [x], x.shape[:1], {0: int(kind == "mean"), 4: 1})
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        params: dict[int, Param] = {0: _REDUCTIONS[kind], 1: 0, 3: tuple(axes), 4: 1, 5: 1}
        return self._one("Reduction", [x], shape, params)

    def softmax(self, x: Blob, axis: int) -> Blob:
        return self._one("Softmax", [x], x.shape, {0: axis, 1: 1})

    def cumulative_sum(self, x: Blob, axis: int) -> Blob:
        return self._one("CumulativeSum", [x], x.shape, {0: axis})

    def normalize_rows(self, x: Blob, epsilon: float, centred: bool) -> Blob:
        params = {0: x.shape[-1], 1: float(epsilon), 2: 0}
        return self._one("LayerNorm" if centred else "RMSNorm", [x], x.shape, params)

    def matmul(self, a: Blob, b: Blob, b_is_transposed: bool) -> Blob:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = *batch, a.shape[-2], b.shape[-2 if b_is_transposed else -1]
        return self._one("MatMul", [a, b], shape, {0: int(b_is_transposed)})

    def linear(self, x: Blob, weight: Array) -> Blob:
        """Of a vector, or of each row of a matrix. `weight` is ``[outputs, inputs]``."""
        shape, params = (*x.shape[:-1], len(weight)), {0: len(weight), 2: weight.size}
        return self._one("InnerProduct", [x], shape, params, weight=weight)

    def embed(self, indices: Blob, table: Array) -> Blob:
        """`indices` is a vector of int32."""
        params = {0: table.shape[1], 1: len(table), 3: table.size}
        return self._one("Embed", [indices], (*indices.shape, table.shape[1]), params, weight=table)

    def convolve(
        self,
        x: Blob,
        weight: Array,
        groups: int,
        window: Window,
        sizes: Sequence[int],
        extra: Sequence[int] | None = None,
    ) -> Blob:
        """`weight` is ``[outputs, inputs of a group, ...]``, and `sizes` are those of the result.

        It is transposed if `extra` says how much to add at the end of each axis.
        """
        kind = "Convolution" if extra is None else "Deconvolution"
        kind += "DepthWise" * (groups > 1) + {1: "1D", 2: "", 3: "3D"}[len(sizes)]
        params = {0: len(weight), 6: weight.size} | ({7: groups} if groups > 1 else {})
        keys = (1, 11, 21), (3, 13, 23), (2, 12, 22), (4, 14, 24), (15, 16, 17), (18, 19, 20)
        for ids, values in zip(keys, (*window, extra or ()), strict=True):
            params.update(zip(ids, reversed(values), strict=False))
        return self._one(kind, [x], (len(weight), *sizes), params, weight=weight)

    def pool(self, kind: str, x: Blob, window: Window, counts_pads: bool) -> Blob:
        params = {0: int(kind == "mean"), 5: _EXPLICIT_PADS, 6: int(counts_pads)}
        keys = (11, 1), (12, 2), (), (13, 3), (15, 14)
        for ids, values in zip(keys, window, strict=True):
            params.update(zip(ids, values, strict=False))
        axes = zip(x.shape[1:], *window, strict=True)
        sizes = [
            (size + before + after - k) // step + 1 for size, k, step, _, before, after in axes
        ]
        return self._one("Pooling", [x], (x.shape[0], *sizes), params)

    def resize(self, x: Blob, mode: str, sizes: Sequence[int], align_corners: bool) -> Blob:
        params = {0: INTERPOLATIONS[mode], 3: sizes[0], 4: sizes[1], 6: int(align_corners)}
        return self._one("Interp", [x], (x.shape[0], *sizes), params)

    def sample(self, x: Blob, grid: Blob, mode: str, border: str, align_corners: bool) -> Blob:
        kind = {"linear": 1, "nearest": 2, "cubic": 3}[mode]
        params = {0: kind, 1: _BORDERS[border], 2: int(align_corners)}
        return self._one("GridSample", [x, grid], (x.shape[0], *grid.shape[:-1]), params)

    def recurrent(
        self, kind: str, x: Blob, states: Sequence[Blob], direction: str, **arrays: Array
    ) -> list[Blob]:
        """The outputs of all steps, then the last states. The arrays are in ncnn's gate order."""
        directions, _, hidden = arrays["weight_hidden"].shape
        params = {0: hidden, 1: arrays["weight_input"].size, 2: _DIRECTIONS[direction]}
        last = [(directions, hidden)] * (2 if kind == "LSTM" else 1)
        shapes = [(x.shape[0], directions * hidden), *last]
        return self._add(kind, [x, *states], shapes, params, arrays)


def _sizes(shape: Sequence[int]) -> dict[int, Param]:
    assert math.prod(shape) > 0
    return dict(zip(SIZE_KEYS[len(shape)], map(int, shape), strict=True))


def _with(shape: Sizes, axis: int, size: int) -> Sizes:
    return *shape[:axis], size, *shape[axis + 1 :]
