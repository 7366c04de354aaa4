"""The other quantizers, each as its users call it. They load nothing that they would not.

usage: python benchmarks/peers.py onnxruntime|ppq|nncf MODEL.onnx PHOTO_LIST OUT.onnx
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

RESIZE, CROP = 256, 224
MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def load_photo(path: Path) -> NDArray[np.float32]:
    """ImageNet's usual preprocessing, with a batch axis."""
    with Image.open(path) as file:
        image = file.convert("RGB")
    width, height = (round(side * RESIZE / min(image.size)) for side in image.size)
    left, top = (width - CROP) // 2, (height - CROP) // 2
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.crop((left, top, left + CROP, top + CROP)))
    return np.ascontiguousarray(((pixels - MEAN) / STD).transpose(2, 0, 1)[None], np.float32)


def with_pnnx(model: Path, sample: dict[str, NDArray[Any]], folder: Path) -> Path:
    """pnnx's float ncnn model. Its executable is run, since its Python call hides a failure."""
    spec = importlib.util.find_spec("pnnx")
    assert spec
    assert spec.origin
    folder.mkdir(exist_ok=True)
    shutil.copy(model, folder / "m.onnx")
    sizes = ",".join(
        f"[{','.join(map(str, x.shape))}]{x.dtype.kind}{8 * x.itemsize}" for x in sample.values()
    )
    command = [str(Path(spec.origin).with_name("pnnx")), "m.onnx", f"inputshape={sizes}", "fp16=0"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=600)
    return folder / "m.ncnn.param"


def with_onnxruntime(model: str, photos: list[Path], out: str) -> None:
    import onnx
    from onnxruntime import quantization

    name = onnx.load(model).graph.input[0].name
    feeds = ({name: load_photo(path)} for path in photos)

    class Reader:
        def get_next(self) -> dict[str, Any] | None:
            return next(feeds, None)

    method = quantization.CalibrationMethod.Percentile
    quantization.quantize_static(model, out, Reader(), per_channel=True, calibrate_method=method)


def openvino() -> Any:
    os.environ |= {"CI": "true", "NNCF_CI": "1"}  # These switch off their telemetry.
    import openvino

    return openvino


def with_nncf(model: str, photos: list[Path], out: str) -> None:
    """For OpenVINO, with the mixed preset, under which activations may be asymmetric."""
    runtime = openvino()
    import nncf

    quantized = nncf.quantize(
        runtime.Core().read_model(model),
        nncf.Dataset(photos, load_photo),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(photos),
    )
    runtime.save_model(quantized, Path(out).with_suffix(".xml"), compress_to_fp16=False)


def with_ppq(model: str, photos: list[Path], out: str) -> None:
    """As mmdeploy sets it up. It ends with a table, which still has to become a model."""
    from quant_export_ncnn._scales.ppq import shims

    shims.before_import()
    import ppq
    import ppq.api
    import torch

    shims.after_import()
    setting, platform = (
        ppq.QuantizationSettingFactory.default_setting(),
        ppq.TargetPlatform.NCNN_INT8,
    )
    setting.dispatcher = "conservative"
    samples = [torch.from_numpy(load_photo(path)) for path in photos]
    graph = ppq.api.quantize_onnx_model(
        model,
        samples,
        max(len(samples), 8),
        samples[0].shape,
        platform,
        setting=setting,
        device="cpu",
    )
    ppq.api.export_ppq_graph(graph, platform, out, str(Path(out).with_suffix(".table")))


if __name__ == "__main__":
    peers = {"onnxruntime": with_onnxruntime, "ppq": with_ppq, "nncf": with_nncf}
    if len(sys.argv) != 5 or sys.argv[1] not in peers:
        sys.exit(__doc__)
    _, peer, model, listing, out = sys.argv
    peers[peer](model, list(map(Path, Path(listing).read_text().splitlines())), out)
