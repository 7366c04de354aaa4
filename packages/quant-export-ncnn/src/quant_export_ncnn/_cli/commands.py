"""The subcommands of `quant-ncnn`, and their options."""

import logging
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from rich.text import Text
from typer import Argument, Option

from .. import _api
from .._errors import QuantizeError, QuantizeWarning, as_path, file_errors
from .._options import EffortName, EngineName, Method, Preference, TargetName
from .._report.text import summarize, summarize_table
from .._support.output import Outputs
from .._support.terminal import plain_console, printable, say

T = TypeVar("T")
_PHOTOS = "Photos"

app = typer.Typer(
    help="Turn ONNX models into verified int8 ncnn models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _path_option(text: str) -> Any:
    """Paths arrive as text, since as a `Path` an empty one could not be told from "."."""
    return Option(help=text, metavar="PATH")


def _photo_option(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=_PHOTOS)


Resize = Annotated[int | None, _photo_option("Scale the short side to this length.")]
Crop = Annotated[str | None, _photo_option("Cut this from the centre.", metavar="N|H,W")]
Letterbox = Annotated[
    bool, _photo_option("Shrink to fit the model's size, and pad with grey.", "--letterbox")
]
Mean = Annotated[str | None, _photo_option("Subtract this, on the 0..255 scale.", metavar="A,B,C")]
Std = Annotated[
    str | None, _photo_option("Then divide by this, on the 0..255 scale.", metavar="A,B,C")
]
Bgr = Annotated[bool, _photo_option("The model takes blue first; so do --mean and --std.", "--bgr")]
Shapes = Annotated[
    list[str] | None,
    Option(help="The sizes of a dynamic input; repeat for several.", metavar="[NAME=]1,3,H,W"),
]
_DATA_FORMS = "a photo folder, a list file, an .npy, an .npz, or a folder of those."


def _aim_option(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Accuracy and speed")


def _scale_option(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Scales")


EngineOption = Annotated[EngineName, _scale_option("What finds them. ppq needs the extra [ppq].")]
MethodOption = Annotated[Method | None, _scale_option("A fixed rule for each input's range.")]
Jobs = Annotated[
    int | None,
    Option(
        help="Samples in work at once. By default, what the cores and memory allow.",
        metavar="N",
        rich_help_panel="Resources",
    ),
]
Device = Annotated[
    str | None,
    Option(
        help="Where torch computes. By default on CUDA, if that works.",
        metavar="cpu|cuda[:N]",
        rich_help_panel="Resources",
    ),
]
LogLevel = Literal["CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET"]


@app.command()
def quantize(
    model: Annotated[str, Argument(help="An ONNX model, float or Q/DQ, or a float ncnn .param.")],
    out: Annotated[str, _path_option("The folder to write the model and its report to.")],
    data: Annotated[
        str | None, _path_option(f"Calibration samples: {_DATA_FORMS} Given scales need none.")
    ] = None,
    resize: Resize = None,
    crop: Crop = None,
    letterbox: Letterbox = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    shape: Shapes = None,
    eval_data: Annotated[
        str | None, _path_option("Measure on these samples rather than on some of --data.")
    ] = None,
    table: Annotated[
        str | None,
        _scale_option("Take them from this table: ours, ncnn2table's or ppq's.", metavar="PATH"),
    ] = None,
    engine: EngineOption = "native",
    method: MethodOption = None,
    equalize: Annotated[
        bool, _scale_option("Have ppq equalize the weights.", "--equalize")
    ] = False,
    effort: Annotated[EffortName, _aim_option("How long to search for accuracy.")] = "default",
    min_sqnr: Annotated[
        float | None, _aim_option("Leave layers float until this SQNR is reached.", "DB")
    ] = None,
    min_agreement: Annotated[
        float | None, _aim_option("The same for top-1 agreement with float.", "PERCENT")
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        _aim_option(
            "Leave layers float, by ONNX or ncnn name, with * and ?; repeatable.", "PATTERN"
        ),
    ] = None,
    prefer: Annotated[
        Preference, _aim_option("speed leaves float what int8 slows on this CPU.")
    ] = "size",
    target: Annotated[TargetName, _aim_option("vulkan avoids what would leave the GPU.")] = "cpu",
    jobs: Jobs = None,
    device: Device = None,
) -> None:
    """Calibrate, write and verify an int8 ncnn model."""
    report = _api.quantize(
        model,
        data,
        out,
        **_input_options(resize, crop, letterbox, mean, std, bgr, shape),
        keep_float=keep_float or [],
        eval_data=eval_data,
        table=table,
        engine=engine,
        method=method,
        equalize=equalize,
        effort=effort,
        target=target,
        prefer=prefer,
        min_sqnr=min_sqnr,
        min_agreement=min_agreement,
        jobs=jobs,
        device=device,
        progress=True,
    )
    _show(
        summarize(report), f"{Path(out, 'model.param')}, with model.bin and report.html beside it"
    )


@app.command()
def compare(
    float_param: Annotated[str, Argument(help="The float ncnn .param, with its .bin beside it.")],
    int8_param: Annotated[str, Argument(help="The int8 one that any tool made from it.")],
    data: Annotated[str, _path_option(f"Samples: {_DATA_FORMS}")],
    out: Annotated[str, _path_option("The folder to write the report to.")],
    resize: Resize = None,
    crop: Crop = None,
    letterbox: Letterbox = False,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    shape: Shapes = None,
    jobs: Jobs = None,
) -> None:
    """Show where an int8 ncnn model loses accuracy and time."""
    options = _input_options(resize, crop, letterbox, mean, std, bgr, shape)
    report = _api.compare(float_param, int8_param, data, out, **options, jobs=jobs, progress=True)
    _show(summarize(report), str(Path(out, "report.html")))


@app.command()
def table(
    onnx: Annotated[str, _path_option("The float ONNX model.")],
    deploy_cfg: Annotated[str, _path_option("mmdeploy's config. It is Python, and is executed.")],
    model_cfg: Annotated[str, _path_option("The model's config, likewise.")],
    out_onnx: Annotated[str, _path_option("Where to write the model that the table is keyed by.")],
    out_table: Annotated[str, _path_option("Where to write the table.")],
    image_dir: Annotated[
        str | None, _path_option("Calibration photos, in place of those of the val_dataloader.")
    ] = None,
    ncnn_param: Annotated[
        str | None, _path_option("Key the table for this float ncnn model instead.")
    ] = None,
    log_level: Annotated[
        LogLevel, Option(help="Above INFO, only warnings and errors.", case_sensitive=False)
    ] = "INFO",
    engine: EngineOption = "native",
    method: MethodOption = None,
    jobs: Jobs = None,
    device: Device = None,
) -> None:
    """Write a table for ncnn2int8, in place of mmdeploy's onnx2ncnn_quant_table.py."""
    level = logging.getLevelNamesMapping()[log_level]
    if level > logging.WARNING:
        warnings.simplefilter("ignore", QuantizeWarning)
    report = _api.get_table(
        *(onnx, deploy_cfg, model_cfg, out_onnx, out_table, image_dir, device),
        ncnn_param=ncnn_param,
        engine=engine,
        method=method,
        jobs=jobs,
        progress=level <= logging.INFO,
    )
    if level <= logging.INFO:
        _show(summarize_table(report), f"{out_table} and {out_onnx}")


def _input_options(
    resize: Resize, crop: Crop, letterbox: bool, mean: Mean, std: Std, bgr: bool, shape: Shapes
) -> dict[str, Any]:
    return {
        "resize": resize,
        "crop": None if crop is None else _numbers("--crop", crop, int),
        "letterbox": letterbox,
        "mean": None if mean is None else _numbers("--mean", mean, float),
        "std": None if std is None else _numbers("--std", std, float),
        "bgr": bgr,
        "shape": _shapes(shape or []),
    }


def _show(lines: Sequence[tuple[str, str]], written: str) -> None:
    console = plain_console()
    for heading, line in (*lines, ("Written", written)):
        console.print(Text.assemble((f"{heading:<14}", "bold"), printable(line)))


@app.command()
def run(
    folder: Annotated[str, Argument(help="The folder that `quantize` wrote.")],
    data: Annotated[str, Argument(help="A photo, an .npy or .npz, a folder or a list file.")],
    use_float: Annotated[bool, Option("--float", help="Run the float model instead.")] = False,
    save: Annotated[
        str | None, _path_option("Write the outputs to this .npz, a row for each sample.")
    ] = None,
) -> None:
    """Run a written model, with the preprocessing that it was calibrated with."""
    from .._pipeline.run import infer
    from .outputs import describe_output, save_outputs

    console, results = plain_console(), []
    path = None if save is None else as_path("--save", save)
    with file_errors():
        spare = Outputs({path: "--save"} if path else {}).spare
    given = as_path("The folder", folder)
    for name, outputs in infer(given, data, use_float, lambda text: say("Warning", text), spare):
        console.print(printable(name))
        for key, array in outputs.items():
            console.print(printable(f"  {key} {describe_output(array)}"))
        if path:
            results.append(outputs)
    if path:
        save_outputs(results, path)


def _numbers(option: str, text: str, kind: Callable[[str], T]) -> list[T]:
    try:
        return [kind(word) for word in re.split(r"\s*[,x]\s*|\s+", text.strip("[]() "))]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise QuantizeError(f"{option} needs {wanted} with commas between; got {text!r}.") from None


def _shapes(texts: Sequence[str]) -> list[int] | dict[str, list[int]] | None:
    parts = [text.rpartition("=") for text in texts]
    shapes = {name: _numbers("--shape", sizes, int) for name, _, sizes in parts}
    if len(shapes) < len(texts) or (len(texts) > 1 and "" in shapes):
        raise QuantizeError(
            "Each --shape must name another input, as in --shape image=1,3,224,224."
        )
    return shapes.get("", shapes) or None
