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
from .._errors import QuantizeError, QuantizeWarning, as_path
from .._options import (
    TIMEOUT_SECONDS,
    EffortName,
    EngineName,
    Method,
    Preference,
    Resample,
    TargetName,
    TaskName,
)
from .._report.text import summarize, summarize_device, summarize_table
from .._support.terminal import plain_console, printable
from .config import require_repeatable, take_config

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
ResampleOption = Annotated[
    Resample | None, _photo_option("ncnn resizes to the very pixels that ncnn's own calls give.")
]
Shapes = Annotated[
    list[str] | None,
    Option(help="The sizes of a dynamic input; repeat for several.", metavar="[NAME=]1,3,H,W"),
]
Inputs = Annotated[
    list[str] | None, Option(help="Start at this ONNX tensor; repeatable.", metavar="NAME")
]
Outputs = Annotated[
    list[str] | None, Option(help="End at this ONNX tensor; repeatable.", metavar="NAME")
]
_DATA_FORMS = "photos or arrays, as a folder, a list or one file; or Ultralytics' data.yaml."


def _aim_option(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Accuracy and speed")


def _scale_option(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Scales")


EngineOption = Annotated[EngineName, _scale_option("What finds them. ppq needs the extra [ppq].")]
MethodOption = Annotated[Method | None, _scale_option("A fixed rule for each input's range.")]


def _task_option(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Task")


TaskOption = Annotated[TaskName | None, _task_option("What to judge by. By default, recognised.")]
Labels = Annotated[
    str | None, _task_option("Class folders, COCO's JSON or YOLO's text files.", "PATH")
]
MinScore = Annotated[float | None, _task_option("A box counts above this. By default 0.25.", "X")]
NmsIou = Annotated[float | None, _task_option("The overlap that suppresses a box.", "X")]
Config = Annotated[
    str | None,
    Option(
        help="Take options from this TOML file. Those given here win.",
        metavar="FILE",
        is_eager=True,
        callback=take_config,
    ),
]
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
_ON = "It starts a Python with the ncnn wheel, as 'ssh pi@board python3' does."
Timeout = Annotated[
    float, Option(help="The longest wait for an answer to --on.", metavar="SECONDS")
]
LogLevel = Literal["CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET"]


@app.command()
def quantize(
    context: typer.Context,
    model: Annotated[
        str, Argument(help="ONNX, float or Q/DQ; a float ncnn .param; or its folder.")
    ],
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
    resample: ResampleOption = None,
    shape: Shapes = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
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
    max_drop: Annotated[
        float | None, _aim_option("The same for the points that the task may lose.", "POINTS")
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        _aim_option(
            "Leave layers float, by ONNX or ncnn name, with * and ?; repeatable.", "PATTERN"
        ),
    ] = None,
    prefer: Annotated[
        Preference,
        _aim_option("speed leaves float what int8 slows: with --on, on the target, or here."),
    ] = "size",
    target: Annotated[
        TargetName, _aim_option("What will run the model. Phones are armv8.2.")
    ] = "cpu",
    min_ncnn: Annotated[
        str | None, _aim_option("Use nothing newer than this release, such as 20240410.", "RELEASE")
    ] = None,
    on: Annotated[str | None, _aim_option(f"Time and verify there too. {_ON}", "COMMAND")] = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    task: TaskOption = None,
    labels: Labels = None,
    min_score: MinScore = None,
    nms_iou: NmsIou = None,
    jobs: Jobs = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Calibrate, write and verify an int8 ncnn model."""
    arguments = _as_in_python(dict(locals())) | dict.fromkeys(("metric", "min_metric", "decode"))
    if config:
        require_repeatable(context, Path(config), Path(out))
    report = _api.quantize_as(arguments, Path(config) if config else None)
    _show(
        summarize(report), f"{Path(out, 'model.param')}, with model.bin and report.html beside it"
    )


@app.command()
def verify(
    folder: Annotated[str, Argument(help="The folder that `quantize` wrote.")],
    data: Annotated[str, _path_option("Photos or arrays, as a folder, a list or one file.")],
    on: Annotated[str, Option(help=_ON, metavar="COMMAND")],
    vulkan: Annotated[bool, Option("--vulkan", help="Run on that machine's GPU.")] = False,
    fp16: Annotated[bool, Option(help="Let ncnn use fp16 there, as it does by default.")] = True,
    timeout: Timeout = TIMEOUT_SECONDS,
) -> None:
    """Run a written model on another machine, and add accuracy and time to its report."""
    device = _api.verify(folder, data, on, vulkan=vulkan, fp16=fp16, timeout=timeout, progress=True)
    _show(summarize_device(device), f"{Path(folder, 'report.json')} and report.html")


@app.command()
def inspect(
    model: Annotated[str, Argument(help="An ONNX file.")],
    shape: Shapes = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
) -> None:
    """List a model's inputs and outputs, what will not convert, and where to cut."""
    from .._pipeline.inspect import inspect_file

    ends = inputs or [], outputs or []
    _show(inspect_file(as_path("The model", model), _shapes(shape or []), ends))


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
    resample: ResampleOption = None,
    shape: Shapes = None,
    task: TaskOption = None,
    labels: Labels = None,
    min_score: MinScore = None,
    nms_iou: NmsIou = None,
    jobs: Jobs = None,
    config: Config = None,
) -> None:
    """Show where an int8 ncnn model loses accuracy and time."""
    report = _api.compare(**_as_in_python(dict(locals())))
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
    config: Config = None,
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


def _as_in_python(options: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters as the arguments of its function."""
    kinds = {"crop": int, "mean": float, "std": float}
    numbers = {k: _numbers(f"--{k}", options[k], kinds[k]) for k in kinds if options[k] is not None}
    arguments = {k: x for k, x in options.items() if k not in ("context", "config")}
    return arguments | numbers | {"shape": _shapes(options["shape"] or []), "progress": True}


def _show(lines: Sequence[tuple[str, str]], *written: str) -> None:
    console = plain_console()
    for heading, line in (*lines, *(("Written", x) for x in written)):
        console.print(Text.assemble((f"{heading:<14}", "bold"), printable(line)))


@app.command()
def run(
    folder: Annotated[str, Argument(help="The folder that `quantize` wrote.")],
    data: Annotated[str, Argument(help="A photo, an .npy or .npz, a folder or a list file.")],
    use_float: Annotated[bool, Option("--float", help="Run the float model instead.")] = False,
    save: Annotated[
        str | None, _path_option("Write the outputs to this .npz, a row for each sample.")
    ] = None,
    draw: Annotated[
        str | None, _path_option("Draw the float and the int8 results side by side in this file.")
    ] = None,
) -> None:
    """Run a written model, with the preprocessing that it was calibrated with."""
    from .running import run_model

    paths = (
        x if x is None else as_path(name, x) for name, x in (("--save", save), ("--draw", draw))
    )
    run_model(as_path("The folder", folder), data, use_float, *paths)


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
