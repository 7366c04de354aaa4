"""The instructions of our float model over those of pnnx's, on an emulated Cortex-A76.

usage: python benchmarks/float_work.py MODEL.onnx...

Each model has one input of a fixed size. Ours is the `float.param` that `quantize` writes.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import counting
import peers
from quant_export_ncnn import quantize
from quantizers import header, row

TARGET = "armv8.2"


def measure(model: Path, folder: Path) -> None:
    [spec] = onnxruntime.InferenceSession(model).get_inputs()
    data = np.random.default_rng(0).random((4, *spec.shape[1:]), np.float32)
    report = quantize(model, data, folder / "ours", effort="fast")
    blobs = [output["ncnn_name"] for output in report["outputs"]]
    params = folder / "ours/float.param", peers.with_pnnx(model, {"": data[:1]}, folder / "pnnx")
    ours, theirs = (counting.work(TARGET, x, {"in0": data[0]}, blobs).sum() for x in params)
    row(model.stem, f"{ours / 1e6:.1f} M", f"{theirs / 1e6:.1f} M", f"{ours / theirs:.3f}")


if __name__ == "__main__":
    header("Model", "Ours", "pnnx's", "Ratio")
    for path in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
            measure(Path(path), Path(name))
