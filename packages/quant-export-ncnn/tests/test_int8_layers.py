"""What is written computes what the ONNX model does, in the stock ncnn wheel."""

import math
from dataclasses import replace

import numpy as np
import pytest

from quant_export_ncnn import QuantizeError, QuantizeWarning
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph
from toys import Toy, in_ncnn, in_onnx, noise, param_lines, quantize, shipped_sqnr, sqnr, table_rows

# One layer of 8-bit inputs and weights leaves about 38 dB; a wrong kernel leaves about 0.
GOOD_DB = 30


def all_int8(report):
    return {layer["precision"] for layer in report["layers"]} == {"int8"}


def terms(out):
    kinds = ("Convolution", "ConvolutionDepthWise", "InnerProduct")
    lines = param_lines(out / "model.param")
    return [int(params.get("8", 0)) for kind, params in lines if kind in kinds]


def built_from_table(out):
    """What ncnn2int8 makes of the table: ncnn itself rounds the float weights as it loads them."""
    rows, layers = table_rows(out), []
    for layer in read_graph(out / "float.param"):
        if layer.name in rows:
            scales = {
                "weight_inv_scales": rows[f"{layer.name}_param_0"],
                "input_inv_scale": rows[layer.name],
            }
            layer = replace(layer, arrays=layer.arrays | scales).with_params(int8_scale_term=1)
        layers.append(layer)
    return write_graph(Graph(layers), out.parent / "from_table.param")


def test_every_filter_uses_the_full_8_bits(baseline):
    layers = [layer for layer in read_graph(baseline / "model.param") if "weight" in layer.arrays]
    assert len(layers) == 3
    for layer in layers:
        weights = layer.arrays["weight"].reshape(layer.params[0], -1)
        assert weights.dtype == np.int8
        assert set(np.abs(weights.astype(int)).max(1)) == {127}


def test_the_table_rebuilds_the_same_model(baseline, samples):
    rebuilt = in_ncnn(built_from_table(baseline), samples[0])
    assert sqnr(in_ncnn(baseline / "model.param", samples[0]), rebuilt) > 80


@pytest.mark.parametrize(
    ("inputs", "outputs", "group"),
    [
        (16, 16, 2),
        (16, 32, 2),
        (12, 12, 4),
        (32, 32, 8),
        (8, 16, 8),
        (3, 24, 3),
        (8, 8, 8),
        (5, 5, 5),
    ],
)
@pytest.mark.parametrize("followed", [False, True])
def test_grouped_convolutions_match_with_a_scale_per_channel(
    path, out, inputs, outputs, group, followed
):
    toy = Toy((1, inputs, 9, 9))
    # Every second filter is so small that a scale shared by its group would round it to zero.
    gain = np.float32([1, 1e-3] * outputs)[:outputs]
    weight = toy.random(outputs, inputs // group, 3, 3) * gain[:, None, None, None]
    y = toy.conv(toy.x, inputs, outputs, group=group, weight=weight, bias=None)
    toy.save(path, toy.conv(y, outputs, 4, 1) if followed else y)
    data = noise(6, inputs, 9, 9)
    assert all_int8(quantize(path, data, out))
    assert 0 not in terms(out)
    expected, actual = in_onnx(path, data[:1])[0][0], in_ncnn(out / "model.param", data[0])
    assert min(map(sqnr, expected, actual)) > GOOD_DB - 3
    assert sqnr(expected, in_ncnn(built_from_table(out), data[0])) > GOOD_DB - 3


def test_layers_without_bias_match(path, out):
    toy = Toy((1, 3, 6, 6))
    y = toy.conv(toy.conv(toy.x, 3, 8, bias=None), 8, 8, group=8, bias=None)
    y = toy.op("Gemm", toy.op("Flatten", y), toy.random(12, 288), transB=1)
    toy.save(path, toy.op("MatMul", y, toy.random(12, 20)))
    data = noise(8, 3, 6, 6)
    report = quantize(path, data, out)
    assert all_int8(report)
    assert len(report["layers"]) == 4
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


@pytest.mark.parametrize("bias", [None, (8,), (1, 8), ()])
@pytest.mark.parametrize("attributes", [{}, {"transB": 1, "alpha": 2.0, "beta": -0.5}])
def test_every_form_of_gemm_becomes_int8(path, out, bias, attributes):
    toy = Toy((1, 12))
    weight = toy.random(8, 12) if attributes else toy.random(12, 8)
    extra = [] if bias is None else [toy.rng.standard_normal(bias)]
    toy.save(path, toy.op("Gemm", toy.x, weight, *extra, name="fc", **attributes))
    data = noise(8, 12)
    (layer,) = quantize(path, data, out)["layers"]
    assert (layer["precision"], layer["onnx_weights"]) == ("int8", ["fc.input1"])
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 1]},
        {"dilations": [2, 2]},
        {"pads": [0, 1, 2, 0]},
        {"pads": None, "auto_pad": "SAME_UPPER", "strides": [2, 2]},
    ],
)
def test_strides_dilation_and_padding_match(path, out, attributes):
    toy = Toy((1, 8, 12, 12))
    toy.save(path, toy.conv(toy.conv(toy.x, 8, 8, **attributes), 8, 8, group=8, **attributes))
    data = noise(4, 8, 12, 12)
    assert all_int8(quantize(path, data, out))
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


@pytest.mark.parametrize(("mode", "value"), [("constant", -2.5), ("reflect", 0.0), ("edge", 0.0)])
def test_explicit_padding_between_int8_layers_matches(path, out, mode, value):
    toy = Toy((1, 8, 6, 6))
    y = toy.op("Pad", toy.conv(toy.x, 8, 8), [0, 0, 1, 1, 0, 0, 1, 1], value, mode=mode)
    toy.save(path, toy.conv(y, 8, 8, pads=[0] * 4))
    data = noise(8, 8, 6, 6)
    assert all_int8(quantize(path, data, out))
    assert terms(out) == [2 if value else 102, 2]
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-40])
@pytest.mark.parametrize(("channels", "group"), [(8, 1), (8, 8), (5, 5)])
def test_an_empty_filter_gives_its_bias(path, out, size, channels, group):
    toy = Toy((1, channels, 8, 8))
    weight = toy.random(channels, channels // group, 3, 3)
    weight[2] *= size
    bias = np.full(channels, 0.25, np.float32)
    toy.save(path, toy.conv(toy.x, channels, channels, group=group, weight=weight, bias=bias))
    data = noise(4, channels, 8, 8) / 100
    assert all_int8(quantize(path, data, out))
    assert all(((row > 0) & (row < math.inf)).all() for row in table_rows(out).values())
    np.testing.assert_allclose(in_ncnn(out / "model.param", data[0])[2], 0.25, rtol=1e-6)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_extreme_scales_are_written_without_loss(path, out, size):
    toy = Toy()
    y = toy.op("Clip", toy.conv(toy.x, 3, 8, bias=None), -size * 1.25, size * 1.25)
    toy.save(path, toy.conv(y, 8, 8, weight=toy.random(8, 8, 3, 3) / size, bias=None))
    data = noise(4, 3, 16, 16) * size
    quantize(path, data, out)
    rows = table_rows(out)
    assert len(rows) == 4
    for layer in read_graph(out / "model.param").layers[1:]:
        assert not 1e-6 < rows[layer.name] < 1e8
        assert rows[layer.name] == layer.arrays["input_inv_scale"]
        assert (rows[f"{layer.name}_param_0"] == layer.arrays["weight_inv_scales"]).all()
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


def test_int8_passes_on_only_where_every_reader_takes_it(path, out):
    toy = Toy((1, 3, 8, 8))
    fork = toy.op("Relu", toy.conv(toy.x, 3, 8))
    left, right = toy.conv(fork, 8, 8, 1), toy.conv(fork, 8, 8, group=8)
    skip = toy.conv(toy.op("Add", left, right), 8, 8)
    shown = toy.conv(toy.op("Add", toy.conv(skip, 8, 8), skip), 8, 8)
    last = toy.op("Flatten", toy.conv(shown, 8, 8))
    toy.save(path, toy.linear(last, 512, 30), shown)
    data = noise(8, 3, 8, 8)
    quantize(path, data, out)
    assert [term > 100 for term in terms(out)] == [True] + [False] * 5 + [True, False]
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB - 5


@pytest.mark.parametrize(
    ("op", "fused"),
    [
        (["Relu"], 1),
        (["LeakyRelu"], 2),
        (["Clip", 0.0, 6.0], 1),  # int8 saturates below 6.
        (["Clip", -1.0, 6.0], 3),
        (["Max", -0.5], 3),
        (["Sigmoid"], 4),
        (["HardSwish"], 6),
    ],
)
def test_activations_are_fused_and_int8_passes_through_them(path, out, op, fused):
    toy = Toy()
    y = toy.op(op[0], toy.conv(toy.x, 3, 12), *op[1:])
    y = toy.op(op[0], toy.conv(y, 12, 12, group=12), *op[1:])
    toy.save(path, toy.conv(y, 12, 8, 1))
    data = noise(4, 3, 16, 16)
    quantize(path, data, out)
    lines = param_lines(out / "model.param")[1:]
    assert [(p["8"], int(p.get("9", 0))) for _, p in lines] == [
        ("102", fused),
        ("101", fused),
        ("2", 0),
    ]
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB - 3


def test_resize_silu_squeeze_and_excite_and_concat_match(path, out):
    toy = Toy()
    y = toy.conv(toy.x, 3, 16)
    silu = toy.op("Mul", y, toy.op("Sigmoid", y))
    small = toy.op("HardSwish", toy.conv(silu, 16, 16, strides=[2, 2]))
    squeezed = toy.op("Relu", toy.conv(toy.op("GlobalAveragePool", small), 16, 8, 1))
    excited = toy.op("Mul", small, toy.op("HardSigmoid", toy.conv(squeezed, 8, 16, 1)))
    large = toy.op("Resize", excited, "", [1.0, 1, 2, 2], mode="nearest")
    toy.save(path, toy.conv(toy.op("Concat", large, silu, axis=1), 32, 8, 1))
    data = noise(8, 3, 16, 16)
    assert all_int8(quantize(path, data, out))
    assert shipped_sqnr(path, out, data[0]) > GOOD_DB


def winograd_toy(path, channels):
    """Equal weights, so that a flat input drives the sum to its greatest."""
    toy = Toy((1, channels, 8, 8))
    weight = np.full((16, channels, 3, 3), 0.01, np.float32)
    return toy.save(path, toy.conv(toy.x, channels, 16, weight=weight))


@pytest.mark.parametrize(
    ("channels", "winograd_off", "narrowed"),
    [(25, False, 0), (26, False, 16), (35, False, 16), (37, True, 0), (256, True, 0)],
)
def test_no_input_overflows_winograd_and_it_stays_on_where_it_can(
    path, out, channels, winograd_off, narrowed
):
    # The sum reaches channels * 9 * 127 * 127, which passes 2**31 / 576 at 26 channels.
    winograd_toy(path, channels)
    data = np.sign(noise(4, channels, 8, 8))
    (layer,) = quantize(path, data, out)["layers"]
    assert (layer["winograd_off"], layer["narrowed_filters"]) == (winograd_off, narrowed)
    assert (param_lines(out / "model.param")[1][1].get("31") == "64") == winograd_off
    assert bool(layer["table_difference"]) == winograd_off
    worst = np.ones_like(data[0])
    assert shipped_sqnr(path, out, worst) > 40
    assert sqnr(in_onnx(path, worst[None])[0], in_ncnn(built_from_table(out), worst)) > 20


def test_an_input_that_cannot_be_negative_leaves_more_headroom(path, out):
    toy = Toy((1, 48, 8, 8))
    weight = np.full((16, 48, 3, 3), 0.01, np.float32)
    weight[:, ::2] *= -1
    signed = toy.conv(toy.x, 48, 16, weight=weight, name="signed")
    unsigned = toy.conv(toy.op("Relu", toy.x), 48, 16, weight=weight * 2, name="unsigned")
    report = quantize(toy.save(path, signed, unsigned), noise(4, 48, 8, 8), out)
    off = {layer["onnx_nodes"][0]: layer["winograd_off"] for layer in report["layers"]}
    assert off == {"signed": True, "unsigned": False}


def test_a_layer_that_ncnn_miscomputes_is_caught_and_left_float(path, out, monkeypatch):
    # Without the proof of headroom, the real kernel overflows on bright samples.
    monkeypatch.setattr("quant_export_ncnn._ncnn.weighted.may_use_winograd", lambda layer: False)
    data = 1 + noise(4, 256, 8, 8) / 100
    (layer,) = quantize(winograd_toy(path, 256), data, out)["layers"]
    assert "wrong result" in layer["float_reason"]
    assert shipped_sqnr(path, out, data[0]) > 35


def test_a_sum_that_could_overflow_int32_stays_float(path, out):
    toy = Toy((1, 140_000))
    y = toy.op("Gemm", toy.x, np.ones((4, 140_000)), transB=1)
    report = quantize(toy.save(path, toy.linear(y, 4, 4)), noise(4, 140_000), out)
    assert [x["precision"] for x in report["layers"]] == ["float", "int8"]
    assert "int32" in report["layers"][0]["float_reason"]


def test_every_layer_left_float_has_a_reason(path, out):
    toy = Toy()
    dead = toy.op("Relu", toy.conv(toy.x, 3, 8, bias=np.full(8, -99.0), name="first"))
    y = toy.op("Add", toy.conv(dead, 8, 3, name="starved"), toy.x)
    y = toy.op("ConvTranspose", y, toy.random(3, 4, 2, 2), strides=[2, 2], name="up")
    report = quantize(toy.save(path, y), noise(4, 3, 16, 16), out)
    assert {x["onnx_nodes"][0]: x["float_reason"] for x in report["layers"]} == {
        "first": None,
        "starved": "its input was zero on every calibration sample",
        "up": "ncnn has no int8 Deconvolution, and as a convolution this one would not pay",
    }


@pytest.mark.parametrize(
    ("patterns", "floats"),
    [("body", ["body"]), (["stem.input1", "h*"], ["stem", "head"]), ("head:0", ["head"])],
)
def test_keep_float_takes_node_weight_and_output_names(classifier, samples, out, patterns, floats):
    report = quantize(classifier, samples, out, keep_float=patterns)
    kept = [x for x in report["layers"] if x["precision"] == "float"]
    assert [x["onnx_nodes"][0] for x in kept] == floats
    assert all("--keep-float" in x["float_reason"] for x in kept)
    assert [term == 0 for term in terms(out)] == [x in kept for x in report["layers"]]
    assert not {x["ncnn_name"] for x in kept} & set(table_rows(out))
    assert shipped_sqnr(classifier, out, samples[0]) > GOOD_DB


def test_a_keep_float_pattern_that_matches_nothing_gives_the_nearest_names(
    classifier, samples, out
):
    with pytest.raises(QuantizeError, match=r"'bodi' matches no layer.*\['body'"):
        quantize(classifier, samples, out, keep_float="bodi")


def test_the_layer_that_loses_most_scores_lowest(path, out):
    toy = Toy()
    # One huge channel that the next layer ignores takes the whole range from the rest.
    weight, reader = toy.random(8, 8, 1, 1), toy.random(8, 8, 1, 1)
    weight[0] *= 200
    reader[:, 0] = 0
    y = toy.conv(toy.conv(toy.x, 3, 8), 8, 8, 1, weight=weight)
    toy.save(path, toy.conv(toy.conv(y, 8, 8, 1, weight=reader, name="victim"), 8, 8))
    data = noise(4, 3, 16, 16)
    with pytest.warns(QuantizeWarning, match="probably not usable"):
        report = quantize(path, data, out)
    assert min(report["layers"], key=lambda x: x["own_sqnr_db"])["onnx_nodes"] == ["victim"]
    assert quantize(path, data, out, keep_float="victim")["outputs"][0]["sqnr_db"] > GOOD_DB
