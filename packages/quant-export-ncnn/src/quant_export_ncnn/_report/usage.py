"""The ncnn calls with which an application loads, feeds and reads the written model."""

import json
import math
import re
from collections.abc import Sequence

from .._ncnn.schema import BOX_VALUES, MOST_AXES
from .schema import InputEntry, OutputEntry, Port


def ncnn_usage(
    inputs: Sequence[InputEntry],
    outputs: Sequence[OutputEntry],
    boxes: Sequence[str],
    conditions: Sequence[str],
) -> dict[str, list[str]]:
    """The lines in each language. They use only what the oldest ncnn that we name has.

    `boxes` are the blobs of ncnn's detection layers, which take the place of the outputs.
    """
    cpp = [
        "ncnn::Net net;",
        'if (net.load_param("model.param") || net.load_model("model.bin")) return 1;',
        "ncnn::Extractor ex = net.create_extractor();",
    ]
    python = [
        "net = ncnn.Net()",
        'assert not (net.load_param("model.param") or net.load_model("model.bin"))',
        "ex = net.create_extractor()",
    ]
    if notes := [re.sub(r"\bin(?=\d)", "x", x) for x in conditions if ".tolist" not in x]:
        python += [f"assert {note}" for note in notes]
        cpp.append(f"// It is right only where, in numpy's terms, {' and '.join(notes)}.")
    for index, entry in enumerate(inputs):
        if not entry["ncnn_name"]:
            continue
        name, x, rows = _quoted(entry["ncnn_name"]), f"x{index}", entry["table_rows"]
        array = f"np.ascontiguousarray({x}, np.{entry['ncnn_dtype']})"
        python.append(f"{x} = {array}  # Of shape {_sizes(entry['shape'])}.")
        python += [f"{x} = {x} % {rows}  # ncnn would take a negative index for 0."] if rows else []
        python.append(f"ex.input({name}, ncnn.Mat({_without_extra_axes(x, entry)}).clone())")
        kind = entry["ncnn_dtype"] + (
            f", with {rows} added to any that is negative" if rows else ""
        )
        cpp.append(f"ex.input({name}, {x}); // {_as_mat(entry)}, of {kind}.")
    for index, blob in enumerate(boxes):
        name, y = _quoted(blob), f"y{index}"
        python.append(f"{y} = ex.extract({name})[1]")
        python.append(f"{y} = np.zeros((0, {BOX_VALUES})) if {y}.empty() else np.array({y})")
        cpp.append(f"ncnn::Mat {y}; if (ex.extract({name}, {y})) return 1; // A row for each box.")
    for index, output in enumerate(() if boxes else outputs):
        name, y = _quoted(output["ncnn_name"]), f"y{index}"
        python.append(f"{y} = np.array(ex.extract({name})[1])")
        cpp.append(f"ncnn::Mat {y}; if (ex.extract({name}, {y})) return 1; // {_as_mat(output)}.")
    return {"cpp": cpp, "python": python}


def _without_extra_axes(x: str, entry: InputEntry) -> str:
    axis, rank = entry["ncnn_drops_axis"], len(entry["shape"])
    if rank - (axis is not None) > MOST_AXES:
        x = x if axis is None else f"{x}.squeeze({axis})"
        return f"{x}.reshape(-1, *{x}.shape[{1 - MOST_AXES}:])"
    return x if axis is None else f"{x}.squeeze({axis})"


def _quoted(blob: str) -> str:
    """A string literal in both languages."""
    return json.dumps(blob, ensure_ascii=False)


def _sizes(shape: Sequence[int | None]) -> str:
    return " x ".join(str(size or "any") for size in shape) or "1"


def _as_mat(port: Port) -> str:
    axis, shape = port["ncnn_drops_axis"], port["shape"]
    sizes = [size for index, size in enumerate(shape) if index != axis]
    first, rest = sizes[: 1 - MOST_AXES], sizes[1 - MOST_AXES :]
    if len(first) > 1:
        sizes = [None if None in first else math.prod(filter(None, first)), *rest]
    return f"A Mat of {_sizes(sizes)}, width last"
