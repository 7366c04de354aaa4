"""The public functions. They import the rest when called, so that the package loads at once."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import QuantizeWarning, file_errors
from ._events import Events
from ._report import Report

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor
    from torch.nn import Module

    from ._pipeline import Job

StrPath = str | os.PathLike[str]


def quantize(
    model: StrPath,
    data: StrPath | Iterable[Any] | None,
    out: StrPath,
    *,
    resize: int | None = None,
    crop: int | Sequence[int] | None = None,
    letterbox: bool = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    keep_float: str | Sequence[str] = (),
    eval_data: StrPath | Iterable[Any] | None = None,
    progress: bool = False,
) -> Report:
    """Turn an ONNX model into a verified int8 ncnn model, as `quant-ncnn quantize` does.

    Args:
        model: The ONNX file, float or in Q/DQ form.
        data: Calibration samples. A photo folder, a list file, an .npy, an .npz or a folder of
            those; or an iterable, read once, of arrays, tensors, photos, paths, dicts by input
            name, or tuples with the inputs first. Each item may be a batch. A Q/DQ model
            keeps its scales, and is only checked on them; with None, on random inputs.
        out: The folder for model.param, model.bin, model.table, float.param, float.bin and
            report.json. After an error it is as it was.
        resize: Scale photos so that the short side has this length.
        crop: Cut this size, or (height, width), from the centre of photos.
        letterbox: Shrink photos to fit the model's size, and pad them with grey.
        mean: Subtracted from pixels. On the 0..255 scale, in the model's channel order.
        std: Pixels are then divided by it.
        bgr: Whether the model takes blue first.
        shape: The sizes of a dynamic input, or of several by name.
        keep_float: ONNX or ncnn names of layers to leave float. * and ? are wildcards.
        eval_data: Samples to measure on, in any form of `data`. By default, up to 64 of `data`.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of report.json. Each of its warnings is also a `QuantizeWarning`.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._data.preprocess import PhotoOptions
    from ._pipeline import Job

    job = Job(
        model=Path(model),
        data=data,
        eval_data=eval_data,
        out=Path(out),
        photos=PhotoOptions(
            resize=resize, crop=crop, letterbox=letterbox, mean=mean, std=std, bgr=bgr
        ),
        shape=shape,
        keep_float=[keep_float] if isinstance(keep_float, str) else list(keep_float),
    )
    return _run(job, progress)


def export(
    model: Module,
    example_inputs: Tensor | tuple[Tensor, ...] | Mapping[str, Tensor],
    out_dir: StrPath,
    *,
    eval_data: StrPath | Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    progress: bool = False,
) -> Report:
    """Write a calibrated or trained PyTorch model for ncnn, with its own scales and integers.

    Args:
        model: One with quantizers, on any device. It is not changed.
        example_inputs: Its arguments, which may be a batch. The result is checked on them.
        out_dir: The folder for the files that `quantize` writes.
        eval_data: Samples to measure on in their place: arrays, in any form that `quantize` takes.
        dynamic_shapes: As for `torch.onnx.export`.
        progress: Whether to show progress on standard error.

    Raises:
        QuantizeError: Also where ncnn could not compute what the model simulates.
    """
    from ._data.preprocess import PhotoOptions
    from ._pipeline import Job
    from ._torch_model import write_onnx

    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
        path = Path(folder, "model.onnx")
        job = Job(
            model=path,
            data=write_onnx(model, example_inputs, dynamic_shapes, path),
            eval_data=eval_data,
            out=Path(out_dir),
            photos=PhotoOptions(),
            shape=None,
            keep_float=[],
            exported=type(model).__name__,
        )
        return _run(job, progress)


def _run(job: Job, progress: bool) -> Report:
    from ._pipeline import run_job
    from ._terminal import ProgressDisplay

    events = ProgressDisplay() if progress else Events()
    try:
        return run_job(job, events)
    finally:
        events.close()
        # Also after an error, which a warning may explain.
        for message in events.warnings:
            warnings.warn(message, QuantizeWarning, stacklevel=3)


def run(
    folder: StrPath, data: StrPath | Image | Iterable[Any], *, use_float: bool = False
) -> list[dict[str, NDArray[Any]]]:
    """Run a model that `quantize` wrote, with the preprocessing that it recorded.

    Args:
        folder: The `out` of `quantize`.
        data: One photo, or samples in any form that `quantize` takes.
        use_float: Whether to run float.param rather than model.param.

    Returns:
        For each sample, the outputs by their ONNX names.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._inference import infer

    def warn(message: str) -> None:
        warnings.warn(message, QuantizeWarning, stacklevel=2)

    return [outputs for _, outputs in infer(Path(folder), data, use_float, warn)]
