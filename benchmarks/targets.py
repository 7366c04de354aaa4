"""Real models on each target: counted instructions on ARM, and transformers' speed on this CPU.

usage: python benchmarks/targets.py PHOTOS [--model NAME=FILE.onnx] [--detection FOLDER]
"""

import argparse
import contextlib
import json
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image

import counting
import detectors
import peers
import scoring
import shapes
from quant_export_ncnn import Report, quantize, run
from quantizers import header, row
from run import split_photos

Sample = dict[str, np.ndarray]
IMAGENET = {"resize": 256, "crop": 224, "mean": peers.MEAN, "std": peers.STD}
ARM = ["armv8.2", "armv8.6", "armv8", "armv7"]
TOKENS = 128


class Model(NamedTuple):
    """`quantize` takes the folder to write, and any more options."""

    name: str
    quantize: Callable[..., Report]


def _timm(name: str, path: Path, dynamo: bool = True) -> Path:
    import timm

    if not path.exists():
        model, example = (
            timm.create_model(name, pretrained=True).eval(),
            (torch.zeros(1, 3, 224, 224),),
        )
        torch.onnx.export(model, example, path, dynamo=dynamo, external_data=False, verbose=False)
    return path


def random_yolo(path: Path, photos: list[Path], size: int) -> Path:
    """The work does not depend on the weights, so they are random, with BatchNorm fitted."""
    if not path.exists():
        torch.manual_seed(0)
        model = shapes.ultralytics(path.parent)("yolo11n.yaml")
        for layer in (
            x for x in model.model.train().modules() if isinstance(x, torch.nn.BatchNorm2d)
        ):
            layer.momentum = 1.0
        pixels = np.array([Image.open(x).convert("RGB").resize((size, size)) for x in photos[:8]])
        with torch.no_grad(), contextlib.chdir(path.parent):
            model.model(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
            Path(model.export(format="onnx", imgsz=size, simplify=False)).rename(path)
    return path


def networks(arguments: argparse.Namespace, photos: list[Path], work: Path) -> Iterator[Model]:
    classifiers = {"ResNet-18": _timm("resnet18.a1_in1k", work / "resnet18.onnx")}
    for name, path in (classifiers | dict(x.split("=", 1) for x in arguments.model)).items():
        yield Model(name, partial(quantize, path, photos, **IMAGENET))  # type: ignore[arg-type]
    if arguments.detection:
        yield Model(
            "FastestDet", partial(detectors.quantize_detector, "FastestDet", arguments.detection)
        )
    yolo = random_yolo(work / "yolo.onnx", photos, 320)
    yield Model("YOLO11n at 320", partial(quantize, yolo, photos))


def _written(model: Model, out: Path, **options: Any) -> Report:
    if not (out / "report.json").exists():
        model.quantize(out, **options)
    return json.loads((out / "report.json").read_bytes())  # type: ignore[no-any-return]


def counted(target: str, param: Path, report: Report) -> float:
    if not (kept := param.with_suffix(f".{target}")).exists():
        [entry], outputs = report["inputs"], [x["ncnn_name"] for x in report["outputs"]]
        x = np.random.default_rng(0).uniform(*entry["range"], entry["shape"][1:])  # type: ignore[call-overload]
        kept.write_text(str(counting.work(target, param, {"in0": x.astype("f")}, outputs).sum()))
    return float(kept.read_text())


def print_arm(models: list[Model], targets: list[str], work: Path) -> None:
    header(
        "Model",
        "Options",
        "Counted on",
        "Float",
        "int8",
        "Over float",
        "Estimate of float, int8",
        "Size",
        "SQNR",
    )
    for model in models:
        default = work / f"{model.name}-cpu"
        for target in ("cpu", *targets):
            out, on = work / f"{model.name}-{target}", targets[0] if target == "cpu" else target
            report = _written(
                model, out, target=target, prefer="size" if target == "cpu" else "speed"
            )
            work_of = [
                counted(on, x, report) for x in (default / "float.param", out / "model.param")
            ]
            estimate, size = report["estimates"][on], report["size"]
            errors = np.divide([estimate["float_work"], estimate["int8_work"]], work_of) - 1
            row(
                model.name,
                "" if target == "cpu" else f"`--target {target} --prefer speed`",
                on,
                *(f"{x / 1e6:.0f} M" for x in work_of),
                f"{work_of[1] / work_of[0]:.2f}",
                ", ".join(f"{x:+.0%}" for x in errors),
                f"{size['int8_bytes'] / size['float_bytes']:.2f}",
                f"{min(x['sqnr_db'] for x in report['outputs']):.1f} dB",
            )


def _sentences(count: int) -> list[Sample]:
    """Random words of the vocabulary, each sample with all its tokens in use."""
    chance, ones = random.Random(0), np.ones((1, TOKENS), np.int64)
    rows = ([101, *chance.choices(range(2000, 12000), k=TOKENS - 2), 102] for _ in range(count))
    return [
        {"input_ids": np.array([x]), "attention_mask": ones, "token_type_ids": 0 * ones}
        for x in rows
    ]


def _in_ncnn(param: Path, report: Report, sample: Sample) -> scoring.Model:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    if net.load_param(str(param)) or net.load_model(str(param.with_suffix(".bin"))):
        raise RuntimeError(f"ncnn cannot load {param}")
    feed = {
        x["ncnn_name"]: sample[x["onnx_name"]][0].astype(x["ncnn_dtype"]) for x in report["inputs"]
    }

    def forward(_: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            for blob, values in feed.items():
                extractor.input(blob, ncnn.Mat(values).clone())
            return np.array(extractor.extract("out0")[1])

    return forward


def print_transformers(calibration: list[Path], evaluation: list[Path], work: Path) -> None:
    from huggingface_hub import hf_hub_download

    header("Model", "Linear layers", "SQNR", "Speed over float.param", "Over pnnx's float")
    vit, text = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", _sentences(64)
    photos = [
        [{"x": peers.load_photo(x)} for x in some] for some in (calibration, evaluation[:100])
    ]
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for name, path, (seen, unseen) in (
        ("ViT-tiny", _timm(vit, work / "vit.onnx"), photos),
        (f"MiniLM, {TOKENS} tokens", minilm, [text[:48], text[48:]]),
    ):
        session = onnxruntime.InferenceSession(path)
        expected = np.stack([session.run(None, x)[0].ravel() for x in unseen])
        # pnnx converts the ViT only from torch's old exporter, and MiniLM is float.param as it is.
        peer = None
        if path != minilm:
            peer = peers.with_pnnx(_timm(vit, work / "old.onnx", False), seen[0], work / "pnnx")
        for form, release in (("Gemm, the default", None), ("1x1 convolutions", 20240820)):
            out = work / f"{name}-{release}"
            model, shape = (
                Model(name, partial(quantize, path, seen)),
                {k: x.shape for k, x in seen[0].items()},
            )
            report = _written(model, out, min_ncnn=release, shape=shape)
            actual = np.stack([next(iter(x.values())).ravel() for x in run(out, unseen)])
            params = out / "model.param", out / "float.param", peer or out / "float.param"
            int8, *floats = (_in_ncnn(x, report, seen[0]) for x in params)
            speeds = (f"{scoring.speedup(x, int8, actual):.2f}" for x in floats)
            row(name, form, f"{scoring.accuracy(expected, actual)[0]:.1f} dB", *speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", action="append", default=[], metavar="NAME=FILE.onnx")
    parser.add_argument("--detection", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--only", nargs="+", choices=[*ARM, "transformers"], default=[*ARM, "transformers"]
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="to go on from what is there")
    arguments = parser.parse_args()
    calibration, evaluation = split_photos(arguments.photos)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        (work := (arguments.keep or Path(name)).resolve()).mkdir(exist_ok=True)
        if targets := [x for x in arguments.only if x in ARM]:
            with contextlib.redirect_stdout(sys.stderr):
                models = list(networks(arguments, calibration, work))
            print_arm(models, targets, work)
        if "transformers" in arguments.only:
            print_transformers(calibration, evaluation, work)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    main()
