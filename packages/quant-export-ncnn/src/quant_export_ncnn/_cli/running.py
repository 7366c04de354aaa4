"""The work of `quant-ncnn run`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from .._data.fitting import Sample
from .._errors import QuantizeError, file_errors
from .._pipeline.run import WrittenModel
from .._support.output import Outputs, publish
from .._support.terminal import plain_console, printable, say_warning
from .._tasks.drawing import side_by_side
from .._tasks.results import drawn_results
from .._tasks.task import Outputs as Results
from .outputs import describe_output, save_outputs

_MOST_DRAWN = 8
_PICTURES = (".png", ".jpg", ".jpeg", ".webp")


def run_model(
    model: WrittenModel, data: str, use_float: bool, save: Path | None, draw: Path | None
) -> None:
    console = plain_console()
    if draw and (
        draw.suffix.lower() not in _PICTURES or (save and draw.resolve() == save.resolve())
    ):
        raise QuantizeError(f"--draw needs a .png, .jpg or .webp file of its own; got {draw}.")
    with file_errors():
        outputs = Outputs(
            {path: name for path, name in ((save, "--save"), (draw, "--draw")) if path}
        )
        outputs.protect(*model.files)
    both = ["float.param", "model.param"]
    names, results = both if draw else [both[not use_float]], []
    rows: list[list[tuple[Image.Image, str]]] = []
    for sample, found in model.run(data, names, say_warning, outputs.protect):
        shown = found[0 if use_float else -1]
        for line in _lines(model, sample, shown):
            console.print(printable(line))
        results += [shown] if save else []
        if draw and len(rows) < _MOST_DRAWN:
            rows.append(_drawn(model, sample, found))
    if save:
        save_outputs(results, save)
    if draw:
        with file_errors(), tempfile.TemporaryDirectory() as name:
            side_by_side(rows).save(picture := Path(name, draw.name))
            publish({draw: picture})


def _lines(model: WrittenModel, sample: Sample, outputs: Results) -> Iterator[str]:
    yield sample.name
    hidden = model.decoder.side_outputs if model.decoder else ()
    yield from (f"  {k} {describe_output(x)}" for k, x in outputs.items() if k not in hidden)
    yield from (
        f"  {line}" for line in (model.task.describe(sample, outputs) if model.task else ())
    )


def _drawn(
    model: WrittenModel, sample: Sample, found: list[dict[str, Any]]
) -> list[tuple[Image.Image, str]]:
    if model.task and (row := drawn_results(model.task, sample, model.recipe, found)):
        return row
    raise QuantizeError(
        "--draw needs photos, and a model that was quantized with a --task that has something to "
        "show. For a detector of your own layout, add --decode. Otherwise use --save."
    )
