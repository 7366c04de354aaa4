"""One file with no scripts and no links out, made from report.json alone."""

from pathlib import Path

import jinja2

from . import advice, charts, text
from .schema import PAGE_NAME, Report


def write_page(report: Report, folder: Path) -> None:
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
        report=report, advice=advice, charts=charts, text=text
    )
    (folder / PAGE_NAME).write_bytes(page.encode(errors="backslashreplace"))
