"""Record each model's SQNR, estimated work and int8 layers, and compare them with a release's.

usage: python benchmarks/figures.py MODELS SHARED OUT.json [--against RELEASE.json] [--only PART...]

MODELS has the pretrained classifiers as NAME.onnx, and keeps the exported zoo. SHARED has photos/,
detection/ and zoo/. Only public functions are called, so any release can be measured. What OUT.json
has already is not measured again.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import detectors
import peers
import zoo_models
from quant_export_ncnn import QuantizeError, Report, quantize, run
from quantizers import header, row

ALL_INT8: dict[str, Any] = {"target": "cpu", "prefer": "size"}
Figures = dict[str, float]
IMAGENET = {"resize": peers.RESIZE, "crop": peers.CROP, "mean": peers.MEAN, "std": peers.STD}
NANODET = {"bgr": True, "mean": (103.53, 116.28, 123.675), "std": (57.375, 57.12, 58.395)}
# By file in SHARED: the folder of its photos, and its options.
TRAINED: dict[str, tuple[str, dict[str, Any]]] = {
    "detection/fastestdet.onnx": (
        "detection",
        detectors.DETECTORS["FastestDet"][1] | {"decode": detectors.decode_fastestdet},
    ),
    "detection/ultraface.onnx": ("detection", detectors.DETECTORS["UltraFace"][1]),
    "zoo/mp_selfie.onnx": ("detection", {"std": 255}),
    "zoo/mp_facemesh.onnx": ("zoo/faces", {"std": 255}),
    "zoo/yunet_320.onnx": ("detection", {"bgr": True, "mean": 0, "std": 1}),
    "zoo/nanodet_m.param": ("detection", NANODET | {"shape": (1, 3, 320, 320)}),
    "zoo/safmnpp_x4.onnx": ("detection", {"std": 255}),
}


def _figures(report: Report, sqnr_db: float) -> Figures:
    estimate = report["estimates"]["armv8.2"]
    return {
        "sqnr_db": round(sqnr_db, 2),
        "float_work": estimate["float_work"],
        "int8_work": estimate["int8_work"],
        "int8_layers": sum(layer["precision"] == "int8" for layer in report["layers"]),
        "layers": len(report["layers"]),
    }


def _worst_sqnr(out: Path, photos: list[Path]) -> float:
    """The SQNR of the worst output, over all photos."""
    expected, actual = run(out, photos, use_float=True), run(out, photos)
    figures = []
    for name in expected[0]:
        want, got = (np.stack([x[name] for x in some]) for some in (expected, actual))
        figures.append(10 * np.log10(np.square(want).sum() / np.square(want - got).sum()))
    return float(min(figures))


def _measure_trained(model: Path, folder: Path, options: dict[str, Any], out: Path) -> Figures:
    if (folder / "calibration").is_dir():
        seen, unseen = (sorted((folder / x).iterdir()) for x in ("calibration", "evaluation"))
    else:
        photos = sorted(folder.iterdir())
        seen, unseen = photos[::2], photos[1::2]
    report = quantize(model, seen, out, **options, **ALL_INT8)
    return _figures(report, _worst_sqnr(out, unseen))


def _measure_untrained(name: str, models: Path, out: Path) -> Figures:
    with contextlib.redirect_stdout(sys.stderr):
        path = zoo_models.exported(name, models)
    report = quantize(path, path.with_suffix(".npz"), out, effort="fast", **ALL_INT8)
    return _figures(report, min(output["sqnr_db"] for output in report["outputs"]))


def measurements(models: Path, shared: Path) -> Iterator[tuple[str, Callable[[Path], Figures]]]:
    """Each name, with a function that measures that model in a given folder."""
    classifiers = [x for x in sorted(models.glob("*.onnx")) if not x.with_suffix(".npz").exists()]
    trained = [(x, shared / "photos", IMAGENET) for x in classifiers]
    trained += [(shared / x, shared / folder, options) for x, (folder, options) in TRAINED.items()]
    for effort in ("default", "fast"):
        for model, photos, options in trained:
            measure = partial(_measure_trained, model, photos, options | {"effort": effort})
            yield f"{model.stem}, {effort}", measure
    for name in zoo_models.EXPORTERS:
        yield name, partial(_measure_untrained, name, models)


def print_comparison(before: dict[str, Figures], now: dict[str, Figures]) -> None:
    header("Model", "SQNR in dB", "Float work over the release's", "Int8 work", "Int8 layers")
    for name in filter(now.__contains__, before):
        old, new = before[name], now[name]
        row(
            name,
            f"{old['sqnr_db']:.1f} to {new['sqnr_db']:.1f}",
            *(f"{new[key] / old[key]:.3f}" for key in ("float_work", "int8_work")),
            " to ".join(f"{x['int8_layers']} of {x['layers']}" for x in (old, new)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("models", "shared", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--against", type=Path, metavar="RELEASE.json")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="parts of names")
    arguments = parser.parse_args()
    found = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    for name, measure in measurements(arguments.models, arguments.shared):
        if name in found or not any(part in name for part in arguments.only):
            continue
        try:
            with tempfile.TemporaryDirectory() as out:
                found[name] = measure(Path(out))
        except (QuantizeError, RuntimeError) as error:  # The second is from torch's exporter.
            print(f"{name}: {str(error)[:400]}", file=sys.stderr)
        lines = (f"{json.dumps(key)}: {json.dumps(figures)}" for key, figures in found.items())
        arguments.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if arguments.against:
        print_comparison(json.loads(arguments.against.read_text()), found)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
