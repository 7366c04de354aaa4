"""The output folder: which of its files are ours to replace, and writing them all at once."""

import json
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from PIL import Image
from pydantic import BaseModel

from .._errors import QuantizeError
from .._frontends import ultralytics
from .._report.privacy import without_local_paths
from .._report.schema import FILE_NAME, FORMAT, PAGE_NAME, PICTURES_NAME, Report, write_report
from .._report.stored import StoredTask
from .._support import config
from .._support.output import Outputs, checksum, publish

MODEL_FILES = ("model.param", "model.bin", "model.table", "float.param", "float.bin")
FLOAT_FOLDER = "float"
# `verify` changes these two, so they have no checksum.
_REPORT_FILES = (FILE_NAME, PAGE_NAME)
_OF_A_MODEL = (*MODEL_FILES, *(f"{FLOAT_FOLDER}/{x}" for x in MODEL_FILES[-2:]), config.FILE_NAME)
_EVER_WRITTEN = (*_OF_A_MODEL, ultralytics.FILE_NAME, PICTURES_NAME)


class _Earlier(BaseModel):
    """What an earlier report says of its folder. Version 1 does not list the `files`."""

    format: str
    files: dict[str, str] | None = None
    scales_from: str | None = None
    size: dict[str, int] = {}
    task: StoredTask | None = None


class OutputFolder(Outputs):
    """The folder that a command will write `names` to, beside the report.

    A file there is replaced only if an earlier run wrote it, and it has not been changed since.
    Such files that are not written again are removed, but for those in `kept`.
    """

    def __init__(self, out: Path, names: Collection[str], kept: Collection[str] = ()) -> None:
        super().__init__({out / name: "--out" for name in (*names, *_REPORT_FILES)})
        self._out, self._names, self._kept = out, names, kept
        self._read_from: set[Path] = set()

    def protect(self, *inputs: Path) -> None:
        super().protect(*inputs)
        self._read_from.update(inputs)

    def require_ours(self) -> dict[str, str | None]:
        """The checksum of each file that is ours. Any other that is in the way is an error."""
        ours = _written_earlier(self._out)
        for name in (*self._names, *_REPORT_FILES):
            if name not in ours and (path := self._out / name).exists():
                raise QuantizeError(
                    f"{path} would be written over, and is not as an earlier run left it. Move it, "
                    "or choose another --out."
                )
        return ours

    def write(
        self,
        report: Report,
        pictures: Sequence[tuple[str, Image.Image]],
        files: Mapping[str, Path],
        texts: Mapping[str, str],
    ) -> Report:
        """Put all in place, and return the report as it was written."""
        from .._report.html import write_page, write_pictures

        ours = self.require_ours()
        with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
            staged, files = Path(name), dict(files)
            for file, text in texts.items():
                (staged / file).write_bytes(text.encode(errors="replace"))
                files[file] = staged / file
            if pictures and PICTURES_NAME in self._names:
                files[PICTURES_NAME] = write_pictures(pictures, staged)
            sums = {x: known for x in self._kept if (known := ours.get(x))}
            sums |= {x: checksum(file) for x, file in files.items()}
            report = without_local_paths({**report, "files": sums}, self._read_from)
            write_report(report, staged)
            write_page(report, staged)
            files |= {x: staged / x for x in _REPORT_FILES}
            stale = [self._out / x for x in ours if x not in files and x not in self._kept]
            stale = [x for x in stale if not self._was_read(x)]
            publish({self._out / x: file for x, file in files.items()}, stale)
        return report

    def _was_read(self, path: Path) -> bool:
        return any(x.name == path.name and x.samefile(path) for x in self._read_from)


def is_deployed(out: Path) -> bool:
    """Whether Ultralytics would load the folder, so that users ship it whole."""
    return ultralytics.FOLDER_MARK in out.resolve().name


def _written_earlier(out: Path) -> dict[str, str | None]:
    try:
        earlier = _Earlier.model_validate(json.loads((out / FILE_NAME).read_bytes()))
    except (OSError, ValueError):
        return {}
    if earlier.format != FORMAT:
        return {}
    present = {name: checksum(out / name) for name in _EVER_WRITTEN if (out / name).is_file()}
    listed = _of_version_1(out, earlier, present) if earlier.files is None else earlier.files
    ours = {name: found for name, found in present.items() if listed.get(name) == found}
    return {**ours, **dict.fromkeys(_REPORT_FILES)}


def _of_version_1(out: Path, earlier: _Earlier, present: Mapping[str, str]) -> dict[str, str]:
    """The files of the model, if its weights still have the size that the report gives."""
    size = (out / "model.bin").stat().st_size if "model.bin" in present else None
    if not earlier.scales_from or size != earlier.size.get("int8_bytes"):
        return {}
    settings = earlier.task.settings if earlier.task else None
    has_metadata = is_deployed(out) or bool(settings and settings.get("is_ultralytics"))
    names = (*_OF_A_MODEL, *[ultralytics.FILE_NAME] * has_metadata)
    return {name: present[name] for name in names if name in present}
