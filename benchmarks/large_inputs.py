"""Peak memory where the activations are large and the weights are not.

usage: python benchmarks/large_inputs.py PHOTO...
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from peak_memory import measure
from quantizers import header, row

LAYERS, CHANNELS = 8, 8
# Height, width, the number of photos, and options.
CASES = [
    (1024, 1024, 8, []),
    (512, 512, 8, ["--jobs", "16"]),
    (512, 512, 64, ["--jobs", "16"]),
    (2160, 3840, 8, []),
]


def write_network(path: Path, height: int, width: int) -> None:
    """3 x 3 convolutions with a ReLU between them, all at the size of the input."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    for index in range(LAYERS):
        inputs = CHANNELS if index else 3
        weight = random.normal(0, (2 / 9 / inputs) ** 0.5, (CHANNELS, inputs, 3, 3))
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{index}"))
        nodes.append(helper.make_node("Conv", [x, f"w{index}"], [f"y{index}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"y{index}"], [x := f"x{index}"]))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, height, width])]
        for name, channels in (("x", 3), (f"y{LAYERS - 1}", CHANNELS))
    ]
    graph = helper.make_graph(nodes[:-1], "wide", ends[0], ends[1], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def main(photos: list[str]) -> None:
    header("Input", "Photos", "Options", "Steps tried", "SQNR", "Time", "Memory")
    with tempfile.TemporaryDirectory() as name:
        model, listing, out = (Path(name, x) for x in ("model.onnx", "photos.txt", "out"))
        for height, width, count, options in CASES:
            write_network(model, height, width)
            listing.write_text("\n".join(str(Path(x).resolve()) for x in photos[:count]))
            command = [Path(sys.executable).with_name("quant-ncnn"), "quantize", model, *options]
            cost = measure([*map(str, (*command, "--data", listing, "--out", out, "--std", 255))])
            report = json.loads((out / "report.json").read_text())
            row(
                f"{height} x {width}",
                str(len(photos[:count])),
                f"`{' '.join(options)}`" if options else "",
                str(len(report["calibration"]["steps"])),
                f"{report['outputs'][0]['sqnr_db']:.1f} dB",
                f"{cost.seconds:.0f} s",
                f"{cost.peak_mib:,} MiB",
            )


if __name__ == "__main__":
    if len(sys.argv) < 9:
        sys.exit(f"{__doc__}\nGive at least 8 photos.")
    main(sys.argv[1:])
