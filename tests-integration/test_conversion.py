"""The converter on real exports, on ONNX's node tests, and with the tables of pnnx's models."""

import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision

from quant_export_ncnn import QuantizeError, quantize
from quant_export_ncnn._cli.main import main
from shipping import ALL_INT8

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
DATA = np.random.default_rng(0).standard_normal((4, 3, 64, 64), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::quant_export_ncnn.QuantizeWarning")


class Scaled(torch.nn.Module):
    """Convolutions that are followed by constant factors, which only we fold."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Conv2d(n, 8, 3) for n in (3, 8, 8))
        self.gain = torch.nn.Parameter(torch.logspace(-1, 1, 8).view(1, 8, 1, 1))

    def forward(self, x):
        return self.c((self.b((self.a(x) * self.gain).relu()) * 0.2).relu())


class Ranked(Scaled):
    def forward(self, x):
        return super().forward(x).flatten(1).topk(3)[0]


MODELS = {
    "shufflenet": torchvision.models.shufflenet_v2_x0_5,
    "mobilenet": torchvision.models.mobilenet_v3_small,
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2),
    "scaled": Scaled,
    "ranked": Ranked,
}


def exported(name, opset, path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)  # Old opsets lack that op.
    model, x = MODELS[name](), torch.from_numpy(DATA)
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        layer.momentum = 1.0
    model(x)  # Fits BatchNorm, without which random weights give outputs of zero.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (x[:1],), path, dynamo=False, opset_version=opset)
    return path


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("name", ["shufflenet", "mobilenet", "vit", "ranked"])
def test_old_exports_convert_just_where_inspect_says_so(name, opset, tmp_path, monkeypatch, capsys):
    model = exported(name, opset, tmp_path / "m.onnx", monkeypatch)
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(model)])
    assert ("Converts" in capsys.readouterr().out) == (name != "ranked")
    if name == "ranked":
        with pytest.raises(QuantizeError, match="TopK"):
            quantize(model, DATA, tmp_path / "out", effort="fast")
    else:
        report = quantize(model, DATA, tmp_path / "out", effort="fast", **ALL_INT8)
        assert report["float_check"]["worst_sqnr_db"] > 70
        assert {x["precision"] for x in report["layers"] if x["weights"]} == {"int8"}


@pytest.mark.parametrize("name", ["scaled", "mobilenet"])
def test_a_table_for_pnnxs_model_serves_the_onnx_file(name, tmp_path, monkeypatch):
    model = exported(name, 13, tmp_path / "m.onnx", monkeypatch)
    with_pnnx = runpy.run_path(str(BENCHMARKS / "peers.py"))["with_pnnx"]
    theirs = with_pnnx(model, {"in0": DATA[:1]}, tmp_path / "pnnx")
    first = quantize(theirs, DATA, tmp_path / "theirs", effort="fast", **ALL_INT8)
    again = quantize(model, DATA, tmp_path / "ours", table=tmp_path / "theirs/model.table")
    names = [{x["ncnn_name"] for x in report["layers"]} for report in (first, again)]
    assert not names[0] & names[1]
    assert {x["precision"] for x in again["layers"]} == {"int8"}
    assert again["outputs"][0]["sqnr_db"] == pytest.approx(first["outputs"][0]["sqnr_db"], abs=1)


def test_the_node_tests_stay_above_their_floor():
    done = subprocess.run(
        [sys.executable, BENCHMARKS / "operators.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
