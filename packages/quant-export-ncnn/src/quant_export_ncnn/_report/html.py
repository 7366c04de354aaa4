"""The pages of the report and of its pictures. Each is one file, with no scripts or links out."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import jinja2
from PIL import Image

from . import advice, charts, devices, text
from .schema import PAGE_NAME, PICTURES_NAME, DeviceEntry, Report
from .verdict import judged_outputs, verdict

_START, _END = b"<!-- devices -->", b"<!-- end of devices -->"


def _render(name: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": text.readable_size, "time": text.readable_time}
    environment.filters |= {"number": text.readable_number, "name": advice.layer_name}
    modules = {"advice": advice, "charts": charts, "devices": devices, "text": text}
    return environment.get_template(name).render(modules | values).encode(errors="backslashreplace")


def write_page(report: Report, folder: Path) -> None:
    values = {"report": report, "verdict": verdict(report), "results": judged_outputs(report)}
    page = _render("report.html.jinja", **values, has_pictures=PICTURES_NAME in report["files"])
    (folder / PAGE_NAME).write_bytes(with_devices(page, report["devices"]))


def write_pictures(pictures: Sequence[tuple[str, Image.Image]], folder: Path) -> Path:
    shown = [(PureWindowsPath(name).name, _data_url(x)) for name, x in pictures]
    (path := folder / PICTURES_NAME).write_bytes(_render("pictures.html.jinja", pictures=shown))
    return path


def with_devices(page: bytes, entries: Sequence[DeviceEntry]) -> bytes:
    """The page with the devices put in. The rest stays: an earlier release may have made it."""
    head, _, rest = page.partition(_START)
    before, heading, after = (head + rest.partition(_END)[2]).partition(b"<h2>")
    section = _START + _render("devices.html.jinja", entries=entries) + _END if entries else b""
    return before + section + heading + after


def _data_url(picture: Image.Image) -> str:
    picture.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
