"""The stages of `quantize` up to the float ncnn model. None of them waits for torch to load."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .._data.shelf import Shelf
from .._frontends.frontend import Frontend
from .._inputs.job import Job
from .._inputs.splits import Intake
from .._model.conversion import Conversion
from .._options import EFFORTS
from .._runtime.engine import Engine
from .._scales.choose import require_one_source
from .._support.events import Events
from .._support.output import Outputs


@dataclass(frozen=True)
class Converted:
    """The float model and the data, ready for the stages that follow."""

    frontend: Frontend
    conversion: Conversion
    intake: Intake
    shelf: Shelf


@contextmanager
def converted(
    job: Job, outputs: Callable[[Frontend], Outputs], events: Events
) -> Iterator[Converted]:
    """`outputs` gives the files that will be written for such a model."""
    with (
        tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name,
        Engine(job.options.jobs) as engine,
    ):
        events.stage("Reading the model and data")
        frontend = job.model(engine, folder := Path(name))
        spare = outputs(frontend).spare
        spare(*frontend.files, *filter(None, [job.table]))
        require_one_source(frontend, job.table, job.options, job.data is not None, events)
        qdq = frontend.onnx and frontend.onnx.qdq
        shelf = Shelf(folder, min(EFFORTS[job.options.effort].sample_bytes, engine.budget.share))
        ranges = qdq.input_ranges if qdq else {}
        intake = Intake(job, frontend, ranges, shelf, events, spare)

        events.stage("Converting to float ncnn")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(importlib.import_module, "torch")  # It takes as long as the conversion.
            conversion = frontend.convert(intake.first, folder / "float.param", job.options, events)
        if shortage := engine.budget.shortage():
            events.warn(shortage)
        yield Converted(frontend, conversion, intake, shelf)
