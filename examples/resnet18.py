"""Quantize a pretrained ResNet-18 on scikit-image's photos, and compare it with the float model.

usage: python examples/resnet18.py [FOLDER]
"""

import json
import sys
from importlib.resources import files
from pathlib import Path

from quant_export_ncnn import QuantizeError, quantize, run

MODEL = "timm/resnet18.a1_in1k"
# These are inside the scikit-image wheel. Real use deserves a hundred photos like your own.
CALIBRATION = [
    *("astronaut.png", "motorcycle_right.png", "camera.png", "hubble_deep_field.jpg", "ihc.png"),
    *("retina.jpg", "grass.png", "gravel.png", "brick.png", "coins.png", "page.png", "moon.png"),
]
HELD_OUT = ["chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "clock_motion.png"]


def photos(names: list[str]) -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in names]


def main(folder: Path) -> None:
    report = quantize(MODEL, photos(CALIBRATION), folder, eval_data=photos(HELD_OUT), progress=True)
    names = json.loads((folder / "report.json").read_bytes())["task"]["settings"]["names"]
    floats, ints = (
        [names[x["logits"].argmax()] for x in run(folder, photos(HELD_OUT), use_float=flag)]
        for flag in (True, False)
    )
    size, timing = report["size"], report["timing"]
    rows = [
        ("", "float", "int8"),
        *zip(HELD_OUT, floats, ints, strict=True),
        ("size", f"{size['float_bytes'] / 1e6:.1f} MB", f"{size['int8_bytes'] / 1e6:.1f} MB"),
        ("time, one thread", f"{timing['float_ms']:.1f} ms", f"{timing['int8_ms']:.1f} ms"),
    ]
    print("", *(f"{name:<22}{before:<24}{after}" for name, before, after in rows), sep="\n")
    sqnr = report["outputs"][0]["sqnr_db"]
    print(
        f"\nLogit SQNR is {sqnr:.1f} dB on these {len(HELD_OUT)} photos, "
        f"after calibration on {len(CALIBRATION)} others. The model is in {folder}."
    )


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/resnet18"))
    except QuantizeError as error:
        sys.exit(f"Error: {error}")
