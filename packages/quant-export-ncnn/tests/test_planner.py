"""The default: each layer's form from its noise, its work and its bytes."""

import itertools
import json
from shutil import copytree

import numpy as np
import pytest

import toys
from quant_export_ncnn import QuantizeError, compare, quantize, run, verify
from quant_export_ncnn._ncnn import weighted as w
from quant_export_ncnn._ncnn.files import read_graph, stored_size
from quant_export_ncnn._report.text import summarize

SIDE = 20


def mobile(path, width=58):
    """A stem, two inverted residuals with hardswish, and a head, as phones run them."""
    toy = toys.Toy((1, 3, SIDE, SIDE))

    def conv(x, inputs, outputs, size, name, group=1):
        shape = outputs, inputs // group, size, size
        weight = toy.rng.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        given = weight.astype("f"), 0.1 * toy.rng.standard_normal(outputs, "f")
        return toy.op("Conv", x, *given, name=name, group=group, pads=[size // 2] * 4)

    x = conv(toy.op("Relu", conv(toy.x, 3, 8, 3, "stem")), 8, width, 1, "widen")
    for i in range(2):
        y = toy.op("HardSwish", conv(x, width, 192, 1, f"expand{i}"))
        y = toy.op("HardSwish", conv(y, 192, 192, 3, f"depthwise{i}", 192))
        x = toy.op("Add", x, conv(y, 192, width, 1, f"project{i}"))
    return toy.save(path, conv(toy.op("Relu", conv(x, width, 16, 3, "neck")), 16, 5, 1, "head"))


@pytest.fixture(scope="module")
def data():
    return toys.noise(40, 3, SIDE, SIDE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mobile(tmp_path_factory.mktemp("mobile") / "mobile.onnx")


@pytest.fixture(scope="module")
def default(tmp_path_factory, model, data):
    return quantize(model, data, folder := tmp_path_factory.mktemp("default")), folder


def forms(report):
    return {x["onnx_nodes"][0]: x["stored_as"] for x in report["layers"]}


def sqnr(folder, samples):
    expected, actual = (
        np.array([[*x.values()] for x in run(folder, samples, use_float=use)]) for use in (1, 0)
    )
    return 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())


def test_the_default_is_faster_than_fp16_smaller_and_good(default):
    report, folder = default
    fp16, ours, every = report["comparison"]["models"]
    assert (report["target"], report["prefer"], report["verdict"]) == ("phone", "balanced", "good")
    assert ours["work"] < 0.9 * fp16["work"] < every["work"]
    assert ours["bytes"] == (folder / "model.bin").stat().st_size < 0.7 * fp16["bytes"]
    assert every["sqnr_db"] < ours["sqnr_db"] < fp16["sqnr_db"]
    assert sqnr(folder, toys.noise(60, 3, SIDE, SIDE)[40:]) > 26
    expected = {"stem": "fp16", "expand0": "int8", "neck": "table"}
    assert {name: forms(report)[name] for name in expected} == expected
    assert not report["warnings"]


def test_the_summary_sets_three_models_side_by_side_with_estimated_times(default):
    lines = summarize(default[0])
    start = [heading for heading, _ in lines].index("Compared")
    assert [text.split("  ")[0] for _, text in lines[start + 1 : start + 4]] == [
        "fp16",
        "this model",
        "all int8",
    ]
    assert any(text.endswith("Raspberry Pi 5, estimated") for _, text in lines)
    assert "Raspberry Pi 5" in (default[1] / "report.html").read_text(encoding="utf-8")


def test_the_same_samples_give_the_same_bytes(default, model, data, out):
    quantize(model, data[::-1], out, jobs=1)
    for name in ("model.param", "model.bin"):
        assert (out / name).read_bytes() == (default[1] / name).read_bytes()


def test_a_table_takes_a_byte_for_each_weight_and_gptq_betters_it(default, model, out):
    [neck] = (x for x in read_graph(default[1] / "model.param") if x.name.startswith("neck"))
    assert len(np.unique(neck.arrays["weight"])) <= 256
    stored = neck.with_arrays(weight=neck.arrays["weight"].astype(np.float16))
    assert stored_size([stored]) == 4 + 1024 + w.weight_count(neck) + 4 * w.outputs(neck)
    nearest = quantize(model, None, out)
    fitted, plain = (
        next(x["own_sqnr_db"] for x in report["layers"] if "neck" in x["onnx_nodes"])
        for report in (default[0], nearest)
    )
    assert fitted > plain + 0.5 > 38


def test_without_data_the_model_is_small_and_not_judged(model, data, out):
    report = quantize(model, None, out)
    assert (report["verdict"], report["scales_from"]) == ("not judged", "none")
    assert {*forms(report).values()} == {"table", "fp16"}
    assert report["size"]["int8_bytes"] < 0.32 * report["size"]["float_bytes"]
    assert sqnr(out, data) > 30
    with pytest.raises(QuantizeError, match="Give --data"):
        quantize(model, None, out, prefer="size")


def test_size_makes_every_layer_int8_as_it_is(model, data, out):
    report = quantize(model, data, out, prefer="size", effort="fast")
    assert {*forms(report).values()} == {"int8"}
    assert [x["ncnn_name"] for x in report["layers"]] == [*forms(report)]
    assert any("slower on armv8.2" in text for _, text in summarize(report))


def test_a_stricter_budget_takes_more_work_or_bytes_and_is_met(model, data, out):
    reports = [quantize(model, data, out, effort="fast", min_sqnr=x) for x in (20, 36, 55, 100)]
    assert [x["budget"][0] for x in reports if not x["budget"][0]["met"]] == []
    ours = [report["comparison"]["models"][1] for report in reports]
    for a, b in itertools.pairwise(ours):
        assert a["work"] < b["work"] or a["bytes"] < b["bytes"]
    assert {*forms(reports[-1]).values()} == {"float32"}


def test_a_layer_that_int8_ruins_stays_float_unless_speed_is_preferred(path, out):
    toy = toys.Toy((1, 128, 12, 12))
    weight = toy.rng.standard_normal((2, 128, 128, 1, 1), "f") / 11
    weight[0, :, 0] = 0  # It ignores the channel that decides the range.
    y = toy.op("Relu", toy.op("Conv", toy.x, weight[0], name="first"))
    toy.save(path, toy.op("Conv", y, weight[1], name="second"))
    samples = np.array(toys.noise(40, 128, 12, 12))
    samples[..., 0, :, :] *= 1000
    balanced = quantize(path, samples, out, effort="fast")
    assert (forms(balanced), balanced["verdict"]) == ({"first": "table", "second": "int8"}, "good")
    assert "accuracy" in balanced["layers"][0]["float_reason"]
    assert forms(quantize(path, samples, out, effort="fast", prefer="speed"))["first"] == "int8"


def test_where_int8_buys_no_speed_the_summary_says_so(classifier, samples, out):
    report = quantize(classifier, samples, out, effort="fast")
    assert "int8" not in forms(report).values()
    assert any("buys this model no speed on armv8.2" in text for _, text in summarize(report))


def test_a_rewritten_layer_is_kept_float_by_its_own_name_and_in_16_bits(model, data, out):
    report = quantize(model, data, out, effort="fast", keep_float="expand0")
    [layer] = (x for x in report["layers"] if x["onnx_nodes"] == ["expand0"])
    assert (layer["ncnn_name"], layer["stored_as"]) == ("expand0+rewritten", "fp16")


@pytest.mark.parametrize("source", ["the ONNX file", "float.param"])
def test_our_table_fits_the_rewritten_layers_and_ships_as_it_is(default, model, data, out, source):
    given = default[1] / source if source == "float.param" else model
    report = quantize(given, None, out, table=default[1] / "model.table", eval_data=data)
    int8 = [[x["precision"] for x in some["layers"]] for some in (report, default[0])]
    assert int8[0] == int8[1]
    assert {x["stored_as"] for x in report["layers"]} == {"int8", "float32"}
    assert sqnr(out, data) > 20


def test_compare_takes_two_output_folders(default, model, data, tmp_path, out):
    quantize(model, data, small := tmp_path / "small", prefer="size", effort="fast")
    first, second = compare(default[1], small, data, out)["comparison"]["models"]
    assert second["name"] == "small"
    assert first["sqnr_db"] == pytest.approx(sqnr(default[1], data), abs=0.1)
    assert second["sqnr_db"] == pytest.approx(sqnr(small, data), abs=0.1)
    assert first["work"] < second["work"]
    assert json.loads((out / "report.json").read_bytes())["comparison"]["samples"] == len(data)
    with pytest.raises(QuantizeError, match="Give two such folders"):
        compare(default[1], small / "model.param", data, tmp_path / "other")


@pytest.mark.parametrize("target", ["armv8.2", "armv8.6", "armv8", "armv7"])
def test_the_default_is_right_on_arm(default, data, tmp_path, on_arm, target):
    entry = verify(copytree(default[1], tmp_path / "copy"), data[:2], on_arm(target))
    assert entry["sqnr_db"] > entry["here_sqnr_db"] - 2
