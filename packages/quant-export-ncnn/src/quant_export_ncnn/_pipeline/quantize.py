"""`quantize`, from a job to its output folder."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from .._errors import file_errors
from .._report.schema import FILE_NAME, PAGE_NAME, Report, write_report
from .._support.events import Events
from .._support.output import Outputs, publish
from .convert import converted
from .job import Job

MODEL_FILES = ("model.param", "model.bin", "model.table", "float.param", "float.bin")
REPORT_FILES = (FILE_NAME, PAGE_NAME)


def quantize_into(out: Path, job: Job, events: Events) -> Report:
    with file_errors():
        outputs = Outputs({out / name: "--out" for name in (*MODEL_FILES, *REPORT_FILES)})
        with converted(job, outputs, events) as given:
            from .build import build  # Only now, since it needs torch.

            built = build(job, given, events)
            write_folder(out, built.report, built.files)
    return built.report


def write_folder(out: Path, report: Report, files: Mapping[str, Path]) -> None:
    from .._report.html import write_page

    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        write_report(report, Path(name))
        write_page(report, Path(name))
        files = {**files, **{file: Path(name, file) for file in REPORT_FILES}}
        publish({out / file: written for file, written in files.items()})
