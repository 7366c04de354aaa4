"""Writes a bundle's folder. Only files that an earlier bundle left there are replaced."""

import json
import keyword
import re
import tempfile
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from .._errors import QuantizeError, file_errors, one_line
from .._ncnn.caches import has_own_cache
from .._pipeline.run import WrittenModel
from .._report.usage import BUNDLE_NAME
from .._support.events import Events
from .._support.output import Outputs, checksum, publish
from .header import format_header
from .spec import describe
from .trial import describe_test

FILE_NAME, FORMAT, VERSION = "bundle.json", "quant-ncnn-bundle", 1
_MODEL_FILES = ("model.param", "model.bin")
_TAKEN = re.compile(
    "std|ncnn|numpy|java|main|model|check|test|all|install|auto|bool|boolean|byte|case|catch|char"
    "|const|default|delete|do|double|enum|export|final|float|int|long|namespace|native|new|package"
    "|private|public|short|static|struct|super|switch|template|this|throw|union|void"
)


def write_bundle(folder: Path, out: Path, name: str, events: Events) -> list[Path]:
    """The work of `bundle`."""
    if not re.fullmatch("[a-z][a-z0-9]{0,39}", name):
        raise QuantizeError(f"--name needs small letters and digits, such as faces; got {name!r}.")
    if keyword.iskeyword(name) or _TAKEN.fullmatch(name):
        raise QuantizeError(f"--name {name} is taken in C++, Java or Python. Choose another.")
    written = WrittenModel(folder)
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as temporary:
        texts = dict(_sources(resources.files(__package__).joinpath("files"), "", name))
        names = [*texts, "cpp/settings.h", *_MODEL_FILES, FILE_NAME]
        Outputs({out / x: "--out" for x in names}).protect(*written.files)
        ours = _require_ours(out, names)
        graph = written.graph(written.file("model.param"))
        try:
            spec = describe(written) | {"test": describe_test(written)}
            header = format_header(spec, any(map(has_own_cache, graph)))
        except (ValueError, LookupError, TypeError, SyntaxError) as error:
            raise QuantizeError(
                f"The report of {folder} is damaged: {one_line(error, 80)}. Quantize the model "
                "again."
            ) from error
        texts["cpp/settings.h"] = header.replace(f"namespace {BUNDLE_NAME}", f"namespace {name}")
        files = {x: written.file(x) for x in _MODEL_FILES}
        for index, (file, text) in enumerate(texts.items()):
            files[file] = Path(temporary, str(index))
            files[file].write_bytes(text.encode())
        sums = {file: checksum(path) for file, path in files.items()}
        manifest = {"format": FORMAT, "version": VERSION, **spec, "files": sums}
        files[FILE_NAME] = Path(temporary, FILE_NAME)
        files[FILE_NAME].write_bytes(json.dumps(manifest, allow_nan=False).encode() + b"\n")
        publish({out / x: path for x, path in files.items()}, [out / x for x in ours - {*files}])
    _warn(written, bool(spec["task"]), events)
    return [out / x for x in files]


def _warn(written: WrittenModel, has_task: bool, events: Events) -> None:
    if written.report.verdict == "poor":
        events.warn(f"The verdict on {written.folder} is poor. Read its report before you ship.")
    settings = written.report.task and written.report.task.settings
    if settings and settings.get("kind") == "boxes" and not has_task:
        events.warn("The bundle cannot hold your --decode function, so its class returns tensors.")


def _sources(folder: Traversable, prefix: str, name: str) -> Iterator[tuple[str, str]]:
    """Each file's place in the bundle, and its text, both with the bundle's own name."""
    for item in sorted(folder.iterdir(), key=lambda x: x.name):
        place = prefix + item.name.replace(BUNDLE_NAME, name)
        if item.name.startswith((".", "__pycache__")):
            continue
        if item.is_dir():
            yield from _sources(item, f"{place}/", name)
        else:
            yield place, item.read_text(encoding="utf-8").replace(BUNDLE_NAME, name)


def _require_ours(out: Path, names: list[str]) -> set[str]:
    """The files of an earlier bundle that are as it left them. Any other in the way is an error."""
    try:
        earlier = json.loads((out / FILE_NAME).read_bytes())
        listed = dict(earlier["files"]) if earlier["format"] == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError):
        listed = None
    inside = (
        x for x in listed or () if re.fullmatch(r"(\w+/)*\w+\.\w+", x) and (out / x).is_file()
    )
    ours = {FILE_NAME, *(x for x in inside if checksum(out / x) == listed[x])} if listed else set()
    for name in names:
        if name not in ours and (out / name).exists():
            raise QuantizeError(
                f"{out / name} would be written over, and is not as an earlier bundle left it. "
                "Move it, or choose another --out."
            )
    return ours
