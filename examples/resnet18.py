"""Quantize a pretrained ResNet-18 on scikit-image's photos, and compare it with the float model.

usage: python examples/resnet18.py [FOLDER]
"""

import logging
import sys
import warnings
from importlib.resources import files
from pathlib import Path

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from timm.data.imagenet_info import ImageNetInfo

from quant_export_ncnn import QuantizeError, quantize, run

MODEL = "resnet18.a1_in1k"
# These are inside the scikit-image wheel. Real use deserves a hundred photos like your own.
CALIBRATION = [
    *("astronaut.png", "motorcycle_right.png", "camera.png", "hubble_deep_field.jpg", "ihc.png"),
    *("retina.jpg", "grass.png", "gravel.png", "brick.png", "coins.png", "page.png", "moon.png"),
]
HELD_OUT = ["chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "clock_motion.png"]


def photos(names: list[str]) -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in names]


def export(path: Path) -> None:
    try:
        model = timm.create_model(MODEL, pretrained=True).eval()
    except OSError as error:
        sys.exit(f"Cannot download timm/{MODEL} from huggingface.co: {error}")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, 224, 224),),
            path,
            output_names=["logits"],
            external_data=False,
            verbose=False,
        )


def prediction(logits: NDArray[np.float32], classes: ImageNetInfo) -> str:
    share, index = torch.from_numpy(logits[0]).softmax(0).max(0)
    return f"{classes.index_to_description(int(index)).split(',')[0]} {share:.0%}"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Exporting timm/{MODEL} to ONNX...", file=sys.stderr)
    export(folder / "resnet18.onnx")
    report = quantize(
        folder / "resnet18.onnx",
        photos(CALIBRATION),
        folder,
        eval_data=photos(HELD_OUT),
        resize=256,
        crop=224,
        mean=(123.675, 116.28, 103.53),
        std=(58.395, 57.12, 57.375),
        progress=True,
    )

    classes = ImageNetInfo()
    floats, ints = (
        [prediction(x["logits"], classes) for x in run(folder, photos(HELD_OUT), use_float=flag)]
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
