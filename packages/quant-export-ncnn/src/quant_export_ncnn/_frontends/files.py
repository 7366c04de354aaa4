"""The front end for a model file."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .._errors import QuantizeError, as_path
from .._ncnn.ports import ShapeOption
from .._runtime.engine import WorkerPool
from .._support.hub import hub_name
from .frontend import Frontend
from .ncnn import NcnnFrontend

_FROM_TORCH = (
    "Write it with torch.export.save, torch.onnx.export or `yolo export format=onnx`, or give "
    "the module itself to quantize() in Python."
)
_OTHER_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".torchscript"), ("PyTorch", _FROM_TORCH)),
    ".safetensors": ("safetensors", f"It holds only weights: load them first. {_FROM_TORCH}"),
    **dict.fromkeys(
        (".tflite", ".h5", ".keras"), ("TensorFlow", "Convert it to ONNX, with tf2onnx.")
    ),
    ".ort": ("ONNX Runtime", "Give the .onnx file that it was made from."),
}


def model_in(path: Path) -> Path:
    """A folder stands for its one ncnn model, as Ultralytics writes it."""
    params = sorted(path.glob("[!.]*.param")) if path.is_dir() else []
    if len(params) > 1:
        raise QuantizeError(f"{path} has both {params[0].name} and {params[1].name}. Give one.")
    return params[0] if params else path


def is_for_torch(model: object) -> bool:
    """Whether it is anything but the path of an ONNX or an ncnn model."""
    if not isinstance(model, str | os.PathLike) or hub_name(model):
        return True
    path = model_in(as_path("The model", model))
    return (path / "config.json").is_file() or (path.suffix.lower() == ".pt2" and not path.is_dir())


def open_file(
    path: Path,
    shape: ShapeOption | None,
    title: str | None,
    engine: WorkerPool,
    folder: Path,
    ends: tuple[Sequence[str], Sequence[str]] = ((), ()),
) -> Frontend:
    """The front end for a model file. `ends` are the names of `--inputs` and `--outputs`."""
    path = model_in(path)
    suffix = path.suffix.lower()
    engine.warm_up(for_onnx=suffix != ".param")
    if suffix == ".param":
        if ends[0]:
            raise QuantizeError(f"--inputs cuts an ONNX model, and {path} is ncnn's.")
        return NcnnFrontend(engine, path, shape, folder, ends[1])
    if suffix == ".bin" and path.with_suffix(".param").is_file():
        raise QuantizeError(f"{path} holds only weights. Give the .param beside it.")
    from .onnx.frontend import OnnxFrontend
    from .onnx.read.cutting import Cut
    from .onnx.read.session import load_with_true_batch
    from .onnx.read.source import NotOnnxError, load_source
    from .onnx.read.upstream import load_upstream

    try:
        cut = Cut(*ends)
        upstream = load_upstream(engine, path, cut, folder / "upstream") if cut.inputs else None
        cut = replace(cut, types=upstream.types()) if upstream else cut
        load = partial(load_source, path, shape, folder, title, cut)
        return OnnxFrontend(engine, load_with_true_batch(engine, load), upstream=upstream)
    except NotOnnxError as error:
        # torch.save writes a zip archive, whatever the file is called.
        kind = _OTHER_FORMATS.get(suffix) or (zipfile.is_zipfile(path) and _OTHER_FORMATS[".pt"])
        if kind:
            raise QuantizeError(f"{path} is a {kind[0]} file, not ONNX. {kind[1]}") from error
        raise
