"""Detectors are judged by their boxes, and Ultralytics' models need no options."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import yaml
from PIL import Image

import quant_export_ncnn
import toy_detector
import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, compare
from quant_export_ncnn._report.text import summarize
from toy_detector import measures
from toys import Toy, quantize

PHOTOS = {"letterbox": True, "std": 255}
# In a process of its own, since importing it patches Pillow and torch.
_ULTRALYTICS = """
import json, sys
from ultralytics import YOLO
from ultralytics.utils import SETTINGS
SETTINGS.update({"sync": False})
found = {}
for folder, data, photo in json.loads(sys.argv[1]):
    [result] = YOLO(folder).predict(photo)
    scores = YOLO(folder).val(data=data, imgsz=64, batch=1, plots=False, workers=0).results_dict
    found[folder] = [result.summary(), {key: float(value) for key, value in scores.items()}]
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy_detector.dataset(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For each task: its dataset, its output folder and its report."""
    found = {}
    for task in ("detect", "segment", "pose"):
        folder = tmp_path_factory.mktemp(task)
        data, out = toy_detector.dataset(folder, task), folder / f"{task}_int8_ncnn_model"
        model = toy_detector.model(folder / "m.onnx", task)
        found[task] = data, out, quant_export_ncnn.quantize(model, data, out)
    return found


@pytest.mark.parametrize(
    ("task", "leading", "shape"),
    [
        ("detect", "mAP50-95", "boxes kept"),
        ("segment", "mask mAP50-95", "mask IoU"),
        ("pose", "pose mAP50-95", "keypoint similarity"),
    ],
)
def test_the_metadata_and_the_dataset_say_everything(task, leading, shape, built):
    report = built[task][2]
    assert (report["task"]["name"], report["verdict"]) == (task, "good")
    assert report["task"]["boxes"] == {"kept": 120, "lost": 0, "added": 0}
    first = report["task"]["measures"][0]
    assert first["name"] == leading
    assert min(first["float_value"], first["value"], measures(report)[shape]["value"]) > 95
    assert report["verification"]["used_for"] == []
    lines = summarize(report)
    assert lines[0] == ("Task", f"{task}, assumed because the model's metadata says so")
    assert lines[1][1].startswith(leading)


def test_ultralytics_runs_the_folders_and_agrees_with_the_report(built, tmp_path):
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # Or it would fetch that.
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    jobs = [
        [str(out), str(x), str(x.parent / "images/val/100.png")] for x, out, _ in built.values()
    ]
    arguments = [sys.executable, "-c", _ULTRALYTICS, json.dumps(jobs)]
    subprocess.run(arguments, cwd=tmp_path, env=os.environ | offline, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    tiles = sorted((toy_detector.NAMES[k], x, y) for k, x, y in toy_detector.scene(100)[1])
    for letter, (_, out, report) in zip("BMP", built.values(), strict=True):
        boxes, scores = found[str(out)]
        corners = ((x["name"], x["box"]["x1"], x["box"]["y1"]) for x in boxes)
        assert sorted((name, round(x / 8) * 8, round(y / 8) * 8) for name, x, y in corners) == tiles
        theirs = 100 * scores[f"metrics/mAP50-95({letter})"]
        if letter != "M":  # They draw an outline's own pixels too, which tiles of 4 x 4 show.
            assert report["task"]["measures"][0]["value"] == pytest.approx(theirs, abs=0.05)


def test_an_exported_folder_works_as_the_model(built, out, tmp_path):
    data, made, report = built["detect"]
    (theirs := tmp_path / "yolo_ncnn_model").mkdir()
    for end in ("param", "bin"):
        shutil.copy(made / "float" / f"float.{end}", theirs / f"model.ncnn.{end}")
    shutil.copy(made / "metadata.yaml", theirs)
    again = quantize(theirs, data, out)
    assert again["task"]["boxes"] == report["task"]["boxes"]
    assert yaml.safe_load((out / "metadata.yaml").read_text())["names"] == {0: "red", 1: "green"}
    with pytest.raises(QuantizeError, match=r"model\.ncnn\.param in place of the int8 model"):
        quantize(theirs, data, theirs)
    compared = compare(theirs / "model.ncnn.param", out / "model.param", data, tmp_path / "page")
    assert compared["task"]["measures"] == again["task"]["measures"]


def test_all_forms_of_labels_give_one_result(data, path, out):
    root, model = data.parent, toy_detector.model(path)
    given = {"data": root / "images/train", "eval_data": root / "images/val", "out": out}
    expected = quantize(model, data, out)["task"]["measures"]
    for labels in ("val.json", "labels/val", "labels"):
        report = quantize(model, labels=root / labels, **given)
        assert report["task"]["measures"] == expected


def test_the_layout_is_recognised_without_metadata(data, path, out):
    report = quantize(toy_detector.model(path, metadata=False), data, out, **PHOTOS)
    assert report["task"]["assumed"] == "the output has YOLO's layout"
    assert measures(report)["mAP50"]["float_value"] == 100


def floats(report):
    return [x["onnx_nodes"][0] for x in report["layers"] if x["precision"] == "float"]


@pytest.mark.filterwarnings("ignore:.*probably not usable")
def test_ruined_scores_cannot_hide_behind_good_boxes(data, path, out):
    model = toy_detector.model(path, outlier=2000)
    report = quantize(model, data, out, method="max", keep_float="stem")
    assert report["outputs"][0]["sqnr_db"] > 30
    assert (floats(report), report["verdict"]) == (["stem"], "poor")
    assert report["task"]["boxes"]["kept"] == 0
    ranked = [x for x in report["layers"] if x["effect_sqnr_db"] is not None]
    assert min(ranked, key=lambda x: x["effect_sqnr_db"])["onnx_nodes"] == ["scores"]


@pytest.mark.parametrize("budget", [{"min_sqnr": 10}, {"max_drop": 1}])
def test_a_budget_repairs_them(budget, data, path, out):
    report = quantize(toy_detector.model(path, outlier=2000), data, out, method="max", **budget)
    assert floats(report) == ["scores"]
    assert report["task"]["boxes"]["lost"] == 0


def test_unlike_calibration_photos_earn_no_good_verdict_and_meet_no_budget(path, out, tmp_path):
    data, model = toy_detector.dataset(tmp_path, brightness=0.2), toy_detector.model(path)
    with pytest.warns(QuantizeWarning) as said:
        report = quant_export_ncnn.quantize(model, data, out, prefer="size")
    assert any("goes well beyond the calibrated ranges" in str(x.message) for x in said)
    assert report["task"]["boxes"]["lost"] >= 12
    assert report["verdict"] == "poor"
    with warnings.catch_warnings(action="ignore"):
        report = quant_export_ncnn.quantize(model, data, out, prefer="size", min_sqnr=-50)
    assert report["task"]["boxes"]["lost"] == 0
    assert floats(report)


def two_outputs(path):
    """Corners in shares of the input, and a softmax whose first class is the background."""
    toy = Toy((1, 3, 64, 64))
    cells = toy.op("AveragePool", toy.x, kernel_shape=[16, 16], strides=[16, 16])
    corners = np.indices((4, 4))[::-1] / 4
    moves = toy.conv(cells, 3, 4, 1, weight=toy.random(4, 3, 1, 1) / 1000, bias=None)
    boxes = toy.op("Add", moves, np.concatenate([corners, corners + 0.25])[None])
    weight = np.array([[0.0, 0, 0], [10, -10, 0], [-10, 10, 0]]).reshape(3, 3, 1, 1)
    logits = toy.conv(cells, 3, 3, 1, weight=weight, bias=np.array([4.0, 0, 0]))
    boxes, logits = (
        toy.op("Transpose", toy.op("Reshape", x, [1, -1, 16]), perm=[0, 2, 1])
        for x in (boxes, logits)
    )
    return toy.save(path, toy.op("Softmax", logits, axis=2), boxes)


def test_separate_boxes_and_scores_are_decoded(data, path, out):
    report = quantize(two_outputs(path), data, out, **PHOTOS)
    assert "holds boxes and" in report["task"]["assumed"]
    assert report["task"]["boxes"] == {"kept": 120, "lost": 0, "added": 0}
    assert measures(report)["mAP50-95"]["float_value"] > 99


def test_a_decoder_covers_any_other_layout(data, path, out):
    def decode(outputs):
        scores, boxes = (x[0] for x in outputs.values())
        return np.column_stack([boxes, scores[:, 1], np.zeros(16)])

    reds = sum(kind == 0 for seed in range(100, 140) for kind, *_ in toy_detector.scene(seed)[1])
    report = quantize(two_outputs(path), data, out, decode=decode, **PHOTOS)
    assert report["task"]["boxes"]["kept"] == reds
    assert measures(report)["mAP50"]["value"] == 50
    assert "in Python or as code: decode" in (out / "quant-ncnn.toml").read_text()
    with pytest.raises(QuantizeError, match=r"decode must return a row .* got \(3, 4\)"):
        quantize(path, data, out, decode=lambda _: np.ones((3, 4)), **PHOTOS)


def test_samples_without_objects_prove_nothing(path, out):
    model, blank = toy_detector.model(path), np.abs(toys.noise(8, 3, 64, 64)) / 20
    report = quantize(model, blank, out, eval_data=blank[::-1] / 2)
    assert report["verdict"] == "not judged"
    assert "finds nothing" in dict(summarize(report))["Verdict"]
    with pytest.raises(QuantizeError, match="--max-drop has nothing to go by"):
        quantize(model, blank, out, max_drop=1)


def test_run_lists_and_draws_the_boxes(built, command, tmp_path):
    data, out, _ = built["detect"]
    photo = data.parent / "images/val/100.png"
    status, printed, _ = command("run", out, photo, "--draw", tmp_path / "both.png")
    rows = [line.replace(",", "").split() for line in printed.splitlines() if " at " in line]
    found = sorted((x[0], round(int(x[3]) / 8) * 8, round(int(x[4]) / 8) * 8) for x in rows)
    assert status == 0
    assert found == sorted((toy_detector.NAMES[k], x, y) for k, x, y in toy_detector.scene(100)[1])
    width, height = Image.open(tmp_path / "both.png").size
    assert width > 1.5 * height
    before = photo.read_bytes()
    assert command("run", out, photo, "--draw", photo)[0] == 1
    assert photo.read_bytes() == before


def test_the_page_shows_results_and_keeps_names_as_text(path, out, tmp_path):
    data = toy_detector.dataset(tmp_path, val=1)
    (tmp_path / "images/val/100.png").rename(tmp_path / "images/val/a&b 'c'.png")
    with pytest.warns(QuantizeWarning, match="There are no labels for val in"):
        quantize(toy_detector.model(path), data, out)
    assert "data:image" not in (out / "report.html").read_text(encoding="utf-8")
    page = (out / "pictures.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/') == 1
    assert "a&amp;b" in page
    assert "a&b" not in page
