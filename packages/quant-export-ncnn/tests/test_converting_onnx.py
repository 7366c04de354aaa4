"""Unusual ONNX models, through the public interface: they work, or we say where."""

import re
import shlex

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, run
from quant_export_ncnn._frontends.onnx.lower.op import RULES
from toys import Toy, in_onnx, noise, quantize, shipped_sqnr, sqnr


def focus(path, shape):
    """YOLOv5's first layer, and a mean over the channels."""
    toy = Toy(shape)
    parts = [
        toy.op("Slice", toy.x, [i, j], [2**62] * 2, [2, 3], [2, 2]) for i in (0, 1) for j in (0, 1)
    ]
    y = toy.conv(toy.op("Concat", *parts, axis=1), 12, 8, name="stem")
    return toy.save(path, toy.op("ReduceMean", y, [1], keepdims=0), opset=18)


def test_layers_keep_their_onnx_names(path, out, samples):
    report = quantize(focus(path, (1, 3, 16, 16)), samples, out)
    assert [(x["onnx_nodes"], x["precision"]) for x in report["layers"]] == [(["stem"], "int8")]
    assert shipped_sqnr(path, out, samples[0]) > 30


def test_dynamic_axes_stay_dynamic(path, out, samples):
    toy = Toy((1, 3, "height", "width"))
    y = toy.op("Transpose", toy.conv(toy.x, 3, 8, strides=[2, 2]), perm=[0, 2, 3, 1])
    y = toy.op("MatMul", toy.op("LayerNormalization", y, noise(8)), toy.random(8, 6))
    toy.save(path, toy.op("ReduceMean", toy.op("Slice", y, [1], [-1], [2]), [3]), opset=18)
    assert quantize(path, samples, out)["inputs"][0]["shape"] == [1, 3, None, None]
    assert shipped_sqnr(path, out, noise(3, 9, 41)) > 25


def test_positions_follow_the_length_of_the_text(path, out):
    toy = Toy((1, "tokens"), dtype=TensorProto.INT64)
    places = toy.op("Range", 0, toy.op("Gather", toy.op("Shape", toy.x), 1), 1)
    y = toy.op("Add", *(toy.op("Gather", toy.random(200, 8), x) for x in (toy.x, places)))
    y = toy.op("Softmax", toy.op("MatMul", y, toy.op("Transpose", y, perm=[0, 2, 1])))
    toy.save(path, toy.op("Where", toy.op("IsNaN", y), 0.0, y))
    quantize(path, toy.rng.integers(0, 200, (8, 12)), out)
    ids = np.arange(150)[None]
    assert sqnr(in_onnx(path, ids)[0], *run(out, [ids])[0].values()) > 30


@pytest.mark.parametrize("rows_differ", [False, True])
def test_a_fixed_first_axis_is_a_batch_only_if_its_rows_are_treated_alike(path, out, rows_differ):
    toy = Toy((2, 3, 8, 8))
    y = toy.op("Add", toy.conv(toy.x, 3, 4), noise(2, 4, 1, 1) if rows_differ else noise(4, 1, 1))
    toy.save(path, toy.op("ReduceMean", toy.op("Reshape", y, [2, 4, 64]), [1]), opset=18)
    data = noise(8, 2, 3, 8, 8)
    assert quantize(path, data, out)["inputs"][0]["shape"][0] == 1 + rows_differ
    found = [x for outputs in run(out, [data[0]]) for x in outputs.values()]
    assert sqnr(in_onnx(path, data[0])[0], np.concatenate(found)) > 30


def by_sample_rate(path):
    toy = Toy()
    rate, y = toy.input("rate", (), TensorProto.INT64), toy.conv(toy.x, 3, 4)
    branches = {
        f"{name}_branch": helper.make_graph(
            [helper.make_node(kind, [y], [name])],
            name,
            [],
            [helper.make_tensor_value_info(name, 1, None)],
        )
        for name, kind in (("then", "Relu"), ("else", "Neg"))
    }
    return toy.save(path, toy.op("If", toy.op("Equal", rate, 16000), name="choice", **branches))


def test_an_input_that_chooses_a_branch_is_fixed_with_a_warning(path, out, samples):
    data = {"x": samples, "rate": np.full(8, 8000)}
    with pytest.warns(QuantizeWarning, match="right only for rate=8000"):
        quantize(by_sample_rate(path), data, out)
    assert sqnr(in_onnx(path, samples[:1], np.array(8000))[0], run(out, data)[0]["choice:0"]) > 30


@pytest.mark.parametrize(
    ("place", "message"), [(1, "'choice' has a condition"), (7, "once for each")]
)
def test_a_branch_that_changes_with_the_data_is_refused(path, out, samples, place, message):
    data = {"x": samples, "rate": np.where(np.arange(8) == place, 16000, 8000)}
    with pytest.raises(QuantizeError, match=message):
        quantize(by_sample_rate(path), data, out)


@pytest.fixture
def with_top_k(path):
    toy = Toy()
    y = toy.op("Sigmoid", toy.conv(toy.conv(toy.x, 3, 8, name="stem"), 8, 6, name="head"))
    rows = toy.op("Reshape", y, [6, 256], name="it's rows")
    best = toy.op(
        "TopK", toy.op("ReduceMax", rows, axes=[0], keepdims=0), [5], name="best", outputs=2
    )
    return toy.save(path, toy.op("Gather", rows, best[1], axis=1))


def test_the_option_in_the_error_cuts_post_processing_off(
    with_top_k, out, samples, command, tmp_path
):
    np.save(data := tmp_path / "data.npy", samples)
    arguments = "quantize", with_top_k, "--data", data, "--out", out, "--effort", "fast"
    code, _, errors = command(*arguments)
    assert code == 1
    errors = " ".join(errors.split())
    assert "its TopK node 'best' ranks values" in errors
    option = shlex.split(re.search("add (--outputs .*), and", errors)[1])
    assert option == ["--outputs", "it's rows:0"]
    assert command(*arguments, *option)[0] == 0
    assert run(out, samples)[0]["it's rows:0"].shape == (6, 256)
    assert command("quantize", "--config", out / "quant-ncnn.toml")[0] == 0


def test_what_only_a_branch_after_the_cut_reads_is_cut_off_too(path, out, samples):
    """As with torchvision's NMS, which is skipped if there are no boxes."""
    toy = Toy()
    y = toy.conv(toy.x, 3, 8, name="head")
    found = toy.op("Cast", toy.op("NonZero", y), to=TensorProto.FLOAT)
    branches = {
        name: helper.make_graph(
            [helper.make_node("Identity", [found], [name])],
            name,
            [],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)],
        )
        for name in ("then_branch", "else_branch")
    }
    is_any = toy.op("Cast", toy.op("ReduceMax", y, keepdims=0), to=TensorProto.BOOL)
    model = toy.save(path, toy.op("If", is_any, **branches))
    report = quantize(model, samples, out, outputs="head")
    assert [x["onnx_name"] for x in report["outputs"]] == ["head:0"]


def test_inspect_says_the_same_without_data(with_top_k, classifier, command):
    code, printed, _ = command("inspect", with_top_k)
    assert code == 0
    for line in (
        "x [1, 3, 16, 16] float32",
        "TopK node 'best'",
        "--outputs",
        "100% of the weights",
    ):
        assert line in " ".join(printed.split())
    assert "Converts" not in printed
    assert "head:0 [1, 10]" in command("inspect", classifier)[1]
    assert "Converts" in command("inspect", with_top_k, "--outputs", "head")[1]


def test_a_part_between_two_tensors(with_top_k, out):
    report = quantize(with_top_k, noise(8, 8, 16, 16), out, inputs="stem:0", outputs=["head"])
    assert [x["onnx_nodes"] for x in report["layers"]] == [["head"]]
    assert [x["onnx_name"] for x in report["inputs"]] == ["stem:0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "haed"}, "'haed' is no tensor.*nearest names are 'head'"),
        ({"inputs": "head", "outputs": "stem"}, "No output depends on --inputs 'head:0'"),
    ],
)
def test_a_cut_that_cannot_be_is_explained(with_top_k, samples, out, options, message):
    with pytest.raises(QuantizeError, match=message):
        quantize(with_top_k, samples, out, **options)


def test_a_wrong_rule_is_caught_at_the_first_tensor_that_differs(path, out, samples, monkeypatch):
    monkeypatch.setitem(RULES, "Conv", lambda op, conv=RULES["Conv"]: conv(op) * 1.01)
    with pytest.raises(
        QuantizeError, match=r"differs is 'stem:0', at 40\.0 dB, from the Conv node"
    ):
        quantize(focus(path, (1, 3, 16, 16)), samples, out)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attention, self.head = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 4)

    def forward(self, x, padding, scale=1.0):
        return self.head(self.attention(x, x, x, padding, need_weights=False)[0].mean(1)) * scale


@pytest.mark.parametrize("form", ["loader", "generator", "dict", "file"])
def test_a_pytorch_model_goes_straight_in(out, form, tmp_path):
    model, x = Masked(), torch.tensor(noise(8, 5, 16))
    padding = torch.arange(5) > torch.arange(8)[:, None]
    rows = torch.utils.data.TensorDataset(x, padding, torch.arange(8))
    np.savez(tmp_path / "data.npz", padding=padding, x=x, labels=np.arange(8))
    data = {
        "loader": torch.utils.data.DataLoader(rows, 4),
        "generator": (row for row in rows),
        "dict": {"padding": padding, "x": x},
        "file": tmp_path / "data.npz",
    }[form]
    report = quantize(model, data, out)
    assert model.training
    assert (report["float_check"]["against"], report["calibration"]["samples"]) == ("PyTorch", 8)
    found = run(out, [(x[2], padding[2])])[0].values()
    assert sqnr(model.eval()(x, padding)[2].detach(), *found) > 25


def test_a_pytorch_model_takes_photos_of_a_given_size(out, tmp_path):
    model, photos = nn.Conv2d(3, 4, 3), toys.photo_folder(tmp_path / "photos")
    with pytest.raises(QuantizeError, match="what size of photo"):
        quantize(model, photos, out)
    report = quantize(model, photos, out, crop=(12, 20), std=255)
    assert report["inputs"][0]["shape"] == [1, 3, 12, 20]
    with pytest.raises(QuantizeError, match=r"Conv2d does not run on .* \[8, 5\]"):
        quantize(model, noise(8, 5), out)
