"""The instructions of our float model over those of pnnx's, on an emulated Cortex-A76.

usage: python benchmarks/float_work.py PHOTOS MODEL.onnx...

Each model takes one photo of a fixed size. Noise would not do, since its values may be so large
that layers are kept from fp16. Ours is the `float.param` that `quantize` writes.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import counting
import peers
from quant_export_ncnn import quantize
from quantizers import header, row
from run import photos_in

TARGET = "armv8.2"


def measure(model: Path, photos: list[Path], folder: Path) -> None:
    [spec] = onnxruntime.InferenceSession(model).get_inputs()
    pixels = [Image.open(x).convert("RGB").resize(spec.shape[:1:-1]) for x in photos]
    data = np.array(pixels, np.float32).transpose(0, 3, 1, 2).copy() / 255
    report = quantize(model, data, folder / "ours", effort="fast")
    blobs = [output["ncnn_name"] for output in report["outputs"]]
    params = folder / "ours/float.param", peers.with_pnnx(model, {"": data[:1]}, folder / "pnnx")
    ours, theirs = (counting.work(TARGET, x, {"in0": data[0]}, blobs).sum() for x in params)
    row(model.stem, f"{ours / 1e6:.1f} M", f"{theirs / 1e6:.1f} M", f"{ours / theirs:.3f}")


if __name__ == "__main__":
    header("Model", "Ours", "pnnx's", "Ratio")
    for path in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
            measure(Path(path), photos_in(Path(sys.argv[1]))[:8], Path(name))
