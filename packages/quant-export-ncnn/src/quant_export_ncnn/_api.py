"""The public functions. They import the rest when called, so that the package loads at once."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ._errors import QuantizeError, QuantizeWarning, as_path, file_errors, optional_path
from ._options import (
    TIMEOUT_SECONDS,
    CompareArguments,
    EngineName,
    Method,
    Options,
    PhotoOptions,
    QuantizeArguments,
    StrPath,
    TaskName,
    require_timeout,
)
from ._report.schema import DeviceEntry, Report
from ._report.usage import BUNDLE_NAME
from ._support.events import Events
from ._support.option import takes_fields_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image
    from torch import Tensor
    from torch.nn import Module

    from ._frontends.frontend import Opener


T = TypeVar("T")


@takes_fields_of(QuantizeArguments)
def quantize(arguments: QuantizeArguments) -> Report:
    """Turn a model into a verified int8 ncnn model, as `quant-ncnn quantize` does.

    It returns the contents of report.json, each of whose warnings is also a `QuantizeWarning`. A
    `QuantizeError` gives the cause of a failure and what to do about it.
    """
    return run_stages(partial(quantize_stages, arguments, None, {}), arguments.progress, 4)


def quantize_stages(
    arguments: QuantizeArguments,
    config: Path | None,
    renamed: Mapping[str, Sequence[str]],
    events: Events,
) -> Report:
    """The work of `quantize`. `config` and `renamed` are as in a `Job`."""
    from ._frontends.files import is_for_torch, open_file
    from ._inputs.job import Job
    from ._pipeline.quantize import quantize_into

    out, data = as_path("--out", arguments.out), arguments.data
    opener: Opener
    if isinstance(arguments.model, str | os.PathLike) and not is_for_torch(arguments.model):
        path, ends = as_path("The model", arguments.model), (arguments.inputs, arguments.outputs)
        opener = partial(open_file, path, arguments.shape, None, ends=ends)
    else:
        from ._pipeline.module import open_module

        events.stage("Loading the model")
        opener, data = open_module(arguments)
    job = Job(model=opener, data=data, options=arguments, config=config, renamed=renamed)
    return quantize_into(out, job, events)


@takes_fields_of(CompareArguments)
def compare(arguments: CompareArguments) -> Report:
    """Write report.json and report.html for any float ncnn model and an int8 one made from it."""
    from ._pipeline.compare import compare_models

    return run_stages(partial(compare_models, arguments), arguments.progress, 4)


def export(
    model: Module,
    example_inputs: Tensor | tuple[Tensor, ...] | Mapping[str, Tensor],
    out_dir: StrPath,
    *,
    eval_data: StrPath | Iterable[Any] | None = None,
    dynamic_shapes: Any = None,
    task: TaskName | None = None,
    decode: Callable[[dict[str, Any]], Any] | None = None,
    names: StrPath | None = None,
    photos: Mapping[str, Any] | None = None,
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
        task, decode, names, jobs: As for `quantize`.
        photos: The photo options of `quantize` by name, such as ``{"std": 255}``. With them,
            `run` and a bundle take pictures.
        progress: Whether to show progress on standard error.

    Raises:
        QuantizeError: Also where ncnn could not compute what the model simulates.
    """
    from ._frontends.torch.frontend import TorchModel
    from ._inputs.job import Job
    from ._pipeline.quantize import quantize_into

    out = as_path("out_dir", out_dir)
    known, photos = [x.name for x in fields(PhotoOptions)], photos or {}
    if unknown := sorted(photos.keys() - known):
        raise QuantizeError(f"photos has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    options = Options(
        eval_data=eval_data, task=task, decode=decode, names=names, jobs=jobs, **photos
    )
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
        traced = TorchModel(model, example_inputs, dynamic_shapes, Path(folder))
        job = Job(model=traced.open, data=traced.example, options=options, exact=True)
        return run_stages(partial(quantize_into, out, job), progress)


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
        image_dir=optional_path("--image-dir", image_dir),
        dataset_type=dataset_type,
        ncnn_param=optional_path("--ncnn-param", ncnn_param),
        options=Options(
            engine=engine,
            method=method,
            effort="fast",
            target="cpu",
            prefer="size",
            jobs=jobs,
            device=device,
        ),
    )
    return run_stages(partial(write_table, job), progress)


def verify(
    folder: StrPath,
    data: StrPath | Iterable[Any],
    on: str,
    *,
    vulkan: bool = False,
    fp16: bool = True,
    timeout: float = TIMEOUT_SECONDS,
    decode: Callable[[dict[str, Any]], Any] | None = None,
    progress: bool = False,
) -> DeviceEntry:
    """Run a written model on another machine, and add the result to its report.

    Args:
        folder: The `out` of `quantize`. After an error it is as it was.
        data: Samples in any form that `quantize` takes.
        on: A command that starts a bundle's `check` program or a Python with the ncnn wheel, such
            as "adb shell /data/local/tmp/check" or "ssh pi@board python3".
        vulkan: Whether to run on that machine's GPU.
        fp16: Whether ncnn may use fp16 there, as it does by default.
        timeout: The seconds to wait for any one answer.
        decode: As for `quantize`. The folder holds no code, so give it again.
        progress: Whether to show progress on standard error.

    Returns:
        What was added to `devices` in report.json. Unless it `matches`, there is a warning too.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._pipeline.verify import verify_folder
    from ._runtime.remote import Remote

    remote = Remote(on, require_timeout(timeout), vulkan, fp16)
    work = partial(verify_folder, as_path("The folder", folder), data, remote, decode)
    return run_stages(work, progress)


def bundle(folder: StrPath, out: StrPath, *, name: str = BUNDLE_NAME) -> list[Path]:
    """Write what ships: the model, and a class that runs it in C++, Java and Python.

    Args:
        folder: The `out` of `quantize`.
        out: The folder to write to. After an error it is as it was.
        name: That of the namespace, the packages and the libraries, for an application with
            several models.

    Returns:
        The files that were written.

    Raises:
        QuantizeError: With the cause and what to do about it.
    """
    from ._bundle.write import write_bundle

    paths = as_path("The folder", folder), as_path("--out", out)
    return run_stages(partial(write_bundle, *paths, name), progress=False)


def run_stages(work: Callable[[Events], T], progress: bool, stacklevel: int = 3) -> T:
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
