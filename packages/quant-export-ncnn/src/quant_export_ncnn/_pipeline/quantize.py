"""`quantize`, from a job to its output folder."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from .._errors import QuantizeError, file_errors
from .._frontends import ultralytics
from .._frontends.frontend import Frontend
from .._inputs.job import Job
from .._options import OLDEST_NCNN, Options, QuantizeArguments
from .._report.schema import FILE_NAME, PAGE_NAME, Report, write_report
from .._runtime.remote import connect
from .._support import config
from .._support.events import Events
from .._support.option import options_of
from .._support.output import Outputs, publish
from .convert import open_job

MODEL_FILES = ("model.param", "model.bin", "model.table", "float.param", "float.bin")
REPORT_FILES = (FILE_NAME, PAGE_NAME)
FLOAT_FOLDER = "float"


def quantize_into(out: Path, job: Job, events: Events) -> Report:
    def outputs(frontend: Frontend | None) -> Outputs:
        names = [*MODEL_FILES, *REPORT_FILES, *_texts(out, job, frontend)]
        return Outputs({_place(out, name, frontend): "--out" for name in names})

    with file_errors():
        outputs(None)  # Most faults of the folder show before the model is read.
        narrowed = replace(job, options=_for_the_remote(job.options, events))
        with open_job(narrowed, outputs, events) as given:
            from .build import build  # Only now, since it needs torch.

            built, frontend = build(narrowed, given, events), given.frontend
            files = {_place(out, name, frontend): file for name, file in built.files.items()}
            write_folder(out, built.report, built.pictures, files, _texts(out, job, frontend))
    return built.report


def _for_the_remote(options: Options, events: Events) -> Options:
    """The files must run on its ncnn. And a wrong command should fail before the work."""
    if options.on is None:
        return options
    events.stage("Connecting")
    with connect(options) as remote:
        if remote.ncnn < OLDEST_NCNN:
            events.warn(
                f"{options.on!r} has ncnn {remote.ncnn}, which is older than any that we test."
            )
        there = max(remote.ncnn, OLDEST_NCNN)
        return replace(options, min_ncnn=there) if options.has(there) else options


def _place(out: Path, name: str, frontend: Frontend | None) -> Path:
    """Ultralytics loads the first .param that it finds in a folder, so there may be only one."""
    if not (frontend and frontend.metadata and ultralytics.FOLDER_MARK in out.resolve().name):
        return out / name
    if others := [x for x in out.glob("*.param") if x.name != "model.param"]:
        raise QuantizeError(
            f"Ultralytics could load {others[0]} in place of the int8 model. Move it, or choose "
            "another --out."
        )
    return out / FLOAT_FOLDER / name if name.startswith("float.") else out / name


def _texts(out: Path, job: Job, frontend: Frontend | None) -> dict[str, str]:
    """The small files that need no measurement, by name."""
    metadata = frontend and frontend.metadata
    texts = {ultralytics.FILE_NAME: metadata.as_yaml()} if metadata and metadata.has_outputs else {}
    if not isinstance(job.options, QuantizeArguments):
        return texts
    path = out / config.FILE_NAME
    if job.config and path.exists() and path.samefile(job.config):
        return texts  # The user's own file is never written over.
    return texts | {config.FILE_NAME: _format_config(job.options, out)}


def _format_config(arguments: QuantizeArguments, out: Path) -> str:
    # A config that someone else wrote must not start a command.
    options = options_of(QuantizeArguments).values()
    kept = [x for x in options if x.name not in ("on", "timeout", "progress")]
    paths = [x.name for x in kept if x.about.form == "path"]
    return config.format_config({x.name: getattr(arguments, x.name) for x in kept}, paths, out)


def write_folder(
    out: Path,
    report: Report,
    pictures: Sequence[tuple[str, Image.Image]],
    files: Mapping[Path, Path],
    texts: Mapping[str, str],
) -> None:
    from .._report.html import write_page

    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        write_report(report, folder := Path(name))
        write_page(report, pictures, folder)
        for file, text in texts.items():
            (folder / file).write_bytes(text.encode(errors="replace"))
        publish({**files, **{out / file: folder / file for file in (*REPORT_FILES, *texts)}})
