"""The passes that save work: each keeps the result, and is taken only where it gains."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_export_ncnn._ncnn import weighted as w
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import new_layer, tidy
from quant_export_ncnn._passes import savings
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._runtime.engine import WorkerPool
from quant_export_ncnn._targets.target import TARGETS


class Net:
    """Writes ncnn layers one by one. Each method returns the name of its blob."""

    def __init__(self, *shape):
        self.random, self.layers, self.shapes = np.random.default_rng(0), [], {}
        self.x = self.add("Input", [], shape)

    def add(self, kind, inputs, *shapes, arrays=(), **params):
        name = f"{kind}{len(self.layers)}"
        outputs = [f"{name}_{i}" for i in range(len(shapes))]
        self.layers.append(
            new_layer(kind, name, inputs, outputs, **params).with_arrays(**dict(arrays))
        )
        self.shapes |= {blob: (1, *shape) for blob, shape in zip(outputs, shapes, strict=True)}
        return outputs[0] if len(outputs) == 1 else outputs

    def values(self, count):
        return self.random.standard_normal(count, np.float32)

    def conv(self, x, outputs=None, size=1, activation="none", bias=True):
        """Without `outputs` it is depthwise."""
        inputs, *sides = self.shapes[x][1:]
        kind, taps = "Convolution", inputs * size**2
        params = {"kernel_w": size, "pad_left": size // 2, "bias_term": int(bias)}
        if outputs is None:
            kind, outputs, taps = "ConvolutionDepthWise", inputs, size**2
            params["group"] = inputs
        arrays = {"weight": self.values(outputs * taps) / np.float32(math.sqrt(taps))}
        arrays |= {"bias": self.values(outputs)} if bias else {}
        params |= {"num_output": outputs, "weight_data_size": outputs * taps}
        return self.add(
            kind, [x], (outputs, *sides), arrays=arrays, activation_type=activation, **params
        )

    def same(self, kind, *inputs, **params):
        return self.add(kind, inputs, self.shapes[inputs[0]][1:], **params)

    def concat(self, *parts):
        count = sum(self.shapes[x][1] for x in parts)
        return self.add("Concat", parts, (count, *self.shapes[parts[0]][2:]))

    def halves(self, x):
        count, *sides = self.shapes[x][1:]
        return self.add("Slice", [x], *[(count // 2, *sides)] * 2, slices=(-233, -233))

    def doubled(self, x, mode):
        count, height, width = self.shapes[x][1:]
        factors = {"height_scale": 2.0, "width_scale": 2.0}
        return self.add("Interp", [x], (count, 2 * height, 2 * width), resize_type=mode, **factors)

    def pool(self, x, side):
        return self.same("Pooling", x, kernel_w=side, pad_left=side // 2, pad_mode="valid")

    def excite(self, x, width):
        count = self.shapes[x][1]
        mean = self.add("Pooling", [x], (count,), pooling_type="mean", global_pooling=1)
        pixel = self.add("Reshape", [mean], (count, 1, 1), w=1, h=1, c=count)
        gate = self.conv(self.same("Swish", self.conv(pixel, width)), count, activation="sigmoid")
        return self.same("BinaryOp", x, gate, op_type="mul")

    def shuffle_stage(self, x, width, units, reverse=0):
        x = self.concat(self.conv(x, width, activation="relu"), self.conv(x, width))
        for _ in range(units):
            kept, y = self.halves(self.same("ShuffleChannel", x, group=2, reverse=reverse))
            x = self.concat(
                kept, self.conv(self.conv(self.conv(y, width, 1, "relu"), size=3), width)
            )
        return self.same("ShuffleChannel", x, group=2, reverse=reverse)


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    """Runs the passes, checks the result in ncnn, and returns the layers without Split."""
    folder = tmp_path_factory.mktemp("savings")
    with WorkerPool(1) as engine:

        def check(net, *outputs, target="phone"):
            before = tidy(net.layers, outputs)
            context = Context(outputs=outputs, shapes=net.shapes, dynamic_axes={}).knowing(before)
            after = savings.save_work(before, outputs, context.shapes, TARGETS[target])
            feed = {net.x: net.values(net.shapes[net.x])}
            results = []
            for graph in (before, after):
                with engine.load_ncnn(
                    write_graph(graph, folder / "x.param"), "x", exact=True
                ) as loaded:
                    results.append(loaded.run(feed, graph.in_order(outputs), "noise"))
            for blob in outputs:
                expected, actual = (result[blob] for result in results)
                assert actual.shape == expected.shape
                assert np.abs(actual - expected).max() <= 2e-4 * np.abs(expected).max()
            return [layer for layer in after if layer.type != "Split"]

        yield check


def widths(layers):
    return [w.outputs(x) for x in layers if x.type in w.STATIC_INT8]


def kinds(layers):
    return [x.type for x in layers[1:]]


@pytest.mark.parametrize(("width", "units", "padded"), [(58, 3, 64), (116, 7, 120)])
def test_a_shufflenet_stage_is_padded_to_what_the_kernels_pack(rewritten, width, units, padded):
    net = Net(24, 20, 20)
    layers = rewritten(net, net.conv(net.shuffle_stage(net.x, width, units), 16))
    assert set(widths(layers)) - {16} <= {padded, 2 * padded}
    assert kinds(layers).count("ShuffleChannel") == units  # The last is in the weights after it.


def test_a_slow_shuffle_becomes_one_of_two_groups(rewritten):
    net = Net(24, 20, 20)
    layers = rewritten(net, net.conv(net.shuffle_stage(net.x, 32, 3, reverse=1), 16))
    shuffles = [x for x in layers if x.type == "ShuffleChannel"]
    assert {(x.integer("group"), x.integer("reverse")) for x in shuffles} == {(2, 0)}


def test_channels_that_reach_an_output_or_a_softmax_stay_as_they_are(rewritten):
    net = Net(16, 20, 20)
    inner = net.conv(net.conv(net.x, 27, activation="relu"), size=3)
    assert widths(rewritten(net, inner)) == [27, 27]
    assert widths(rewritten(net, net.conv(net.same("Softmax", inner), 8))) == [27, 27, 8]
    assert widths(rewritten(net, net.conv(inner, 8))) == [32, 32, 8]


def test_small_heads_become_one_convolution(rewritten):
    net = Net(64, 20, 20)
    heads = [net.conv(net.x, n, 1, kind) for n, kind in ((1, "sigmoid"), (4, "none"), (11, "none"))]
    layers = rewritten(net, *heads)
    assert kinds(layers) == ["Convolution", "Slice", "Sigmoid"]
    assert layers[1].made_from == ("Convolution1", "Convolution2", "Convolution3")


@pytest.mark.parametrize(("bias", "count"), [(False, 1), (True, 2)])
def test_linear_convolutions_merge_unless_padding_would_meet_a_bias(rewritten, bias, count):
    net = Net(32, 20, 20)
    assert (
        len(widths(rewritten(net, net.conv(net.conv(net.x, 32, bias=bias), 32, 3, "relu"))))
        == count
    )


def test_a_bottleneck_is_not_merged_into_more_work(rewritten):
    net = Net(96, 20, 20)
    assert widths(rewritten(net, net.conv(net.conv(net.x, 16), 96))) == [16, 96]


@pytest.mark.parametrize(("mode", "after"), [("nearest", []), ("linear", ["ReLU"])])
def test_a_convolution_moves_before_upsampling(rewritten, mode, after):
    net = Net(64, 10, 10)
    layers = rewritten(net, net.conv(net.doubled(net.x, mode), 16, activation="relu"))
    assert kinds(layers) == ["Convolution", "Interp", *after]


def test_the_upsampled_part_of_a_concat_is_convolved_while_it_is_small(rewritten):
    net = Net(16, 10, 10)
    deep, large = net.conv(net.x, 256, 3, "relu"), net.same("ReLU", net.doubled(net.x, "linear"))
    layers = rewritten(
        net, net.conv(net.concat(net.doubled(deep, "nearest"), large), 64, 1, "relu")
    )
    assert "Concat" not in kinds(layers)
    assert [w.input_channels(x) for x in layers if x.type == "Convolution"] == [16, 256, 16]


def test_pyramid_pooling_takes_windows_of_five_along_one_axis(rewritten):
    net = Net(32, 7, 13)
    layers = rewritten(net, net.concat(*(net.pool(net.x, side) for side in (5, 9, 13))))
    assert [w.kernel(x) for x in layers if x.type == "Pooling"] == [(5, 1), (1, 5)] * 3


def test_squeeze_and_excite_computes_on_vectors(rewritten):
    net = Net(64, 8, 64)  # As wide as it has channels, so that a wrong broadcast would run.
    layers = rewritten(net, net.excite(net.x, 16))
    assert kinds(layers) == ["Pooling", "InnerProduct", "Swish", "InnerProduct", "BinaryOp"]


def test_channels_of_zeros_are_not_stored(rewritten):
    net = Net(16, 12, 12)
    zeros = {"data": np.zeros(16 * 144, np.float32)}
    constant = net.add("MemoryData", [], (16, 12, 12), arrays=zeros, w=12, h=12, c=16)
    assert kinds(rewritten(net, net.concat(net.same("ReLU", net.x), constant))) == [
        "ReLU",
        "Padding",
    ]


def _normalize(net, x):
    count = net.shapes[x][1]
    arrays = {role: net.values(count) for role in ("gamma", "mean", "beta")}
    arrays["variance"] = np.abs(net.values(count)) + 0.5
    return net.same("BatchNorm", x, arrays=arrays, channels=count)


def _prelu(net, x):
    count = net.shapes[x][1]
    return net.same("PReLU", x, arrays={"data": net.values(count)}, num_slope=count)


STEPS = [
    lambda net, x, n: net.conv(x, n),
    lambda net, x, n: net.conv(x, n, 3, "relu"),
    lambda net, x, n: net.conv(x, n, bias=False),
    lambda net, x, _: net.conv(x, size=3, activation="sigmoid"),
    lambda net, x, n: net.concat(x, net.conv(x, n), net.conv(x, 1, activation="relu")),
    lambda net, x, _: net.same("BinaryOp", x, net.conv(x, net.shapes[x][1]), op_type="add"),
    lambda net, x, n: net.excite(x, n),
    lambda net, x, n: net.shuffle_stage(x, n + n % 2, n % 4, n % 3 // 2),
    lambda net, x, n: net.concat(*reversed(net.halves(net.conv(x, 2 * n)))),
    lambda net, x, n: net.doubled(x, ("nearest", "linear")[n % 2]) if net.shapes[x][2] < 16 else x,
    lambda net, x, _: net.concat(net.pool(x, 3), net.pool(x, 7)),
    lambda net, x, _: _normalize(net, net.same("TanH", x)),
    lambda net, x, _: _prelu(net, net.same("GELU", x)),
]


@pytest.mark.parametrize("target", ["phone", "x86"])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 30)), min_size=2, max_size=6))
def test_any_network_keeps_its_result(rewritten, target, steps):
    net = Net(5, 6, 9)
    x = net.conv(net.x, 6)
    for step, width in steps:
        x = step(net, x, width)
    rewritten(net, net.conv(x, 3), target=target)
