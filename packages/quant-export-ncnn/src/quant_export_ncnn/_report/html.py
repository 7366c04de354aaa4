"""One file with no scripts and no links out, made from report.json alone."""

from pathlib import Path

import jinja2

from . import advice as _advice
from . import charts
from .schema import PAGE_NAME, Report
from .text import describe_preprocessing, readable_size


def write_page(report: Report, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": readable_size, "name": _advice.layer_name}
    page = environment.get_template("report.html.jinja").render(
        report=report, advice=_advice, charts=charts, preprocessing=describe_preprocessing
    )
    (folder / PAGE_NAME).write_bytes(page.encode(errors="backslashreplace"))
