"""The real ppq, as a source of scales."""

import importlib.util
import sys

import numpy as np
import pytest

from quant_export_ncnn import QuantizeError
from quant_export_ncnn._ncnn.files import read_graph
from toys import Toy, contents, in_ncnn, in_onnx, noise, quantize, shipped_sqnr, sqnr


def test_its_scales_reach_the_right_layers_and_its_table_builds_the_same(path, out, tmp_path):
    toy = Toy()
    r = toy.random
    y = toy.op(
        "BatchNormalization", toy.conv(toy.x, 3, 8, name="a 1"), r(8), r(8), r(8), r(8) ** 2 + 1
    )
    y = toy.op("Relu", y)
    # Two layers of one shape, whose inputs differ a hundredfold; the factor is folded into "b".
    large = toy.op("Mul", toy.conv(y, 8, 8, 1, name="b"), 100.0)
    y = toy.op("Add", toy.conv(large, 8, 8, 1, name="c"), toy.conv(y, 8, 8, 1, name="d"))
    y = toy.op("ReduceMean", y, [2, 3], keepdims=0)
    toy.save(path, toy.linear(y, 8, 10, name="last"), opset=18)
    data = noise(4, 3, 16, 16)  # Fewer than the 8 steps that ppq insists on.
    report = quantize(path, data, out, engine="ppq")

    layers = {x["onnx_nodes"][0]: x for x in report["layers"]}
    assert [x["precision"] for x in layers.values()] == ["int8"] * 5
    # On so few values, ppq's percentile is the mean of each sample's extremes.
    reach = max(data.max((1, 2, 3)).mean(), -data.min((1, 2, 3)).mean())
    assert layers["a 1"]["input_scale"] == pytest.approx(127 / reach, rel=1e-5)
    assert (
        layers["b"]["input_scale"] == layers["d"]["input_scale"] > 20 * layers["c"]["input_scale"]
    )
    peaks = [np.abs(x.arrays["weight"]).max() for x in read_graph(out / "model.param") if x.arrays]
    assert peaks == [31, 127, 127, 127, 127]
    assert shipped_sqnr(path, out, data[0]) > 20
    assert (report["scales_from"], report["packages"]["ppq"]) == ("ppq", "0.6.6")
    assert not [name for name in sys.modules if name.startswith(("ppq", "onnx.mapping"))]

    quantize(path, None, tmp_path / "again", table=out / "model.table")
    assert contents(tmp_path / "again") == contents(out)


def test_equalization_changes_the_float_weights_but_not_their_result(path, out):
    toy = Toy()
    spread = np.geomspace(0.3, 100, 8, dtype="f")
    first, second = toy.random(8, 3, 1, 1) * spread[:, None, None, None], toy.random(4, 8, 1, 1)
    y = toy.op("Relu", toy.conv(toy.x, 3, 8, 1, weight=first))
    toy.save(path, toy.conv(y, 8, 4, 1, weight=second / spread[:, None, None]))
    data = noise(600, 3, 16, 16)
    report = quantize(path, data, out, engine="ppq", equalize=True, method="max")
    assert report["calibration"]["samples"] == 512
    peaks = np.abs(read_graph(out / "float.param").layers[1].arrays["weight"].reshape(8, 3)).max(1)
    assert peaks.max() / peaks.min() < 20
    assert sqnr(in_onnx(path, data[:1])[0], in_ncnn(out / "float.param", data[0])) > 100
    assert shipped_sqnr(path, out, data[0]) > 25


def test_an_op_that_ppq_lacks_is_named(path, out, samples):
    toy = Toy()
    toy.save(path, toy.conv(toy.op("Atan", toy.conv(toy.x, 3, 4), name="odd"), 4, 4))
    with pytest.raises(QuantizeError, match=r"ppq exited .*odd.*Drop --engine ppq"):
        quantize(path, samples, out, engine="ppq")
    assert not out.exists()


def test_without_the_extra_the_error_has_the_install_command(command, classifier, out, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "ppq" else find(x))
    code, _, said = command("quantize", classifier, "--engine", "ppq", "--out", out)
    assert code == 1
    assert 'uv pip install "quant-export-ncnn[ppq] @ git+' in said
