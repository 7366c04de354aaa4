"""The stages of `quantize` up to the float ncnn model. None of them waits for torch to load."""

import importlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import QuantizeError, file_errors
from .._frontends.ncnn import NcnnSource, convert_ncnn, load_ncnn_source
from .._report import schema as _report
from .._runtime.engine import Runtime
from .._support.events import Events
from .._support.output import publish, require_apart, require_writable
from .job import Job
from .splits import Samples

if TYPE_CHECKING:
    from .._frontends.onnx.source import Source
    from .build import Build

FILES = (
    *("model.param", "model.bin", "model.table", "float.param", "float.bin"),
    *(_report.FILE_NAME, _report.PAGE_NAME),
)


def run_job(job: Job, out: Path, events: Events) -> _report.Report:
    with file_errors():
        require_writable(out, FILES, "--out")
        inputs = [job.model, job.table, job.model.with_suffix(".bin") if _is_ncnn(job) else None]
        require_apart([out / name for name in FILES], inputs, "--out")
        with converted(job, events) as build:
            from .._report.html import write_page

            report = build.finish(build.first_plan())
            _report.write_report(report, build.folder)
            write_page(report, build.folder)
            publish({out / name: build.folder / name for name in FILES})
    return report


@contextmanager
def converted(job: Job, events: Events) -> Iterator["Build"]:
    """The float model and the data, ready for the stages that follow."""
    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name, Runtime() as runtime:
        folder = Path(name)
        events.stage("Reading the model and data")
        runtime.warm_up(for_onnx=not _is_ncnn(job))
        source = _read(job, folder)
        requests = None if isinstance(source, NcnnSource) else source.requests
        _require_one_kind_of_scales(job, source, bool(requests), events)
        samples = Samples(job, source.inputs, requests.input_ranges if requests else {}, events)

        events.stage("Converting to float ncnn")
        param = folder / "float.param"
        with ThreadPoolExecutor(1) as thread:
            thread.submit(importlib.import_module, "torch")  # It takes as long as the conversion.
            if isinstance(source, NcnnSource):
                conversion = convert_ncnn(runtime, source, samples.first, param)
            else:
                from .._frontends.onnx.frontend import convert_onnx

                conversion = convert_onnx(runtime, source, samples.first, param, events)
        from .build import Build

        yield Build(job, source, samples, conversion, runtime, events)


def _is_ncnn(job: Job) -> bool:
    return job.model.suffix.lower() == ".param"


def _read(job: Job, folder: Path) -> "Source | NcnnSource":
    if _is_ncnn(job):
        return load_ncnn_source(job.model, job.shape, folder / "given.param")
    if job.model.suffix.lower() == ".bin" and job.model.with_suffix(".param").is_file():
        raise QuantizeError(f"{job.model} holds only weights. Give the .param beside it.")
    from .._frontends.onnx.source import load_source

    return replace(load_source(job.model, job.shape, folder), path=Path(job.title or job.model))


def _require_one_kind_of_scales(
    job: Job, source: "Source | NcnnSource", has_scales: bool, events: Events
) -> None:
    wishes = job.wishes
    givers = [f"the Q/DQ model {source.path}"] * has_scales + ["--table"] * bool(job.table)
    finders = ["--engine ppq"] * (wishes.engine == "ppq") + ["--method"] * bool(wishes.method)
    if givers and len(both := givers + finders) > 1:
        raise QuantizeError(f"The scales cannot come from {both[0]} and {both[1]}. Drop one.")
    if job.table and not job.table.is_file():
        raise QuantizeError(f"There is no table {job.table}. Give --table the path of a file.")
    if wishes.engine == "ppq" and isinstance(source, NcnnSource):
        raise QuantizeError("ppq reads only ONNX. Give the ONNX model, or drop --engine ppq.")
    if job.data is None and not givers:
        raise QuantizeError(
            f"{source.path} is a float model, so its scales must be calibrated. Give --data, with "
            "a hundred samples like those that it will see."
        )
    if wishes.effort == "best" and (givers or wishes.engine == "ppq"):
        events.warn(f"--effort has no effect, since the scales come from {(givers + finders)[0]}.")
