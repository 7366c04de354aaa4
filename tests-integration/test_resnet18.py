"""The pretrained ResNet-18: the demo, and the figures on real photos."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from phones import timm_onnx
from real_data import SHARED, needs_photos

ROOT = Path(__file__).resolve().parent.parent
PREPROCESSING = [
    *("--target", "cpu", "--prefer", "size", "--require", "nothing"),
    *("--resize", "256", "--crop", "224"),
    *("--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375"),
]


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def quantize(model, data, out, effort="fast"):
    """Through the installed command. Returns the peak memory of all its processes, in MiB."""
    command = [Path(sys.executable).with_name("quant-ncnn"), "quantize", model, *PREPROCESSING]
    measured = python(
        ROOT / "benchmarks/peak_memory.py",
        *command,
        "--data",
        data,
        "--out",
        out,
        "--effort",
        effort,
    )
    return json.loads(measured)["peak_mib"]


def stated(row):
    """The benchmarks' figure for ResNet-18 with every layer in int8."""
    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    return float(re.search(rf"(?m)^\| `{row}` \| ([\d.]+) dB", page)[1])


def judge(model, out):
    return json.loads(python(SHARED / "judge.py", model, out / "model.param", out / "model.bin"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return timm_onnx("resnet18.a1_in1k", tmp_path_factory.mktemp("model") / "resnet18.onnx")


@pytest.fixture(scope="module")
def on_100_photos(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("100")
    return out, quantize(model, SHARED / "photos/calibration", out)


def test_the_demo_prints_predictions_size_and_speed_and_no_warning(tmp_path):
    printed = python(ROOT / "examples/resnet18.py", tmp_path)
    assert json.loads((tmp_path / "report.json").read_bytes())["warnings"] == []
    assert re.search(r"coffee.png +espresso +espresso", printed)
    assert re.search(r"size +46.7 MB +11.[78] MB", printed)
    assert re.search(r"time, one thread +[\d.]+ ms +[\d.]+ ms", printed)


@needs_photos
@pytest.mark.long
def test_the_independent_judge_finds_the_stated_figure_with_every_layer_int8(model, tmp_path):
    out = tmp_path
    assert quantize(model, SHARED / "photos/calibration", out, "default") < 4096
    scores = judge(model, out)
    assert scores["sqnr_db"] >= stated("--effort default") - 1
    assert scores["int8_share"] == 1
    assert scores["size_ratio"] <= 0.28
    report = json.loads((out / "report.json").read_text())
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(
        scores["sqnr_db"], abs=3
    )  # From 12 photos.
    assert all(layer["onnx_weights"] for layer in report["layers"])


@needs_photos
@pytest.mark.long
def test_ten_times_the_photos_need_no_more_memory_and_give_the_same_bytes(
    model, on_100_photos, tmp_path
):
    photos = sorted((SHARED / "photos/calibration").iterdir(), reverse=True)
    (tmp_path / "list.txt").write_text("\n".join(map(str, photos * 10)))
    out, peak = on_100_photos
    ceiling = 1536 + 400 * (len(os.sched_getaffinity(0)) - 2)  # Each core holds the model.
    assert peak < ceiling
    assert judge(model, out)["sqnr_db"] >= stated("--effort fast") - 1
    # Keeping the 900 further samples would take 517 MiB. Runs differ by a few dozen.
    assert quantize(model, tmp_path / "list.txt", tmp_path) < min(peak + 150, ceiling)
    for name in ("model.param", "model.bin", "model.table", "float.param", "float.bin"):
        assert (tmp_path / name).read_bytes() == (out / name).read_bytes()


@needs_photos
@pytest.mark.long
def test_ppq_gives_the_stated_figure_and_its_table_the_same_model(model, tmp_path):
    command = [Path(sys.executable).with_name("quant-ncnn"), "quantize", model, "--out"]
    first, again = tmp_path / "first", tmp_path / "again"
    data = ["--data", SHARED / "photos/calibration", *PREPROCESSING]
    subprocess.run([*command, first, *data, "--engine", "ppq"], check=True)
    subprocess.run([*command, again, "--table", first / "model.table"], check=True)
    files = [first / "model.param", first / "model.bin"]
    scores = judge(model, first)
    assert scores["sqnr_db"] >= stated("--engine ppq") - 1
    assert scores["int8_share"] == 1
    assert [(again / file.name).read_bytes() for file in files] == [x.read_bytes() for x in files]
