"""Real detectors at the default effort, scored by the stock runtimes and by Ultralytics."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from real_data import SHARED

pytestmark = pytest.mark.long
BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
TRAINED = """
folder = Path(sys.argv[3])
report = detectors.quantize_detector(name, folder, work, **figures.ALL_INT8)
model = folder / f"{name.lower()}.onnx"
kept, total = detectors.boxes_kept(name, model, work, folder / "evaluation")
found = kept / total
"""
YOLO = """
count, epochs = detectors.TRAINING[name]
data = shapes.write_dataset(work / "data", name, detectors.SIZE, count, 200)
model, out = shapes.train(name, data, detectors.SIZE, epochs, work, None), work / "int8_ncnn_model"
report = detectors.quantize(model, data, out)
found = [detectors.by_ultralytics(name, x, data, detectors.SIZE, work) for x in (model, out)]
"""


def measured(script, *arguments):
    """In a process of its own, since Ultralytics patches Pillow and torch."""
    start = "import json, sys, detectors, figures, shapes; from pathlib import Path\n"
    start += "name, work = sys.argv[1], Path(sys.argv[2])"
    end = "print(json.dumps([found, detectors.int8_share(report), report]))"
    command = [sys.executable, "-c", start + script + end, *arguments]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.skipif(not (SHARED / "detection").is_dir(), reason="no ../shared/detection")
@pytest.mark.parametrize("name", ["FastestDet", "UltraFace"])
def test_the_report_counts_the_boxes_that_a_trained_detector_keeps(name, tmp_path):
    kept, share, report = measured(TRAINED, name, tmp_path, SHARED / "detection")
    boxes = report["task"]["boxes"]
    assert share >= 0.9
    assert kept >= 0.94  # Another CPU's rounding can move a few boxes across the threshold.
    assert boxes["kept"] / (boxes["kept"] + boxes["lost"]) == pytest.approx(kept, abs=0.015)


def test_a_trained_yolo_loses_under_a_point_by_its_own_validation(tmp_path):
    (of_float, of_int8), share, report = measured(YOLO, "detect", tmp_path)
    ours, at_half = report["task"]["measures"][:2]
    floats, written, _ = report["comparison"]["models"]
    assert (share > 0.5, written["bytes"] < 0.56 * floats["bytes"]) == (True, True)  # Of fp16.
    assert at_half["float_value"] > 80
    assert of_float - of_int8 <= 1
    assert [ours["float_value"], ours["value"]] == pytest.approx([of_float, of_int8], abs=0.5)
