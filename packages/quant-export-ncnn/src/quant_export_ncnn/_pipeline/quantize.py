"""`quantize`, from a job to its output folder."""

from dataclasses import replace
from pathlib import Path

from .._errors import QuantizeError, file_errors
from .._frontends import ultralytics
from .._frontends.frontend import Frontend
from .._inputs.job import Job
from .._options import OLDEST_NCNN, Options, QuantizeArguments
from .._report.schema import PICTURES_NAME, Report
from .._runtime.remote import connect
from .._support import config
from .._support.events import Events
from .._support.hub import PREFIX, hub_name
from .._support.option import options_of
from .convert import open_job
from .folder import FLOAT_FOLDER, MODEL_FILES, OutputFolder, is_deployed


def quantize_into(out: Path, job: Job, events: Events) -> Report:
    def folder_for(frontend: Frontend | None) -> OutputFolder:
        names = [*(_place(out, x, frontend) for x in MODEL_FILES), *_texts(out, job, frontend)]
        names += [PICTURES_NAME] if job.options.pictures or not is_deployed(out) else []
        return OutputFolder(out, names, [config.FILE_NAME] if _has_own_config(out, job) else [])

    with file_errors():
        folder_for(None)  # Most faults of the folder show before the model is read.
        narrowed = replace(job, options=_for_the_remote(job.options, events))
        with open_job(narrowed, folder_for, events) as given:
            from .build import build  # Only now, since it needs torch.

            built, frontend = build(narrowed, given, events), given.frontend
            files = {_place(out, name, frontend): file for name, file in built.files.items()}
            texts = _texts(out, job, frontend)
            return given.outputs.write(built.report, built.pictures, files, texts)


def _for_the_remote(options: Options, events: Events) -> Options:
    """The files must run on its ncnn. And a wrong command should fail before the work."""
    if options.on is None:
        return options
    events.stage("Connecting")
    with connect(options) as remote:
        if remote.ncnn < OLDEST_NCNN:
            events.warn(f"The device has ncnn {remote.ncnn}, which is older than any that we test.")
        there = max(remote.ncnn, OLDEST_NCNN)
        return replace(options, min_ncnn=there) if options.has(there) else options


def _place(out: Path, name: str, frontend: Frontend | None) -> str:
    """Ultralytics loads the first .param that it finds in a folder, so there may be only one."""
    if not (frontend and frontend.metadata and frontend.metadata.ultralytics and is_deployed(out)):
        return name
    if not frontend.metadata.has_outputs:
        raise QuantizeError(
            f"Ultralytics would load {out} by its name, and misread the outputs of a model that "
            f"is cut. Choose an --out without {ultralytics.FOLDER_MARK} in its name."
        )
    if others := [x for x in out.glob("*.param") if x.name != "model.param"]:
        raise QuantizeError(
            f"Ultralytics could load {others[0]} in place of the int8 model. Move it, or choose "
            "another --out."
        )
    return f"{FLOAT_FOLDER}/{name}" if name.startswith("float.") else name


def _has_own_config(out: Path, job: Job) -> bool:
    """Whether the options came from the folder's own file, which then stays."""
    path = out / config.FILE_NAME
    return bool(job.config and path.exists() and path.samefile(job.config))


def _texts(out: Path, job: Job, frontend: Frontend | None) -> dict[str, str]:
    """The small files that need no measurement, by name."""
    metadata = frontend and frontend.metadata
    texts = {}
    if metadata and metadata.ultralytics and metadata.has_outputs:
        texts[ultralytics.FILE_NAME] = ultralytics.as_yaml(metadata)
    if not isinstance(job.options, QuantizeArguments) or _has_own_config(out, job):
        return texts
    return texts | {config.FILE_NAME: _format_config(job.options, out)}


def _format_config(arguments: QuantizeArguments, out: Path) -> str:
    # A config that someone else wrote must not start a command.
    options = options_of(QuantizeArguments).values()
    kept = [x for x in options if x.name not in ("on", "timeout", "progress")]
    paths = [x.name for x in kept if x.about.form == "path"]
    values = {x.name: getattr(arguments, x.name) for x in kept}
    if name := hub_name(arguments.model):
        values["model"] = PREFIX + name
        paths.remove("model")
    return config.format_config(values, paths, out, with_paths=not is_deployed(out))
