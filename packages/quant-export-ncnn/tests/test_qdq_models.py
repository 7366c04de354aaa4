"""Models that bring their own scales."""

import logging

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import quantization

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning
from quant_export_ncnn._cli.main import main
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._passes.order import run_passes
from toys import Toy, noise, quantize


def rounded(toy, x, step, zero=None, **attributes):
    zero = np.zeros(np.shape(step), np.int8) if zero is None else zero
    q = toy.op("QuantizeLinear", x, step, zero, **attributes)
    return toy.op("DequantizeLinear", q, step, zero, **attributes)


def stored(toy, integers, steps, zero=None, axis=0):
    zero = np.zeros(np.shape(steps), integers.dtype) if zero is None else zero
    return toy.op("DequantizeLinear", integers, steps, zero, axis=axis)


def integers(*shape, most=90):
    return np.random.default_rng(0).integers(-most, most + 1, shape).astype(np.int8)


def symmetric(toy, x, step=0.03):
    return rounded(toy, toy.op("Clip", x, -127 * step, 127 * step), step)


@pytest.mark.filterwarnings("error")
def test_the_files_own_integers_are_shipped_without_data(path, out, capsys):
    toy, weights, steps = Toy(), integers(4, 3, 3, 3), np.array([0.01, 0.02, 0.5, 1e-4])
    y = toy.conv(symmetric(toy, toy.x), 3, 4, weight=stored(toy, weights, steps))
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(toy.save(path, y)), "--out", str(out)])
    assert "dB against the Q/DQ model" in capsys.readouterr().out
    [_, layer] = read_graph(out / "model.param")
    assert layer.arrays["weight"].tolist() == weights.ravel().tolist()
    assert layer.arrays["weight_inv_scales"] == pytest.approx(1 / steps)
    assert toys.shipped_sqnr(path, out, 2 * noise(3, 16, 16)) > 70


def test_weights_that_winograd_could_overflow_with_are_kept_whole(path, out):
    toy, weights = Toy((1, 64, 8, 8)), np.full((16, 64, 3, 3), 127, np.int8)
    y = toy.conv(symmetric(toy, toy.x), 64, 16, weight=stored(toy, weights, 0.01))
    [layer] = quantize(toy.save(path, y), None, out)["layers"]
    assert (layer["winograd_off"], layer["narrowed_filters"]) == (True, 0)
    assert toys.shipped_sqnr(path, out, np.full((64, 8, 8), 5, np.float32)) > 70


WEIGHTS = integers(4, 3, 3, 3, most=127)


@pytest.mark.parametrize(
    ("activation", "weight", "difference"),
    [
        (lambda t: rounded(t, t.x, 0.02, np.uint8(40)), None, "255 of its 256 levels"),
        (lambda t: rounded(t, t.x, [0.035, 0.038, 0.04]), None, "not one per channel"),
        (lambda t: rounded(t, t.x, 0.03), None, "255 of its 256 levels"),
        (None, lambda t: stored(t, WEIGHTS.view(np.uint8), 0.01, np.uint8(100)), "rounded again"),
        (None, lambda t: stored(t, WEIGHTS, [0.01, 0.02, 0.03], axis=1), "rounded again"),
    ],
    ids=["zero point", "per channel", "-128", "weight zero point", "per input channel"],
)
def test_what_ncnn_lacks_gets_the_nearest_thing_and_a_figure(
    activation, weight, difference, path, out
):
    toy = Toy()
    x = activation(toy) if activation else symmetric(toy, toy.x)
    y = toy.conv(x, 3, 4, weight=weight(toy) if weight else stored(toy, WEIGHTS, 0.01), name="odd")
    with pytest.warns(QuantizeWarning, match="'odd'"):
        [layer] = quantize(toy.save(path, y), None, out)["layers"]
    assert difference in layer["qdq_difference"]
    assert layer["qdq_sqnr_db"] > 30
    assert toys.shipped_sqnr(path, out, noise(3, 16, 16)) > 30


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtimes_models_keep_the_relus_that_it_folded_away(
    signed, per_channel, classifier, samples, path, out, caplog
):
    class Reader(quantization.CalibrationDataReader):
        rows = iter(samples)

        def get_next(self):
            return next(({"x": x[None]} for x in self.rows), None)

    caplog.set_level(logging.ERROR)
    kind = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
    quantization.quantize_static(
        classifier, path, Reader(), activation_type=kind, per_channel=per_channel
    )
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}
    with pytest.warns(QuantizeWarning, match="cannot do in 3 layers"):
        report = quantize(path, samples, out)
    assert [x["precision"] for x in report["layers"]] == ["int8"] * 3
    assert len(report["qdq"]["unrounded"]) == 2  # Into the pooling, and the output.
    assert report["outputs"][0]["qdq_sqnr_db"] > 30
    expected = toys.in_onnx(classifier, samples[:1])[0]
    assert toys.sqnr(expected, toys.in_ncnn(out / "model.param", samples[0])) > 30


@pytest.mark.filterwarnings("ignore::quant_export_ncnn.QuantizeWarning")
def test_torchs_habit_of_casting_and_pooling_the_integers(path, out):
    toy, grid = Toy(), (0.03, np.uint8(128))
    q = toy.op("Cast", toy.op("QuantizeLinear", toy.x, *grid), to=onnx.TensorProto.UINT8)
    x = toy.op("DequantizeLinear", toy.op("MaxPool", q, kernel_shape=[2, 2]), *grid)
    y = toy.conv(x, 3, 4, weight=stored(toy, WEIGHTS, 0.01))
    [layer] = quantize(toy.save(path, y), None, out)["layers"]
    assert layer["input_scale"] == pytest.approx(1 / 0.03)
    assert toys.shipped_sqnr(path, out, noise(3, 16, 16)) > 70


def test_a_layer_that_the_file_leaves_float_stays_so(path, out):
    toy = Toy()
    y = toy.conv(symmetric(toy, toy.x), 3, 4, weight=stored(toy, WEIGHTS, 0.01))
    y = toy.conv(toy.conv(y, 4, 3), 3, 4, weight=stored(toy, WEIGHTS, 0.02))
    reasons = [x["float_reason"] for x in quantize(toy.save(path, y), None, out)["layers"]]
    assert reasons == [None, "the model leaves it float", "the model leaves its input float"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: rounded(t, t.x, 0.0), "not a positive number"),
        (lambda t: rounded(t, t.x, t.op("ReduceMax", t.x, keepdims=0)), "as the model runs"),
        (lambda t: t.op("DequantizeLinear", t.op("QuantizeLinear", t.x, 0.1), 0.2), "different"),
    ],
)
def test_scales_that_cannot_be_taken_are_named(build, message, path, out):
    toy = Toy()
    with pytest.raises(QuantizeError, match=f"scales from .*toy.onnx.*{message}"):
        quantize(toy.save(path, toy.conv(build(toy), 3, 4)), None, out)


def test_without_data_a_model_needs_scales_but_no_size(classifier, path, out):
    with pytest.raises(QuantizeError, match=r"float model.*Give --data"):
        quantize(classifier, None, out)
    toy = Toy((1, 3, "h", "w"))
    toy.save(path, toy.conv(symmetric(toy, toy.x), 3, 4, weight=stored(toy, WEIGHTS, 0.01)))
    quantize(path, None, out, mean=128, std=64)
    assert toys.shipped_sqnr(path, out, noise(3, 9, 21)) > 70


@given(st.data(), st.booleans(), st.integers(1, 3), st.sampled_from([1, 2]))
def test_a_transposed_convolution_equals_its_substitute(
    tmp_path_factory, data, is_1d, stride, groups
):
    width, height = (data.draw(st.integers(1, 5)) for _ in range(2))
    pads = {key: data.draw(st.integers(0, 2)) for key in (4, 15, 14, 16)}
    extra = {key: data.draw(st.integers(0, stride - 1)) for key in (18, 19)}
    weight = noise(6, 4 // groups, 1 if is_1d else height, width)
    params = {0: 6, 1: width, 11: height, 3: stride, 5: 1, 6: weight.size, 7: groups, 9: 1}
    params = {
        k: x for k, x in (params | pads | extra).items() if not is_1d or k not in (11, 14, 16, 19)
    }
    kind = "Deconvolution" + "DepthWise" * (groups > 1) + "1D" * is_1d
    arrays = {"weight": weight.ravel(), "bias": noise(6) + 1}
    layer = Layer(kind, "up", ("in0",), ("out0",), params, arrays)
    graph, folder = (
        Graph([Layer("Input", "in0", (), ("in0",)), layer]),
        tmp_path_factory.mktemp("up"),
    )
    rewritten, x = (
        run_passes(
            graph,
            Context(outputs=["out0"], shapes={}, dynamic_axes={"in0": [0]}, must_be_int8=["up"]),
        ),
        noise(4, 7) if is_1d else noise(4, 6, 7),
    )
    assert kind not in {part.type for part in rewritten}
    expected, actual = (
        toys.in_ncnn(write_graph(g, folder / f"{i}.param"), x)
        for i, g in enumerate((graph, rewritten))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("most", [7, 127])
def test_brevitas_clips_the_integers(most, path, out):
    toy, zero, ends = Toy(), np.int8(0), (np.int8(-most), np.int8(most))

    def narrow(x, scale):
        q = toy.op("Clip", toy.op("QuantizeLinear", x, scale, zero), *ends)
        return toy.op("DequantizeLinear", q, scale, zero)

    y = toy.conv(narrow(toy.x, 2 / most), 3, 4, weight=narrow(toy.random(4, 3, 3, 3), 0.3 / most))
    report = quantize(toy.save(path, y), None, out)
    assert (report["layers"][0]["precision"], report["warnings"]) == ("int8", [])
    assert toys.shipped_sqnr(path, out, noise(3, 16, 16)) > 70


@pytest.mark.filterwarnings("ignore::quant_export_ncnn.QuantizeWarning")
@pytest.mark.parametrize("kind", ["float8", "negative blocks"])
def test_weights_on_no_grid_of_ncnns_are_rounded_again(kind, path, out):
    toy, values = Toy((1, 64)), integers(64, 8, most=7)
    if kind == "float8":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
        weight, exact = toy.op("DequantizeLinear", (values / 4).astype(dtype), 0.1), values / 40
    else:
        scales = np.linspace(-0.1, 0.1, 17)[:16].reshape(2, 8)
        weight = toy.op("DequantizeLinear", values, scales, axis=0, block_size=32)
        exact = values * scales.repeat(32, 0)
    toy.save(path, toy.op("MatMul", symmetric(toy, toy.x), weight), opset=21)
    [layer] = quantize(path, None, out)["layers"]
    assert "rounded again" in layer["qdq_difference"]
    assert toys.sqnr(noise(64) @ exact, toys.in_ncnn(out / "model.param", noise(64))) > 35


def test_the_float_model_keeps_a_clip_that_the_grid_makes_needless(path, out):
    toy, data = Toy(), 3 * noise(4, 3, 16, 16)
    y = toy.conv(symmetric(toy, toy.x, 0.1), 3, 4, weight=stored(toy, WEIGHTS, 0.01))
    y = rounded(toy, toy.op("Clip", y, 0.0, 6.0), 6 / 127)
    y = toy.conv(y, 4, 3, weight=stored(toy, integers(3, 4, 3, 3), 0.01))
    assert quantize(toy.save(path, y), data, out)["outputs"][0]["sqnr_db"] > 30
    activations = [toys.param_lines(out / f"{x}.param")[1][1]["9"] for x in ("float", "model")]
    assert activations == ["3", "1"]


@pytest.mark.filterwarnings("ignore:.*255 of its 256 levels")
@pytest.mark.parametrize(
    ("zero", "target"),
    [
        (np.uint8(0), "cpu"),
        (np.uint8(40), "vulkan"),
        (np.uint8(230), "cpu"),
        (np.int8(-128), "cpu"),
    ],
)
def test_a_zero_point_keeps_all_its_steps(zero, target, path, out):
    toy, lowest = Toy(), np.iinfo(zero.dtype).min - int(zero)
    x = rounded(toy, toy.x, 0.02, zero)
    y = toy.op("Conv", x, stored(toy, WEIGHTS, 0.01), pads=[1] * 4)
    [layer] = quantize(toy.save(path, y), None, out, target=target)["layers"]
    assert layer["input_scale"] == pytest.approx(1 / 0.02)
    steps = np.random.default_rng(0).uniform(1, 254, (3, 16, 16))
    assert toys.shipped_sqnr(path, out, (0.02 * (lowest + steps)).astype(np.float32)) > 90
    pads = {params.get("18", "0") for _, params in toys.param_lines(out / "model.param")}
    assert any(map(float, pads)) == (target == "cpu")


@pytest.mark.filterwarnings("ignore:.*255 of its 256 levels")
def test_a_depthwise_layer_keeps_a_scale_and_a_zero_point_for_each_channel(path, out):
    toy, scales = Toy(), np.array([0.1, 0.04, 0.5])
    x = rounded(toy, toy.x, scales, np.array([60, 120, 200], np.uint8))
    y = toy.op("Conv", x, stored(toy, integers(3, 1, 3, 3), 0.01), pads=[1] * 4, group=3)
    quantize(toy.save(path, y), None, out)
    assert toys.shipped_sqnr(path, out, noise(3, 16, 16)) > 90
