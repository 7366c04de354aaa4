"""One file with no scripts and no links out, made from the report and some pictures."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from . import advice, charts, text
from .schema import PAGE_NAME, Report
from .verdict import verdict


def write_page(report: Report, pictures: Sequence[tuple[str, Image.Image]], folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": text.readable_size, "time": text.readable_time}
    environment.filters |= {"number": text.readable_number, "name": advice.layer_name}
    page = environment.get_template("report.html.jinja").render(
        report=report,
        advice=advice,
        charts=charts,
        text=text,
        verdict=verdict(report),
        pictures=[(name, _data_url(x)) for name, x in pictures],
    )
    (folder / PAGE_NAME).write_bytes(page.encode(errors="backslashreplace"))


def _data_url(picture: Image.Image) -> str:
    picture.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
