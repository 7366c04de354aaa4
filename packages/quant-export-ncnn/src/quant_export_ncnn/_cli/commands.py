"""The subcommands of `quant-ncnn`, and their options."""

import json
import logging
import shlex
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.text import Text
from typer import Argument, Option

from .. import _api
from .._errors import QuantizeWarning, as_path
from .._options import CompareArguments, QuantizeArguments
from .._report.schema import NOT_JUDGED, BudgetEntry, DeviceEntry
from .._report.text import summarize, summarize_device, summarize_table
from .._report.usage import BUNDLE_NAME
from .._support.option import options_of
from .._support.terminal import plain_console, printable, say
from .config import RENAMED, require_repeatable, take_config
from .decoding import load_decoder
from .options import as_in_python, with_options

_QUANTIZE, _COMPARE = options_of(QuantizeArguments), options_of(CompareArguments)

app = typer.Typer(
    help="Turn ONNX models into verified int8 ncnn models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _path_option(text: str) -> Any:
    """Paths arrive as text, since as a `Path` an empty one could not be told from "."."""
    return Option(help=text, metavar="PATH")


Config = Annotated[
    str | None,
    Option(
        help="Take options from this TOML file. Those given here win.",
        metavar="FILE",
        is_eager=True,
        callback=take_config,
    ),
]
Require = Annotated[
    Literal["nothing", "fair", "good"],
    Option(
        help="Exit with 3, and keep the files, below this verdict. Unless it is nothing, an unmet "
        "budget or a device that differs does that too."
    ),
]
Decode = Annotated[
    str | None,
    Option(
        help="For a detector of any layout: a function from the outputs by name to rows of left, "
        "top, right, bottom, score and class. The file is run.",
        metavar="FILE.py:FUNCTION",
        rich_help_panel="Task",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON, and no summary.")]
_BELOW_REQUIRED = 3
LogLevel = Literal["CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "NOTSET"]


@app.command()
@with_options(*_QUANTIZE.values(), arguments=["model"], optional=["data"])
def quantize(
    context: typer.Context,
    config: Config = None,
    require: Require = "fair",
    as_json: AsJson = False,
    decode: Decode = None,
    **options: Any,
) -> None:
    """Calibrate, write and verify an int8 ncnn model."""
    out, path = options["out"], Path(config) if config else None
    if path:
        require_repeatable(context, path, Path(out))
    arguments = QuantizeArguments(**as_in_python(options, _QUANTIZE), decode=load_decoder(decode))
    stages = partial(_api.quantize_stages, arguments, path, context.meta.get(RENAMED, {}))
    report = _api.run_stages(stages, progress=True)
    written = f"{Path(out, 'model.param')}, with model.bin and report.html beside it"
    again = context.obj
    if path and Path(out).resolve() == path.resolve().parent:  # Its own config takes no options.
        again = [*again, "--out", f"{Path(out).resolve()}-2"]
    _print_json(report) if as_json else _show(summarize(report, again), written)
    _exit_below(require, report["verdict"], report["budget"], report["devices"])


@app.command()
@with_options(_QUANTIZE["timeout"])
def verify(
    folder: Annotated[str, Argument(help="The folder that `quantize` wrote.")],
    data: Annotated[str, _path_option("Photos or arrays, as a folder, a list or one file.")],
    on: Annotated[
        str,
        Option(
            help="It starts a bundle's check program, or a Python with the ncnn wheel, as in "
            "'adb shell /data/local/tmp/check' or 'ssh pi@board python3'.",
            metavar="COMMAND",
        ),
    ],
    vulkan: Annotated[bool, Option("--vulkan", help="Run on that machine's GPU.")] = False,
    fp16: Annotated[bool, Option(help="Let ncnn use fp16 there, as it does by default.")] = True,
    require: Require = "fair",
    as_json: AsJson = False,
    decode: Decode = None,
    **options: Any,
) -> None:
    """Run a written model on another machine, and add accuracy and time to its report."""
    options["decode"] = load_decoder(decode)
    device = _api.verify(folder, data, on, vulkan=vulkan, fp16=fp16, progress=True, **options)
    report = json.loads((path := Path(folder, "report.json")).read_bytes())
    lines = [*summarize_device(device), ("Verdict", judged := report.get("verdict", NOT_JUDGED))]
    _print_json(report) if as_json else _show(lines, f"{path} and report.html")
    _exit_below(require, judged, report.get("budget", ()), [device])


@app.command()
def bundle(
    folder: Annotated[str, Argument(help="The folder that `quantize` wrote.")],
    out: Annotated[str, _path_option("The folder for what ships.")],
    name: Annotated[
        str, Option(help="Of the namespace and the packages, for several models in one program.")
    ] = BUNDLE_NAME,
) -> None:
    """Write the model with a class that runs it in C++, Java and Python."""
    files = _api.bundle(folder, out, name=name)
    build = shlex.join(["cmake", "-S", out, "-B", str(Path(out, "build"))])
    lines = [("Written", f"{len(files)} files in {out}")]
    _show([*lines, ("Next", f"{build} -Dncnn_DIR=NCNN/lib/cmake/ncnn")])


@app.command()
@with_options(*(_QUANTIZE[name] for name in ("shape", "inputs", "outputs")))
def inspect(model: Annotated[str, Argument(help="An ONNX file.")], **options: Any) -> None:
    """List a model's inputs and outputs, what will not convert, and where to cut."""
    from .._pipeline.inspect import inspect_file

    given = as_in_python(options, _QUANTIZE)
    ends = given["inputs"], given["outputs"]
    _show(inspect_file(as_path("The model", model), given["shape"], ends))


@app.command()
@with_options(*_COMPARE.values(), arguments=["float_param", "int8_param"])
def compare(
    config: Config = None,
    require: Require = "fair",
    as_json: AsJson = False,
    decode: Decode = None,
    **options: Any,
) -> None:
    """Show where an int8 ncnn model loses accuracy and time."""
    report = _api.compare(
        **as_in_python(options, _COMPARE), decode=load_decoder(decode), progress=True
    )
    written = str(Path(options["out"], "report.html"))
    _print_json(report) if as_json else _show(summarize(report), written)
    _exit_below(require, report["verdict"], (), ())


@app.command()
@with_options(*(_QUANTIZE[name] for name in ("engine", "method", "jobs", "device")))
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
    config: Config = None,
    **options: Any,
) -> None:
    """Write a table for ncnn2int8, in place of mmdeploy's onnx2ncnn_quant_table.py."""
    level = logging.getLevelNamesMapping()[log_level]
    if level > logging.WARNING:
        warnings.simplefilter("ignore", QuantizeWarning)
    report = _api.get_table(
        *(onnx, deploy_cfg, model_cfg, out_onnx, out_table, image_dir),
        ncnn_param=ncnn_param,
        progress=level <= logging.INFO,
        **options,
    )
    if level <= logging.INFO:
        _show(summarize_table(report), f"{out_table} and {out_onnx}")


def _print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def _exit_below(
    require: str, verdict: str, budget: Sequence[BudgetEntry], devices: Sequence[DeviceEntry]
) -> None:
    if require == "nothing":
        return
    faults = [f"{x['option']} {x['least']:g} is not met" for x in budget if not x.get("met", True)]
    faults += ["the device gives other results" for x in devices if not x["matches"]]
    if verdict == "poor" or (require == "good" and verdict != "good"):
        faults.append(f"the verdict is {verdict}")
    if faults:
        say("Failed", f"{faults[0]}. The files are written; --require nothing accepts them.")
        raise typer.Exit(_BELOW_REQUIRED)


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
    decode: Decode = None,
) -> None:
    """Run a written model, with the preprocessing that it was calibrated with."""
    from .._pipeline.run import WrittenModel
    from .running import run_model

    paths = (
        x if x is None else as_path(name, x) for name, x in (("--save", save), ("--draw", draw))
    )
    run_model(
        WrittenModel(as_path("The folder", folder), load_decoder(decode)), data, use_float, *paths
    )
