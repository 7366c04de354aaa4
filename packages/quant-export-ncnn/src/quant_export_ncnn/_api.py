"""The public functions. They import the rest when called, so that the package loads at once."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._errors import QuantizeWarning, file_errors
from ._events import Events
from ._report import Report

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor
    from torch.nn import Module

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
    effort: Literal["fast", "default", "best"] = "default",
    target: Literal["cpu", "vulkan"] = "cpu",
    prefer: Literal["size", "speed"] = "size",
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    metric: Callable[[list[dict[str, Any]], list[dict[str, Any]]], float] | None = None,
    min_metric: float | None = None,
    progress: bool = False,
) -> Report:
    """Turn an ONNX model into a verified int8 ncnn model, as `quant-ncnn quantize` does.

    Args:
        model: The ONNX file, float or in Q/DQ form.
        data: Calibration samples. A photo folder, a list file, an .npy, an .npz or a folder of
            those; or an iterable, read once, of arrays, tensors, photos, paths, dicts by input
            name, or tuples with the inputs first. Each item may be a batch. A Q/DQ model
            keeps its scales, and is only checked on them; with None, on random inputs.
        out: The folder for model.param, model.bin, model.table, float.param, float.bin,
            report.json and report.html. After an error it is as it was.
        resize: Scale photos so that the short side has this length.
        crop: Cut this size, or (height, width), from the centre of photos.
        letterbox: Shrink photos to fit the model's size, and pad them with grey.
        mean: Subtracted from pixels. On the 0..255 scale, in the model's channel order.
        std: Pixels are then divided by it.
        bgr: Whether the model takes blue first.
        shape: The sizes of a dynamic input, or of several by name.
        keep_float: ONNX or ncnn names of layers to leave float. * and ? are wildcards.
        eval_data: Samples to measure on, in any form of `data`. By default, some of `data`.
        effort: How long to search for better scales and integers than one pass gives.
        target: With "vulkan", no layer pads with a value, which would send it to the CPU.
        prefer: With "speed", the layers that int8 makes slower on this CPU stay float.
        min_sqnr: Leave the fewest and cheapest layers float that give every output this SQNR.
        min_agreement: The same for the percentage of samples with the float model's top-1.
        metric: Given the float and the int8 outputs, each a dict by name for every sample, it
            returns a figure for which higher is better.
        min_metric: The least figure that will do.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of report.json. Each of its warnings is also a `QuantizeWarning`.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._choice import Wishes
    from ._data.preprocess import PhotoOptions
    from ._pipeline import Job, run_job
    from ._search.budget import Budget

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
        wishes=Wishes(
            effort=effort,
            target=target,
            prefer=prefer,
            budget=Budget(
                min_sqnr=min_sqnr, min_agreement=min_agreement, metric=metric, min_metric=min_metric
            ),
        ),
    )
    return _run(lambda events: run_job(job, events), progress)


def compare(
    float_param: StrPath,
    int8_param: StrPath,
    data: StrPath | Iterable[Any],
    out: StrPath,
    *,
    resize: int | None = None,
    crop: int | Sequence[int] | None = None,
    letterbox: bool = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    progress: bool = False,
) -> Report:
    """Write report.json and report.html for any float ncnn model and an int8 one made from it.

    Each .param has its .bin beside it. The other arguments are those of `quantize`.
    """
    from ._compare import compare_models
    from ._data.preprocess import PhotoOptions

    params = Path(float_param), Path(int8_param)
    photos = PhotoOptions(
        resize=resize, crop=crop, letterbox=letterbox, mean=mean, std=std, bgr=bgr
    )
    return _run(
        lambda events: compare_models(params, data, Path(out), photos, shape, events), progress
    )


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
    from ._pipeline import Job, run_job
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
        return _run(lambda events: run_job(job, events), progress)


def _run(work: Callable[[Events], Report], progress: bool) -> Report:
    from ._terminal import ProgressDisplay

    events = ProgressDisplay() if progress else Events()
    try:
        return work(events)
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
