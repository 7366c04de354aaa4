"""Print the tables of docs/benchmarks.md that need only photos. Progress goes to stderr."""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
SCRIPTS = {
    "observers": "Observers",
    "qat_speed": "Training under quantization",
    "converted_speed": "Converted PyTorch models",
    "weight_only": "Weight-only int8",
    "pytorch_path": "Calibrating and training in PyTorch",
}
PARTS = ["ncnn", "best", "steadiness", "memory", "detectors", "encoders", *SCRIPTS]
CALIBRATION_PHOTOS = 100
EXPORT = """
import sys, timm, torch
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), sys.argv[1], external_data=False)
"""
YOLO_SIZE = 640
EXPORT_YOLO = f"""
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from detectors import random_yolo
model, *photos = map(pathlib.Path, sys.argv[2:])
random_yolo(model, photos, {YOLO_SIZE})
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument(
        "photos",
        type=Path,
        help="a folder with calibration/ and evaluation/, or else one of photos to split",
    )
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="NAME=FILE.onnx",
        help="another 224 x 224 ImageNet classifier, beside ResNet-18",
    )
    parser.add_argument(
        "--detection",
        type=Path,
        metavar="FOLDER",
        help="two trained detectors and their photos, as benchmarks/detectors.py describes",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, choices=range(1, 10), default=3, metavar="N")
    arguments = parser.parse_args()
    for given in arguments.model:
        if not Path(given.partition("=")[2]).is_file():
            parser.error(f"--model {given} is not NAME=FILE with a file that exists")
    if len(photos_in(arguments.photos)) < 8:
        parser.error(f"{arguments.photos} is not a folder with at least 8 JPEG or PNG photos")
    return arguments


def photos_in(folder: Path) -> list[Path]:
    return sorted(x for x in folder.rglob("[!.]*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))


def split_photos(folder: Path) -> tuple[list[Path], list[Path]]:
    calibration, evaluation = (photos_in(folder / name) for name in ("calibration", "evaluation"))
    if calibration and evaluation:
        return calibration, evaluation
    photos = photos_in(folder)
    calibration = photos[:: max(len(photos) // CALIBRATION_PHOTOS, 2)][:CALIBRATION_PHOTOS]
    return calibration, sorted({*photos} - {*calibration})[: 4 * CALIBRATION_PHOTOS]


def python(*arguments: object) -> str:
    """In a process of its own, so that torch's memory and threads disturb no later measurement."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


def describe_machine(gpu: str) -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.processor())
    features = sorted({*re.findall(r"\b(?:avx2|avx512f|avx512_vnni|avx_vnni|asimddp)\b", info)})
    packages = ("torch", "ncnn", "pnnx", "onnxruntime", "ppq")
    return (
        f"{psutil.cpu_count()} cores of {name} ({', '.join(features)}), {gpu or 'no GPU'}, "
        f"{platform.system()}, Python {platform.python_version()}, "
        f"{', '.join(f'{x} {version(x)}' for x in packages)}."
    )


def compare_quantizers(arguments: argparse.Namespace) -> None:
    from quantizers import Comparison, print_detector

    calibration, evaluation = split_photos(arguments.photos)
    print(
        f"\n## ncnn models\n\n{len(calibration)} photos to calibrate, {len(evaluation)} to score."
    )
    with tempfile.TemporaryDirectory() as name:
        python("-c", EXPORT, resnet := Path(name, "resnet18.onnx"))
        others = (given.split("=", 1) for given in arguments.model)
        for title, model in (("ResNet-18", resnet), *others):
            comparison = Comparison(str(title), Path(model), calibration, Path(name))
            if "ncnn" in arguments.only:
                comparison.race(arguments.turns)
                comparison.print_results(evaluation)
                comparison.print_ratios()
            if "best" in arguments.only:
                comparison.print_best(evaluation)
            if "steadiness" in arguments.only:
                comparison.print_steadiness(evaluation)
        if "ncnn" in arguments.only:
            python("-c", EXPORT_YOLO, HERE, yolo := Path(name, "yolo.onnx"), *calibration)
            print_detector(yolo, calibration, YOLO_SIZE, arguments.turns)


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    gpu = python(
        "-c", "import torch; torch.cuda.is_available() and print(torch.cuda.get_device_name())"
    )
    print(f"## Machine\n\n{describe_machine(gpu)}", flush=True)
    if {"ncnn", "best", "steadiness"} & {*arguments.only}:
        compare_quantizers(arguments)
    if "memory" in arguments.only:
        print("Large inputs...", file=sys.stderr)
        tables = python(HERE / "large_inputs.py", *split_photos(arguments.photos)[0])
        print(f"\n## Memory on large inputs\n\n{tables}", flush=True)
    if "detectors" in arguments.only:
        print("Detectors...", file=sys.stderr)
        tables = python(HERE / "detectors.py", *filter(None, [arguments.detection]))
        print(f"\n## Detectors\n\n{tables}", flush=True)
    if "encoders" in arguments.only:
        print("Transformers...", file=sys.stderr)
        print(f"\n## Transformers\n{python(HERE / 'encoders.py', arguments.photos)}", flush=True)
    for script, title in SCRIPTS.items():
        for device in ("cpu", "cuda")[: 1 + bool(gpu)] if script in arguments.only else ():
            print(f"{title} on {device}...", file=sys.stderr)
            photos = [arguments.photos] * (script == "pytorch_path")
            tables = python(HERE / f"{script}.py", *photos, "--device", device)
            print(f"\n## {title}, on {device}\n\n{tables}", flush=True)


if __name__ == "__main__":
    main()
