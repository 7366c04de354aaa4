"""Run by `nox -s wheels`, where only quant-export-ncnn and what it declares are installed."""

import json
import subprocess
import sysconfig
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

assert (files("quant_export_ncnn") / "py.typed").is_file()
command = Path(sysconfig.get_path("scripts"), "quant-ncnn")
rng = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 17]>
    alone (float[1, 3, 16, 16] image) => (float[1, 8, 14, 14] y) { y = Conv(image, weight) }
""")
weight = rng.standard_normal((8, 3, 3, 3), np.float32)
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))

with tempfile.TemporaryDirectory(prefix="modèle 模型 ") as name:
    folder = Path(name)
    onnx.save(model, folder / "model.onnx")
    Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(folder / "photo.png")
    first = "quantize model.onnx --data . --out out --std 255 --prefer size"
    for arguments in (first, "run out photo.png", "bundle out --out app"):
        subprocess.run([command, *arguments.split()], cwd=folder, check=True)
    assert "Where the loss is" in (folder / "out/report.html").read_text(encoding="utf-8")
    assert (folder / "app/cpp/model.cpp").is_file()
    assert (folder / "app/java/quantmodel/Model.java").is_file()
    report = json.loads((folder / "out/report.json").read_bytes())
assert report["layers"][0]["precision"] == "int8"
assert report["outputs"][0]["sqnr_db"] > 30
print("quant-export-ncnn works alone")
