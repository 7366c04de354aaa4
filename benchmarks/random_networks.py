"""Random networks with every kind of layer, partly in int8, on which the costs are fitted."""

import math
import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quant_export_ncnn._frontends.onnx.lower.builder import Builder, Window
from quant_export_ncnn._frontends.onnx.lower.expressions import Blob
from quant_export_ncnn._int8.lower import lower
from quant_export_ncnn._int8.nearest import round_to_nearest
from quant_export_ncnn._int8.plan import Plan
from quant_export_ncnn._int8.qparams import ActivationQParams
from quant_export_ncnn._ncnn import weighted as w
from quant_export_ncnn._ncnn.graph import Graph, tidy
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._passes.fuse_activations import fuse_activations
from quant_export_ncnn._passes.mark_rows import mark_rows
from quant_export_ncnn._targets.work import Shapes

_MOST_PRODUCTS = 6e6  # Of one layer, since fp16 is slow to emulate.
_CHANNELS = [*(16, 24, 32, 48, 64, 96, 128, 160, 256, 384) * 3, 8, 12, 20, 36, 60, 6, 10, 27, 58]
_WIDE = [64, 96, 128, 192, 256, 320, 512, 768]
_CURVES = [("ReLU",), ("Clip", 0, 6), ("Swish",), ("Sigmoid",), ("HardSwish", 0.2, 0.5), ("GELU",)]


class _Network:
    def __init__(self, seed: int, is_wide: bool) -> None:
        self._most, self._channels = (4e7, _WIDE) if is_wide else (_MOST_PRODUCTS, _CHANNELS)
        self.net, self.random = Builder(), random.Random(seed)
        self._values = np.random.default_rng(seed)

    def weights(self, *shape: int) -> np.ndarray:
        return self._values.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))

    def curve(self, x: Blob) -> Blob:
        kind, *arguments = self.random.choice([*_CURVES, *_CURVES[:2], (None,), (None,)])
        return self.net.activation(kind, x, *arguments) if kind else x  # type: ignore[arg-type]

    def convolution(self, x: Blob, size: int, is_depthwise: bool = False) -> Blob:
        inputs, stride = x.shape[0], self.random.choice([1, 1, 1, 2]) if x.shape[1] > 12 else 1
        sizes = [(side - 1) // stride + 1 for side in x.shape[1:]]
        most = self._most / (inputs * size**2 * math.prod(sizes))
        outputs = self.random.choice([n for n in self._channels if n <= most] or [8])
        shape = (inputs, 1) if is_depthwise else (outputs, inputs)
        window = Window(*([n] * 2 for n in (size, stride, 1, size // 2, size // 2)))
        weight = self.weights(*shape, size, size)
        y = self.net.convolve(x, weight, inputs if is_depthwise else 1, window, sizes)
        return self.curve(y)

    def pooling(self, x: Blob) -> Blob:
        size, stride = self.random.choice([(2, 2), (3, 2), (3, 1), (5, 1)][2 * (x.shape[1] < 12) :])
        window = Window(*([n] * 2 for n in (size, stride, 1, (size - 1) // 2, (size - 1) // 2)))
        sizes = [(n + (size - 1) // 2 * 2 - size) // stride + 1 for n in x.shape[1:]]
        return self.net.pool(self.random.choice(["max", "max", "mean"]), x, window, sizes, True)

    def excitation(self, x: Blob) -> Blob:
        net, count = self.net, x.shape[0]
        width = self.random.choice(_CHANNELS)
        y = net.linear(net.reduce("mean", x, (1, 2)), self.weights(width, count))
        y = net.activation("Sigmoid", net.linear(y, self.weights(count, width)))
        return net.binary("mul", x, net.reshape(y, (count, 1, 1)))

    def shuffle(self, x: Blob) -> Blob:
        net, half = self.net, x.shape[0] // 2
        y = net.concat([self.curve(net.crop(x, 0, half, 2 * half)), net.crop(x, 0, 0, half)], 0)
        return net.shuffle_channels(y, 2)

    def resizing(self, x: Blob) -> Blob:
        sizes = [2 * side if x.shape[1] < 16 else side - 3 for side in x.shape[1:]]
        return self.net.resize(x, self.random.choice(["nearest", "linear"]), sizes, False)

    def attention(self, x: Blob) -> Blob:
        net, (width, *sides) = self.net, x.shape
        tokens, heads = math.prod(sides), self.random.choice([1, 2, 3, 4])
        if not 16 < tokens < 260:
            return net.softmax(x, self.random.randrange(3))
        rows = net.normalize_rows(net.permute(net.reshape(x, (width, tokens)), (1, 0)), 1e-5, True)
        q, k = (net.linear(rows, self.weights(32 * heads, width)) for _ in range(2))
        q, k = (net.permute(net.reshape(y, (tokens, heads, 32)), (1, 0, 2)) for y in (q, k))
        y = net.matmul(net.softmax(net.matmul(q, k, True), 2), k, False)
        y = net.reshape(net.permute(y, (1, 0, 2)), (tokens, 32 * heads))
        y = net.binary("add", self.curve(net.linear(y, self.weights(width, 32 * heads))), rows)
        return net.reshape(net.permute(y, (1, 0)), x.shape)

    def arithmetic(self, x: Blob) -> Blob:
        net, axis = self.net, self.random.randrange(3)
        sizes = net.unary("abs", net.reduce("mean", x, [axis]))
        y = net.binary("div", x, net.with_number("add", sizes, 1, False))
        return net.pad(net.unary("neg", y), (0, 1, 0, 1), "constant", 0)

    def grow(self, x: Blob) -> Blob:
        steps: list[Callable[[Blob], Blob]] = [
            *[lambda x: self.convolution(x, 1)] * 5,
            *[lambda x: self.convolution(x, 3)] * 4,
            *[lambda x: self.convolution(x, self.random.choice([3, 3, 3, 5, 5, 7]), True)] * 6,
            lambda x: self.net.binary(
                "add", x, self.curve(self.net.with_number("mul", x, 0.5, False))
            ),
            *(self.pooling, self.excitation, self.shuffle, self.resizing, self.arithmetic),
            *(self.attention, self.attention),
        ]
        return self.random.choice(steps)(x)


def random_network(seed: int, is_wide: bool, is_head: bool = False) -> tuple[Graph, Shapes]:
    """Lowered, with the shapes of the float layers.

    A wide one has a few large convolutions, and a head has them for one pixel, and linear layers.
    """
    made = _Network(seed, is_wide)
    choose, side = made.random.choice, made.random.choice([7, 10, 14, 14, 20, 28, 40, 56])
    side = 1 if is_head else side
    is_photo = side > 20 and (is_wide or choose([True, False]))
    fitting = [n for n in (_WIDE if is_wide else _CHANNELS) if n * side**2 < 1e5]
    x = made.net.input((3, 2 * side, 2 * side) if is_photo else (choose(fitting), side, side))
    x = made.convolution(x, choose([3, 3, 7])) if is_photo else x
    for _ in range(3 if is_wide else 8):
        x = made.convolution(x, 1 if is_head else choose([1, 3, 3])) if is_wide else made.grow(x)
    for _ in range(2 if is_head else 0):
        x = made.net.linear(
            made.net.reshape(x, x.shape[:1]), made.weights(choose(_WIDE), x.shape[0])
        )
    shapes = {x.name: [(1, *made.net.shapes[x.outputs[0]])] for x in made.net.layers}
    context = Context(
        outputs=[x.name], shapes={name: some[0] for name, some in shapes.items()}, dynamic_axes={}
    )
    graph = fuse_activations(mark_rows(tidy(made.net.layers, [x.name]), context), context)
    plan, share = (
        replace(Plan.for_graph(graph), per_token=choose([True, True, False])),
        choose([0, 0.6, 1]),
    )
    for layer in (x for x in graph if x.type in w.STATIC_INT8 and made.random.random() < share):
        qparams = ActivationQParams(127 / 6)
        if choose([True, False, False]):
            ones = np.ones(w.input_channels(layer), np.float32)
            qparams = ActivationQParams(255 / 6, -ones, 127, layer.over_rows)
        plan = plan.with_int8(layer, round_to_nearest(layer, qparams))
        if choose([True, False, False]):
            changed = replace(plan.int8[layer.name], winograd_off=True)
            plan = replace(plan, int8={**plan.int8, layer.name: changed})
    return lower(graph, plan), shapes
