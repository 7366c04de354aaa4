"""Twelve trained models with no option but the preprocessing, against their float models in fp16.

usage: python benchmarks/phones.py SHARED [--keep FOLDER] [--only PART...] [--tables NAME...]
           [--target NAME] [--ncnn-tools FOLDER]

SHARED has photos/, detection/ and zoo/. The classifiers come from timm, and YOLO11n is trained here
on drawn shapes. Work is counted instructions over those of pnnx's model, or of the given .param.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import counting
import detectors
import emulators
import peers
import scoring
import shapes
import truths
from quant_export_ncnn import Report, quantize, run, verify
from quantizers import header, row
from scoring import Array

IMAGENET = {"resize": peers.RESIZE, "crop": peers.CROP, "mean": peers.MEAN, "std": peers.STD}
NANODET = {"bgr": True, "mean": (103.53, 116.28, 123.675), "std": (57.375, 57.12, 58.395)}
RAW_BGR = {"bgr": True, "mean": 0, "std": 1}
CLASSIFIERS = {
    "MobileNetV3-Small": "mobilenetv3_small_100.lamb_in1k",
    "MobileNetV3-Large": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ResNet-18": "resnet18.a1_in1k",
}
PHONES = "armv8.2", "armv8.6"
TABLES = "phones", "x86", "peers", "elsewhere"


class Case(NamedTuple):
    """A model, its photos and its preprocessing, and what a user would measure of it.

    Attributes:
        photos: Those to calibrate on, and those to score on.
    """

    name: str
    model: Callable[[], Path]
    photos: Callable[[], tuple[list[Path], list[Path]]]
    options: dict[str, Any]
    truth: Callable[[truths.Results, truths.Results], float]
    unit: str


def timm_onnx(name: str, path: Path, dynamo: bool = True) -> Path:
    import timm
    import torch

    if not path.exists():
        model, example = (
            timm.create_model(name, pretrained=True).eval(),
            torch.zeros(1, 3, 224, 224),
        )
        with contextlib.redirect_stdout(sys.stderr):
            torch.onnx.export(
                model, (example,), path, dynamo=dynamo, external_data=False, verbose=False
            )
    return path


def _trained_yolo(work: Path) -> Path:
    if not (path := work / "yolo11n.onnx").exists():
        data = shapes.write_dataset(work / "shapes", "detect", detectors.SIZE, 800, 8)
        trained = shapes.train("detect", data, detectors.SIZE, 12, work, None).with_suffix(".pt")
        model = shapes.ultralytics(work)(trained)
        with contextlib.redirect_stdout(sys.stderr):
            shutil.copy(model.export(format="onnx", imgsz=320, simplify=False), path)
    return path


def _drawn_scenes(work: Path) -> tuple[list[Path], list[Path]]:
    """Four pictures each, of the size that YOLO11n was trained on."""
    side, paths = detectors.SIZE, [work / "scenes" / f"{i}.png" for i in range(150)]
    paths[0].parent.mkdir(exist_ok=True)
    for index, path in enumerate(paths):
        scene = Image.new("RGB", (2 * side, 2 * side))
        for part in range(4):
            picture = shapes.draw(10_000 + 4 * index + part, side)[0].resize((side, side))
            scene.paste(picture, (part % 2 * side, part // 2 * side))
        scene.save(path)
    return paths[:100], paths[100:]


def _split(folder: Path) -> tuple[list[Path], list[Path]]:
    if (folder / "calibration").is_dir():
        seen, unseen = (sorted((folder / x).iterdir()) for x in ("calibration", "evaluation"))
        return seen, unseen
    every = sorted(folder.iterdir())
    return [x for x in every if x not in every[::3]], every[::3]


def cases(shared: Path, work: Path) -> Iterator[Case]:
    for name, known_as in CLASSIFIERS.items():
        model = partial(timm_onnx, known_as, work / f"{name}.onnx")
        photos = partial(_split, shared / "photos")
        yield Case(name, model, photos, IMAGENET, truths.top1_agreement, "% top-1 agreement")

    def stored(name: str, file: str, options: dict[str, Any], *measure: Any) -> Case:
        folder = shared / ("zoo/faces" if "facemesh" in file else "detection")
        return Case(name, lambda: shared / file, partial(_split, folder), options, *measure)

    def boxes(decode: truths.Decode, least: float) -> tuple[Any, str]:
        return truths.boxes_kept(decode, least), "% of boxes kept"

    def fastestdet(outputs: truths.Outputs) -> Array:
        return detectors.decode_fastestdet({name: x[None] for name, x in outputs.items()})

    unit = {"std": 255}
    yield stored(
        "Selfie segmenter", "zoo/mp_selfie.onnx", unit, truths.foreground_iou, "% mask IoU"
    )
    yield stored("YuNet", "zoo/yunet_320.onnx", RAW_BGR, *boxes(truths.yunet, 0.6))
    nanodet = NANODET | {"shape": (1, 3, 320, 320)}
    yield stored("NanoDet-m", "zoo/nanodet_m.param", nanodet, *boxes(truths.nanodet, 0.4))
    yolox = RAW_BGR | {"shape": (1, 3, 416, 416)}
    yield stored("YOLOX-nano", "zoo/yolox_nano.param", yolox, *boxes(truths.yolox, 0.3))
    points = truths.landmarks_in_place, "% of points in place"
    yield stored("Face mesh", "zoo/mp_facemesh.onnx", unit, *points)
    yield stored("SAFMN++", "zoo/safmnpp_x4.onnx", unit, truths.psnr, " dB PSNR")
    fastest = unit | {"bgr": True}
    yield stored("FastestDet", "detection/fastestdet.onnx", fastest, *boxes(fastestdet, 0.65))
    yolo = partial(_trained_yolo, work), partial(_drawn_scenes, work)
    yield Case("YOLO11n at 320", *yolo, {}, *boxes(truths.yolo, 0.25))


def written(case: Case, out: Path, **options: Any) -> tuple[Report, float]:
    """The report, and the seconds that `quantize` took. A kept folder is not written again."""
    if not (seconds := out.with_name(f"{out.name}.seconds")).exists():
        model, (seen, _), start = case.model(), case.photos(), time.perf_counter()
        quantize(model, seen, out, **case.options, **options)
        seconds.write_text(str(time.perf_counter() - start))
    return json.loads((out / "report.json").read_bytes()), float(seconds.read_text())


def _peer(case: Case, report: Report, work: Path) -> Path | None:
    """pnnx's float model or the given one. None if stock ncnn cannot load pnnx's."""
    model, folder = case.model(), work / f"{case.name}-peer"
    if not folder.exists() and model.suffix == ".onnx":
        peers.with_pnnx(model, {"": np.zeros(report["inputs"][0]["shape"], "f")}, folder)  # type: ignore[arg-type]
    elif not folder.exists():
        folder.mkdir()
        shutil.copy(model.with_suffix(".bin"), folder / "m.ncnn.bin")
        lines = model.read_text().splitlines()
        # The custom layer of ncnn's example moves the same values as this one.
        lines = [f"Reorg {x[11:]} 0=2" if x.startswith("YoloV5Focus") else x for x in lines]
        (folder / "m.ncnn.param").write_text("\n".join(lines) + "\n")
    import ncnn

    return None if ncnn.Net().load_param(str(param := folder / "m.ncnn.param")) else param


def _feed(report: Report) -> dict[str, Array]:
    [entry] = report["inputs"]
    x = np.random.default_rng(0).uniform(*entry["range"], entry["shape"][1:])  # type: ignore[call-overload]
    return {entry["ncnn_name"]: x.astype("f")}


def counted(target: str, param: Path, report: Report) -> float:
    kept = param.with_suffix(f".{target}")
    if not kept.exists() or kept.stat().st_mtime < param.stat().st_mtime:
        outputs = [x["ncnn_name"] for x in report["outputs"]]
        kept.write_text(str(counting.work(target, param, _feed(report), outputs).sum()))
    return float(kept.read_text())


def _scores(case: Case, out: Path) -> tuple[float, float]:
    """The SQNR of the worst output and the user's measure, on the unseen photos."""
    unseen = case.photos()[1]
    expected, actual = (
        [{k: x[0] if len(x) == 1 else x for k, x in outputs.items()} for outputs in results]
        for results in (run(out, unseen, use_float=True), run(out, unseen))
    )
    by_output = (
        truths.sqnr(*([{name: x[name]} for x in some] for some in (expected, actual)))
        for name in expected[0]
    )
    return min(by_output), case.truth(expected, actual)


def print_phones(chosen: list[Case], work: Path, target: str) -> None:
    cpus = PHONES if target == "phone" else [target]
    header(
        *("Model", "Float, in millions", *(f"Work on `{x}`" for x in cpus), "Size", "SQNR"),
        *("On unseen photos", "Verdict", "Seconds"),
    )
    ratios = []
    for case in chosen:
        out = work / (case.name if target == "phone" else f"{case.name}-{target}")
        report, seconds = written(case, out, target=target)
        peer = _peer(case, report, work) or out / "float.param"
        floats = [counted(cpu, peer, report) for cpu in cpus]
        ours = [counted(cpu, out / "model.param", report) for cpu in cpus]
        ratios.append(np.divide(ours, floats))
        size = (out / "model.bin").stat().st_size / report["size"]["float_bytes"]
        sqnr, figure = _scores(case, out)
        row(
            *(case.name, f"{floats[0] / 1e6:.1f}", *(f"{x:.2f}" for x in (*ratios[-1], size))),
            *(f"{sqnr:.1f} dB", f"{figure:.1f}{case.unit}", report["verdict"], f"{seconds:.0f}"),
        )
    means = (f"{statistics.geometric_mean(x):.2f}" for x in np.transpose(ratios))
    row("Geometric mean", "", *means, *[""] * 5)


def print_x86(chosen: list[Case], work: Path) -> None:
    header("Model", "Speed over float", "Size", "On unseen photos", "Verdict")
    for case in chosen:
        report, _ = written(case, out := work / f"{case.name}-x86", target="x86")
        [(blob, x)], outputs = _feed(report).items(), [y["ncnn_name"] for y in report["outputs"]]
        params = _peer(case, report, work) or out / "float.param", out / "model.param"
        floats, ours = (scoring.in_ncnn(param, 1, blob, outputs) for param in params)
        row(
            *(case.name, f"{scoring.speedup(floats, ours, x[None]):.2f}"),
            f"{report['size']['int8_bytes'] / report['size']['float_bytes']:.2f}",
            *(f"{_scores(case, out)[1]:.1f}{case.unit}", report["verdict"]),
        )


def _by_ncnns_tools(tools: Path, method: str, param: Path, listing: Path) -> Path:
    if not (made := param.with_name(f"{method}.param")).exists():
        floats, table = (param, param.with_suffix(".bin")), made.with_suffix(".table")
        options = f"method={method}", "type=1", f"shape=[{peers.CROP},{peers.CROP},3]", "thread=1"
        for command in (
            [tools / "ncnn2table", *floats, listing, table, *options],
            [tools / "ncnn2int8", *floats, made, made.with_suffix(".bin"), table],
        ):
            subprocess.run([*map(str, command)], capture_output=True, check=True)
    return made


def print_peers(chosen: list[Case], work: Path, tools: Path | None) -> None:
    """NNCF's model is for OpenVINO, so it has no work in ncnn."""
    header("Model", "Quantizer", "Top-1 agreement", "SQNR", "Work on an A76")
    for case in (x for x in chosen if x.name in CLASSIFIERS):
        (seen, unseen), (report, _) = case.photos(), written(case, out := work / case.name)
        floats = _peer(case, report, work) or out / "float.param"
        for index, photo in enumerate(seen):
            np.save(work / f"{index}.npy", peers.load_photo(photo)[0])
        (listing := work / "list.txt").write_text(
            "".join(f"{work / str(index)}.npy\n" for index in range(len(seen)))
        )
        made = {"Ours": out / "model.param", "NNCF": floats.with_name("nncf.xml")}
        for method in ("kl", "aciq") if tools else ():
            made[f"ncnn2table, `{method}`"] = _by_ncnns_tools(
                tools or work, method, floats, listing
            )
        if not made["NNCF"].exists():
            with contextlib.redirect_stdout(sys.stderr):
                peers.with_nncf(str(case.model()), seen, str(made["NNCF"]))
        samples = [*map(peers.load_photo, unseen)]
        expected = scoring.logits(scoring.in_onnxruntime(case.model()), samples)
        for name, path in made.items():
            model = scoring.in_openvino(path) if name == "NNCF" else scoring.in_ncnn(path)
            sqnr, agreement = scoring.accuracy(expected, scoring.logits(model, samples))
            counts = [counted(PHONES[0], x, report) for x in (path, floats) if name != "NNCF"]
            ratio = f"{counts[0] / counts[1]:.2f}" if counts else ""
            row(case.name, name, f"{agreement:.1f}%", f"{sqnr:.1f} dB", ratio)


def print_elsewhere(chosen: list[Case], work: Path) -> None:
    """The worst part's SQNR in the oldest release that each model needs, and on Vulkan."""
    header("Model", "Needs", "Here", "That release on x86", "On an A76", "Vulkan")
    for case in chosen:
        report, _ = written(case, work / case.name)
        release, found = report["needs_ncnn"]["release"], []
        with tempfile.TemporaryDirectory() as name:
            out = shutil.copytree(work / case.name, name, dirs_exist_ok=True)
            for target in ("x86", PHONES[0], "vulkan"):
                on_gpu = target == "vulkan"
                on = emulators.command(target, emulators.CURRENT if on_gpu else release)
                found.append(verify(out, case.photos()[1][:2], on, vulkan=on_gpu, timeout=900))
        cells = (f"{x['sqnr_db']:.1f} dB{'' if x['matches'] else ', differs'}" for x in found)
        row(case.name, str(release), f"{found[0]['here_sqnr_db']:.1f} dB", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="to go on from what is there")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="parts of names")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--target", choices=emulators.CPUS, default="phone", help="for `phones`")
    parser.add_argument("--ncnn-tools", type=Path, metavar="FOLDER", help="with ncnn2table")
    given = parser.parse_args()
    tables: dict[str, Callable[[list[Case], Path], None]] = {
        "phones": partial(print_phones, target=given.target),
        "x86": print_x86,
        "peers": partial(print_peers, tools=given.ncnn_tools),
        "elsewhere": print_elsewhere,
    }
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        (work := (given.keep or Path(name)).resolve()).mkdir(exist_ok=True)
        chosen = [x for x in cases(given.shared, work) if any(y in x.name for y in given.only)]
        for table in given.tables:
            tables[table](chosen, work)


if __name__ == "__main__":
    main()
