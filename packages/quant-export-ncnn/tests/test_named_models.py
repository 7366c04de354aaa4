"""Models that bring their own preprocessing: by name, from a folder, as a module, and as .pt2."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf
from torch import nn

from quant_export_ncnn import QuantizeError, run
from quant_export_ncnn._pipeline.run import WrittenModel
from quant_export_ncnn._support.hub import hub_name
from toys import noise, picture, quantize, sqnr

PHOTOS = [picture(seed, (240, 160)) for seed in range(6)]
LABELS = ["cat", "dog", "eel"]


def assert_as_the_library(out, model, prepare):
    """The tensor is the library's own within two pixel levels, and the float result follows."""
    expected, recipe = prepare(PHOTOS[0]), WrittenModel(out).recipe
    assert np.abs(recipe.apply(PHOTOS[0], "") - expected[0].numpy()).max() * min(recipe.std) < 2.01
    with torch.no_grad():
        result = model.eval()(expected)
    result = getattr(result, "logits", getattr(result, "pooler_output", result))
    assert sqnr(result.numpy(), *run(out, [expected], use_float=True)[0].values()) > 60


@pytest.fixture(scope="module")
def of_timm(tmp_path_factory):
    settings = {"input_size": (3, 64, 64), "crop_pct": 0.8, "mean": (0.4, 0.5, 0.6)}
    settings["interpolation"] = "bicubic"
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings)
    folder = tmp_path_factory.mktemp("timm")
    save_for_hf(model, folder, {"label_names": LABELS}, safe_serialization=True)
    return model, folder


@pytest.mark.parametrize("as_module", [False, True])
def test_timm(of_timm, out, as_module):
    model, folder = of_timm
    report = quantize(model if as_module else folder, PHOTOS, out)
    assert report["preprocessing"]["resample"] == "bicubic"
    assert report["task"]["settings"]["names"] == ([] if as_module else LABELS)
    prepare = create_transform(**resolve_model_data_config(model))
    assert_as_the_library(out, model, lambda x: prepare(x)[None])


def test_options_win_over_the_models_own(of_timm, out):
    found = quantize(of_timm[1], PHOTOS, out, crop=32, resample="ncnn")["preprocessing"]
    assert (found["width"], found["resample"], found["mean"][0]) == (32, "ncnn", 102)


def _resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(LABELS)))
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 64}, crop_pct=0.8)
    return transformers.ResNetForImageClassification(config), processor


def _dinov2():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32)
    return transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=32)), processor


@pytest.mark.parametrize(("make", "task"), [(_resnet, "classify"), (_dinov2, "embed")])
def test_transformers(make, task, tmp_path, out):
    model, processor = make()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    report = quantize(tmp_path / "model", PHOTOS, out)
    assert report["task"]["name"] == task
    assert report["task"]["settings"].get("names", LABELS) == LABELS
    assert_as_the_library(out, model, lambda x: processor(x, return_tensors="pt").pixel_values)


def test_no_code_is_run_and_nothing_is_unpickled(tmp_path, out):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(QuantizeError, match="pickled weights are never loaded"):
        quantize(tmp_path, PHOTOS, out)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(QuantizeError, match="code of its own"):
        quantize(tmp_path, PHOTOS, out)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_is_named(of_timm, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(QuantizeError, match=r"\[timm\]"):
        quantize(of_timm[1], PHOTOS, out)


def test_without_a_network(tmp_path):
    np.save(tmp_path / "x.npy", noise(2, 3, 8, 8))
    code = "from quant_export_ncnn._cli.main import main; main()"
    command = [sys.executable, "-c", code, "quantize", "timm/x", "--data=x.npy", "--out=build"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    ended = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
    assert "Check the network" in " ".join(ended.stderr.split())


def test_a_mistyped_path_is_no_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    given = "timm/a.b_in1k", "hf-hub:models/a", "models/a", "modles/a.onnx", "a/b/c", "./a/b", "a"
    assert [hub_name(x) for x in given] == ["timm/a.b_in1k", "models/a", *[None] * 5]


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.second(self.first(x).relu() + x.mean(1, keepdim=True).sum(2, keepdim=True))


@pytest.mark.parametrize("as_file", [False, True])
def test_axes_are_dynamic_where_the_samples_differ(tmp_path, out, as_file):
    model, free = Rows(), [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (torch.zeros(1, 5, 8),), dynamic_shapes=free)
    torch.export.save(program, file := tmp_path / "rows.pt2")
    report = quantize(file if as_file else model, [noise(1, n, 8) for n in (3, 5, 9, 4)], out)
    assert report["inputs"][0]["shape"] == [1, None, 8]
    [found] = run(out, [x := noise(1, 40, 8)], use_float=True)[0].values()
    assert sqnr(model(torch.from_numpy(x)).detach().numpy(), found) > 60


def test_the_pickles_of_a_pt2_file_are_not_opened(tmp_path, out):
    torch.export.save(torch.export.export(Rows(), (torch.zeros(1, 5, 8),)), tmp_path / "a.pt2")
    marker = f"cbuiltins\nopen\n(V{tmp_path.as_posix()}/ran\nVw\ntR.".encode()
    with (
        zipfile.ZipFile(tmp_path / "a.pt2") as old,
        zipfile.ZipFile(tmp_path / "b.pt2", "w") as new,
    ):
        assert any(name.endswith(".pt") for name in old.namelist())
        for name in old.namelist():
            new.writestr(name, marker if name.endswith(".pt") else old.read(name))
    assert len(quantize(tmp_path / "b.pt2", noise(4, 5, 8), out)["layers"]) == 2
    assert not (tmp_path / "ran").exists()
    (tmp_path / "c.pt2").write_bytes(b"PK")
    with pytest.raises(QuantizeError, match=r"Cannot read .*c\.pt2"):
        quantize(tmp_path / "c.pt2", noise(4, 5, 8), out)
