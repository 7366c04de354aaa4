"""The front end for a model file."""

import zipfile
from pathlib import Path

from .._errors import QuantizeError
from .._ncnn.ports import ShapeOption
from .._runtime.engine import Engine
from .frontend import Frontend
from .ncnn import NcnnFrontend

_FROM_TORCH = "Write it with torch.onnx.export, or give a quantized module to export() in Python."
_OTHER_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".pt2", ".ckpt", ".torchscript"), ("PyTorch", _FROM_TORCH)),
    ".safetensors": ("safetensors", f"It holds only weights: load them first. {_FROM_TORCH}"),
    **dict.fromkeys(
        (".tflite", ".h5", ".keras"), ("TensorFlow", "Convert it to ONNX, with tf2onnx.")
    ),
    ".ort": ("ONNX Runtime", "Give the .onnx file that it was made from."),
}


def open_file(
    path: Path, shape: ShapeOption | None, title: str | None, engine: Engine, folder: Path
) -> Frontend:
    suffix = path.suffix.lower()
    engine.warm_up(for_onnx=suffix != ".param")
    if suffix == ".param":
        return NcnnFrontend(engine, path, shape, folder)
    if suffix == ".bin" and path.with_suffix(".param").is_file():
        raise QuantizeError(f"{path} holds only weights. Give the .param beside it.")
    from .onnx.frontend import OnnxFrontend
    from .onnx.source import NotOnnxError, load_source

    try:
        return OnnxFrontend(engine, load_source(path, shape, folder, title))
    except NotOnnxError as error:
        # torch.save writes a zip archive, whatever the file is called.
        kind = _OTHER_FORMATS.get(suffix) or (zipfile.is_zipfile(path) and _OTHER_FORMATS[".pt"])
        if kind:
            raise QuantizeError(f"{path} is a {kind[0]} file, not ONNX. {kind[1]}") from error
        raise
