"""The stages of `quantize` up to the float ncnn model. None of them waits for torch to load."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from .._data.store import SampleStore
from .._errors import optional_path
from .._frontends.frontend import Frontend
from .._inputs.job import Job
from .._inputs.splits import DataReader
from .._model.conversion import Conversion
from .._options import EFFORTS
from .._runtime.engine import WorkerPool
from .._scales.choose import require_one_source
from .._support.events import Events
from .._support.output import Outputs

Out = TypeVar("Out", bound=Outputs)


@dataclass(frozen=True)
class OpenJob(Generic[Out]):
    """The float model and the data, ready for the stages that follow."""

    frontend: Frontend
    conversion: Conversion
    reader: DataReader
    store: SampleStore
    outputs: Out


@contextmanager
def open_job(
    job: Job, outputs: Callable[[Frontend], Out], events: Events
) -> Iterator[OpenJob[Out]]:
    """Read the model and the first samples, and convert the model to float ncnn.

    `outputs` gives the files that will be written for such a model.
    """
    with (
        tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name,
        WorkerPool(job.options.jobs) as engine,
    ):
        events.stage("Reading the model and data")
        frontend = job.model(engine, folder := Path(name))
        files = outputs(frontend)
        protect, table = files.protect, optional_path("--table", job.options.table)
        protect(*frontend.files, *filter(None, [table]))
        require_one_source(frontend, job.options, job.data is not None, events)
        qdq = frontend.onnx and frontend.onnx.qdq
        store = SampleStore(
            folder, min(EFFORTS[job.options.effort].sample_bytes, engine.allowance.share)
        )
        ranges = qdq.input_ranges if qdq else {}
        reader = DataReader(job, frontend, ranges, store, events, protect)
        files.require_ours()  # After the inputs, for which the error is plainer.

        events.stage("Converting to float ncnn")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(importlib.import_module, "torch")  # It takes as long as the conversion.
            conversion = frontend.convert(reader.first, folder / "float.param", job.options, events)
        if shortage := engine.allowance.shortage():
            events.warn(shortage)
        yield OpenJob(frontend, conversion, reader, store, files)
