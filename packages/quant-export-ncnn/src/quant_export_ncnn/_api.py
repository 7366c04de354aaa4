"""The public functions. They import the rest when called, so that the package loads at once."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import QuantizeWarning, as_path, file_errors
from ._options import (
    TIMEOUT_SECONDS,
    Budget,
    EffortName,
    EngineName,
    Method,
    Options,
    Preference,
    Resample,
    TargetName,
    TaskName,
    TaskOptions,
    require_timeout,
)
from ._report.schema import DeviceEntry, Report
from ._support.events import Events

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor
    from torch.nn import Module

    from ._inputs.job import Job

StrPath = str | os.PathLike[str]
T = TypeVar("T")


def quantize(
    model: StrPath | Module,
    data: StrPath | Iterable[Any] | None,
    out: StrPath,
    *,
    resize: int | None = None,
    crop: int | Sequence[int] | None = None,
    letterbox: bool = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
    resample: Resample | None = None,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    keep_float: str | Sequence[str] = (),
    eval_data: StrPath | Iterable[Any] | None = None,
    table: StrPath | None = None,
    engine: EngineName = "native",
    method: Method | None = None,
    equalize: bool = False,
    effort: EffortName = "default",
    target: TargetName = "cpu",
    prefer: Preference = "size",
    min_ncnn: int | str | None = None,
    on: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    metric: Callable[[list[dict[str, Any]], list[dict[str, Any]]], float] | None = None,
    min_metric: float | None = None,
    max_drop: float | None = None,
    task: TaskName | None = None,
    labels: StrPath | None = None,
    decode: Callable[[dict[str, Any]], Any] | None = None,
    min_score: float | None = None,
    nms_iou: float | None = None,
    jobs: int | None = None,
    device: str | None = None,
    progress: bool = False,
) -> Report:
    """Turn a model into a verified int8 ncnn model, as `quant-ncnn quantize` does.

    Args:
        model: An ONNX file, float or in Q/DQ form; a float .param with its .bin beside it; a
            folder that Ultralytics exported for ncnn; or a float `torch.nn.Module`, which is not
            changed and is converted for the size of the first sample.
        data: Calibration samples. A photo folder, a list file, an .npy, an .npz or a folder of
            those; or an iterable, read once, of arrays, tensors, photos, paths, dicts by input
            name, or tuples with the inputs first. Each item may be a batch. Given scales
            (Q/DQ, or a `table`) are only checked on them; with None, on random inputs.
            Ultralytics' dataset file also gives `eval_data` and `labels`.
        out: The folder for model.param, model.bin, model.table, float.param, float.bin,
            quant-ncnn.toml, report.json and report.html. After an error it is as it was.
        resize: Scale photos so that the short side has this length.
        crop: Cut this size, or (height, width), from the centre of photos.
        letterbox: Shrink photos to fit the model's size, and pad them with grey.
        mean: Subtracted from pixels. On the 0..255 scale, in the model's channel order.
        std: Pixels are then divided by it.
        bgr: Whether the model takes blue first.
        resample: With "ncnn", photos are resized to the very pixels that ncnn's own calls give.
        shape: The sizes of a dynamic input, or of several by name.
        inputs: The ONNX tensors at which to start, to take a part of the model.
        outputs: Those at which to end, as before a detector's post-processing.
        keep_float: ONNX or ncnn names of layers to leave float. * and ? are wildcards.
        eval_data: Samples to measure on, in any form of `data`. By default, some of `data` are
            held out.
        table: A calibration table to take the scales from: ours, ncnn2table's or ppq's.
        engine: With "ppq", ppq finds the scales. That needs the extra of the same name.
        method: The rule for each input's range, which the search then leaves alone.
        equalize: Whether ppq equalizes the weights first.
        effort: How long to search for better scales and integers than one pass gives.
        target: The kind of CPU that will run the model, or "vulkan".
        prefer: With "speed", the layers that int8 makes slower stay float: on the machine of `on`,
            or else by the costs of a named `target`, or else on this CPU.
        min_ncnn: The oldest release of ncnn that must run the files, such as 20240410.
        on, timeout: As for `verify`. The model is made for that ncnn, and verified there.
        min_sqnr: Leave layers float until each part of each output has this SQNR.
        min_agreement: The same for the percentage of samples with the float model's top-1.
        metric: Given the float and the int8 outputs, each a dict by name for every sample, it
            returns a figure for which higher is better.
        min_metric: The least figure that will do.
        max_drop: The same for the points that the task's measure may lose.
        task: What the model is for, which decides its measure. By default it is recognised.
        labels: Those of the measured photos: class folders, COCO's JSON, or YOLO's text files.
        decode: For a detector of any layout. Given the outputs by name, it returns a row of
            left, top, right, bottom, score and class for each box, before suppression.
        min_score: The score above which a box counts. By default 0.25.
        nms_iou: The overlap above which the weaker box goes. By default 0.45, or Ultralytics' 0.7.
        jobs: How many samples may be in work at once. By default one for each core, within the
            memory. It does not change the result.
        device: Where weights are fitted and ppq runs. By default on CUDA, if that works.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of report.json. Each of its warnings is also a `QuantizeWarning`.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    arguments = dict(locals())
    return quantize_as(arguments, None)


def quantize_as(arguments: dict[str, Any], config: Path | None) -> Report:
    """With all the `arguments` of `quantize`, some of which may be from a `config`."""
    from ._frontends.files import open_file
    from ._pipeline.quantize import quantize_into

    progress = arguments.pop("progress")
    # A config that someone else wrote must not start a command.
    repeatable = arguments.keys() - {"on", "timeout"}
    for key in ("keep_float", "inputs", "outputs"):
        given = arguments[key] or ()
        arguments[key] = [given] if isinstance(given, str) else list(given)
    arguments["device"] = arguments["device"] and str(arguments["device"])
    model, ends = arguments["model"], (arguments["inputs"], arguments["outputs"])
    out, job = as_path("--out", arguments["out"]), _job(None, arguments)
    if isinstance(model, str | os.PathLike):
        opener = partial(
            open_file, as_path("The model", model), arguments["shape"], None, ends=ends
        )
        job = replace(job, model=opener)
    else:
        from ._pipeline.module import with_module

        job = with_module(job, model, arguments["shape"], ends)
    job = replace(
        job,
        eval_data=arguments["eval_data"],
        table=_optional_path("--table", arguments["table"]),
        keep_float=arguments["keep_float"],
        arguments={key: x for key, x in arguments.items() if key in repeatable},
        config=config,
    )
    return _run(partial(quantize_into, out, job), progress, 4)


def _job(model: Any, arguments: Mapping[str, Any]) -> Job:
    """Each group of options has fields that are named as the arguments are."""
    from ._data.preprocess import PhotoOptions
    from ._inputs.job import Job

    def group(kind: Any, **others: Any) -> Any:
        names = arguments.keys() & {field.name for field in fields(kind)}
        return kind(**{name: arguments[name] for name in names}, **others)

    return Job(
        model=model,
        data=arguments["data"],
        labels=_optional_path("--labels", arguments["labels"]),
        photos=group(PhotoOptions),
        task=group(TaskOptions),
        options=group(Options, budget=group(Budget)),
    )


def _optional_path(option: str, given: StrPath | None) -> Path | None:
    return None if given is None else as_path(option, given)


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
    resample: Resample | None = None,
    shape: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    task: TaskName | None = None,
    labels: StrPath | None = None,
    decode: Callable[[dict[str, Any]], Any] | None = None,
    min_score: float | None = None,
    nms_iou: float | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> Report:
    """Write report.json and report.html for any float ncnn model and an int8 one made from it.

    Each .param has its .bin beside it. The other arguments are those of `quantize`.
    """
    job = _job(None, dict(locals()))
    from ._frontends.files import model_in
    from ._pipeline.compare import compare_models

    given = as_path("The float model", float_param), as_path("The int8 model", int8_param)
    params = model_in(given[0]), model_in(given[1])
    return _run(partial(compare_models, params, shape, as_path("--out", out), job), progress)


def export(
    model: Module,
    example_inputs: Tensor | tuple[Tensor, ...] | Mapping[str, Tensor],
    out_dir: StrPath,
    *,
    eval_data: StrPath | Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    task: TaskName | None = None,
    decode: Callable[[dict[str, Any]], Any] | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> Report:
    """Write a calibrated or trained PyTorch model for ncnn, with its own scales and integers.

    Args:
        model: One with quantizers, on any device. It is not changed.
        example_inputs: Its arguments, which may be a batch. The result is checked on them.
        out_dir: The folder for the files that `quantize` writes.
        eval_data: Samples to measure on in their place: arrays, in any form that `quantize` takes.
        dynamic_shapes: As for `torch.onnx.export`.
        task, decode, jobs: As for `quantize`.
        progress: Whether to show progress on standard error.

    Raises:
        QuantizeError: Also where ncnn could not compute what the model simulates.
    """
    from ._frontends.torch.frontend import TorchModel
    from ._inputs.job import Job
    from ._pipeline.quantize import quantize_into

    out, options = as_path("out_dir", out_dir), Options(jobs=jobs)
    asked = TaskOptions(task=task, decode=decode)
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
        traced = TorchModel(model, example_inputs, dynamic_shapes, Path(folder))
        job = Job(
            model=traced.open,
            data=traced.example,
            eval_data=eval_data,
            task=asked,
            options=options,
            exact=True,
        )
        return _run(partial(quantize_into, out, job), progress)


def get_table(
    onnx_path: StrPath,
    deploy_cfg: Any,
    model_cfg: Any,
    output_onnx_path: StrPath,
    output_quant_table_path: StrPath,
    image_dir: StrPath | None = None,
    device: str | None = None,
    dataset_type: str = "val",
    *,
    ncnn_param: StrPath | None = None,
    engine: EngineName = "native",
    method: Method | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> Report:
    """Write a table for ncnn2int8 from OpenMMLab's configs, as mmdeploy's `get_table` does.

    Args:
        onnx_path: The float model.
        deploy_cfg: mmdeploy's config: a path, an `mmengine.Config` or a dict. A file is executed.
        model_cfg: The model's, from mmpretrain, mmdet, mmseg or mmpose.
        output_onnx_path: Where to write the model whose node names are the table's keys.
        output_quant_table_path: Where to write the table.
        image_dir: Calibration photos. By default, those of the config's dataloader.
        device: Where ppq runs; by default on CUDA if there is one. Our engine runs on the CPU.
        dataset_type: Which dataloader: "val", "test" or "train".
        ncnn_param: A float ncnn model, with its .bin beside it, to key the table for instead.
        engine: As for `quantize`.
        method: As for `quantize`.
        jobs: As for `quantize`.
        progress: Whether to show progress on standard error.

    Returns:
        The report of a model built with these scales, up to its last layers with weights.
    """
    from ._mmdeploy.command import TableJob, write_table

    job = TableJob(
        onnx=as_path("--onnx", onnx_path),
        deploy_cfg=deploy_cfg,
        model_cfg=model_cfg,
        out_onnx=as_path("--out-onnx", output_onnx_path),
        out_table=as_path("--out-table", output_quant_table_path),
        image_dir=_optional_path("--image-dir", image_dir),
        dataset_type=dataset_type,
        ncnn_param=_optional_path("--ncnn-param", ncnn_param),
        options=Options(
            engine=engine, method=method, effort="fast", jobs=jobs, device=device and str(device)
        ),
    )
    return _run(partial(write_table, job), progress)


def verify(
    folder: StrPath,
    data: StrPath | Iterable[Any],
    on: str,
    *,
    vulkan: bool = False,
    fp16: bool = True,
    timeout: float = TIMEOUT_SECONDS,
    progress: bool = False,
) -> DeviceEntry:
    """Run a written model on another machine, and add the result to its report.

    Args:
        folder: The `out` of `quantize`. After an error it is as it was.
        data: Samples in any form that `quantize` takes.
        on: A command that starts a Python with the ncnn wheel, such as "ssh pi@board python3".
        vulkan: Whether to run on that machine's GPU.
        fp16: Whether ncnn may use fp16 there, as it does by default.
        timeout: The seconds to wait for any one answer.
        progress: Whether to show progress on standard error.

    Returns:
        What was added to `devices` in report.json. Unless it `matches`, there is a warning too.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._pipeline.verify import verify_folder
    from ._runtime.remote import Remote

    remote = Remote(on, require_timeout(timeout), vulkan, fp16)
    return _run(partial(verify_folder, as_path("The folder", folder), data, remote), progress)


def _run(work: Callable[[Events], T], progress: bool, stacklevel: int = 3) -> T:
    from ._support.terminal import ProgressDisplay

    events = ProgressDisplay() if progress else Events()
    try:
        return work(events)
    finally:
        events.close()
        # Also after an error, which a warning may explain.
        for message in events.warnings:
            warnings.warn(message, QuantizeWarning, stacklevel=stacklevel)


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
    from ._pipeline.run import WrittenModel

    def warn(message: str) -> None:
        warnings.warn(message, QuantizeWarning, stacklevel=2)

    model, name = WrittenModel(as_path("The folder", folder)), "float" if use_float else "model"
    return [outputs for _, [outputs] in model.run(data, [f"{name}.param"], warn)]
