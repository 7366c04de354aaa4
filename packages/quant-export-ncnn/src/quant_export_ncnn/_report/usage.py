"""The ncnn calls with which an application loads, feeds and reads the written model."""

import json
from collections.abc import Sequence

from .schema import InputEntry, OutputEntry, Port


def ncnn_usage(
    inputs: Sequence[InputEntry], outputs: Sequence[OutputEntry]
) -> dict[str, list[str]]:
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
    for index, entry in enumerate(inputs):
        name, axis, x = _quoted(entry), entry["ncnn_drops_axis"], f"x{index}"
        batch = "" if axis is None else f", batch_index={axis}"
        array = f"np.ascontiguousarray({x}, np.{entry['ncnn_dtype']})"
        python += [
            f"{x} = {array}  # Of shape {_sizes(entry['shape'])}.",
            f"ex.input({name}, ncnn.Mat({x}{batch}).clone())",
        ]
        cpp.append(f"ex.input({name}, {x}); // {_as_mat(entry)}, of {entry['ncnn_dtype']}.")
    for index, output in enumerate(outputs):
        name, y = _quoted(output), f"y{index}"
        python.append(f"{y} = ex.extract({name})[1].numpy().copy()")
        cpp.append(f"ncnn::Mat {y}; if (ex.extract({name}, {y})) return 1; // {_as_mat(output)}.")
    return {"cpp": cpp, "python": python}


def _quoted(port: Port) -> str:
    """A string literal in both languages."""
    return json.dumps(port["ncnn_name"], ensure_ascii=False)


def _sizes(shape: Sequence[int | None]) -> str:
    return " x ".join(str(size or "any") for size in shape) or "1"


def _as_mat(port: Port) -> str:
    axis, shape = port["ncnn_drops_axis"], port["shape"]
    sizes = _sizes([size for index, size in enumerate(shape) if index != axis])
    return f"A Mat of {sizes}, width last"
