"""Detectors: the boxes that int8 keeps, and mAP, by the stock runtimes and by Ultralytics.

usage: python benchmarks/detectors.py [FOLDER]

FOLDER has fastestdet.onnx, ultraface.onnx, calibration/, evaluation/ and evaluation.json. The YOLO
models are trained here, on drawn shapes.
"""

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnxruntime
import torch
from PIL import Image
from torchvision import ops

import shapes
from quant_export_ncnn import Report, quantize
from quantizers import header, row
from scoring import Array

SIZE = 160
# Photos to train on, and epochs. The others start from the detector's weights.
TRAINING = {"detect": (800, 12), "segment": (400, 5), "pose": (400, 5), "classify": (400, 5)}
THEIR_MEASURES = {
    "detect": "metrics/mAP50-95(B)",
    "segment": "metrics/mAP50-95(M)",
    "pose": "metrics/mAP50-95(P)",
    "classify": "metrics/accuracy_top1",
}


def decode_fastestdet(outputs: Mapping[str, Array]) -> Array:
    [[cells]] = outputs.values()
    rows, columns = np.indices(cells.shape[1:])
    centres = (np.stack([columns, rows]) + np.tanh(cells[1:3])) / len(rows)
    halves = 0.5 / (1 + np.exp(-cells[3:5]))
    scores = cells[0] ** 0.6 * cells[5:].max(0) ** 0.4
    return np.stack(
        [*centres - halves, *centres + halves, scores, cells[5:].argmax(0)], -1
    ).reshape(-1, 6)


def decode_ultraface(outputs: Mapping[str, Array]) -> Array:
    scores = outputs["scores"].reshape(-1, 2)[:, 1]
    return np.column_stack([outputs["boxes"].reshape(-1, 4), scores, np.zeros_like(scores)])


# The decoder for scoring, and the options. The thresholds are those of the models' own demos.
DETECTORS: dict[str, tuple[Callable[[Mapping[str, Array]], Array], dict[str, Any]]] = {
    "FastestDet": (decode_fastestdet, {"bgr": True, "mean": 0, "std": 255, "min_score": 0.65}),
    "UltraFace": (decode_ultraface, {"mean": 127, "std": 128, "min_score": 0.7}),
}


def boxes_kept(name: str, model: Path, out: Path, photos: Path) -> tuple[int, int]:
    """Of ONNX Runtime's, by the stock ncnn wheel and torchvision's suppression."""
    (decode, options), session = DETECTORS[name], onnxruntime.InferenceSession(model)
    [source], names, net = session.get_inputs(), [x.name for x in session.get_outputs()], ncnn.Net()
    net.load_param(str(out / "model.param"))
    net.load_model(str(out / "model.bin"))

    def boxes(outputs: list[Array]) -> torch.Tensor:
        rows = torch.from_numpy(decode(dict(zip(names, outputs, strict=True)))).float()
        rows = rows[rows[:, 4] > options["min_score"]]
        return rows[ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)]

    kept = total = 0
    for path in sorted(photos.iterdir()):
        image = (
            Image.open(path).convert("RGB").resize(source.shape[:1:-1], Image.Resampling.BILINEAR)
        )
        pixels = np.asarray(image, np.float32)[..., :: -1 if options.get("bgr") else 1]
        x = np.ascontiguousarray(((pixels - options["mean"]) / options["std"]).transpose(2, 0, 1))
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x).clone())
            actual = boxes(
                [np.array(extractor.extract(f"out{i}")[1])[None] for i in range(len(names))]
            )
        expected = boxes(session.run(None, {source.name: x[None]}))
        same = (ops.box_iou(expected[:, :4], actual[:, :4]) >= 0.5) & (
            expected[:, 5:] == actual[:, 5]
        )
        kept, total = kept + int(same.any(1).sum()), total + len(expected)
    return kept, total


def int8_share(report: Report) -> float:
    layers = report["layers"]
    int8 = sum(x["weights"] for x in layers if x["precision"] == "int8")
    return int8 / sum(x["weights"] for x in layers)


def _measure(report: Report, name: str) -> Any:
    assert report["task"]
    return next((x for x in report["task"]["measures"] if x["name"].endswith(name)), None)


def _drop(measure: Any) -> str:
    if not measure or measure["float_value"] is None:
        return ""
    interval = f"{measure['low']:.1f} to {measure['high']:.1f}"
    return f"{measure['float_value']:.1f}, {measure['value']:.1f}; drop {interval}"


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


def quantize_detector(name: str, folder: Path, out: Path, **changes: Any) -> Report:
    options = {"data": folder / "calibration", "eval_data": folder / "evaluation"}
    if name == "FastestDet":  # UltraFace's layout is built in, and COCO has no faces.
        options |= {"decode": decode_fastestdet, "labels": folder / "evaluation.json"}  # type: ignore[dict-item]
    arguments: Any = options | DETECTORS[name][1] | changes
    return quantize(folder / f"{name.lower()}.onnx", out=out, **arguments)


def trained_detectors(folder: Path, work: Path) -> None:
    header("Model", "Effort", "Weights in int8", "Boxes kept", "Reported", "Verdict", "mAP50-95")
    for name in DETECTORS:
        for effort in ("fast", "default", "best"):
            report = quantize_detector(name, folder, work, effort=effort)
            kept, total = boxes_kept(
                name, folder / f"{name.lower()}.onnx", work, folder / "evaluation"
            )
            row(
                *(name, f"`{effort}`", f"{int8_share(report):.1%}"),
                f"{kept} of {total}, {kept / total:.1%}",
                f"{_measure(report, 'boxes kept')['value']:.1f}%",
                *(report["verdict"], _drop(_measure(report, "mAP50-95"))),
            )


def by_ultralytics(task: str, model: Path, data: Path, size: int, work: Path) -> float:
    results = shapes.ultralytics(work)(model, task=task).val(
        data=str(data), imgsz=size, batch=1, plots=False, project=work, workers=0
    )
    return 100 * float(results.results_dict[THEIR_MEASURES[task]])


def yolo_models(work: Path) -> None:
    header(
        "YOLO11n", "Weights in int8", "Their float", "Their int8", "Ours", "Boxes kept", "Verdict"
    )
    start = None
    for task, (count, epochs) in TRAINING.items():
        data = shapes.write_dataset(work / f"{task}-data", task, SIZE, count, 200)
        model = shapes.train(task, data, SIZE, epochs, work, start)
        start, out = start or model.with_suffix(".pt"), work / f"{task}_int8_ncnn_model"
        print_yolo(task, model, data, out)


def print_yolo(task: str, model: Path, data: Path, out: Path) -> None:
    report = quantize(model, data, out)
    assert report["task"]
    theirs = (f"{by_ultralytics(task, x, data, SIZE, out.parent):.1f}" for x in (model, out))
    kept = _measure(report, "boxes kept")
    row(
        *(task, f"{int8_share(report):.1%}", *theirs, _drop(report["task"]["measures"][0])),
        *(f"{kept['value']:.1f}%" if kept else "", report["verdict"]),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as temporary:
        for given in sys.argv[1:]:
            trained_detectors(Path(given), Path(temporary))
        yolo_models(Path(temporary))
