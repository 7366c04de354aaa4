"""`nox -s bench` is run by hand, so this keeps its comparison of quantizers in working order."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from real_data import SHARED, needs_photos

RUN = [sys.executable, Path(__file__).parent.parent / "benchmarks/run.py"]


def test_a_folder_without_photos_is_refused(tmp_path):
    done = subprocess.run([*RUN, tmp_path], capture_output=True, text=True)
    assert (done.returncode, "at least 8 JPEG or PNG photos" in done.stderr) == (2, True)


@needs_photos
@pytest.mark.long
def test_every_quantizer_gets_its_row(tmp_path):
    for photo in sorted((SHARED / "photos/calibration").iterdir())[:16]:
        (tmp_path / photo.name).symlink_to(photo)
    options = ["--only", "ncnn", "--turns", "1"]
    printed = subprocess.run(
        [*RUN, tmp_path, *options], capture_output=True, text=True, check=True
    ).stdout
    has_nncf = bool(find_spec("nncf"))
    assert "8 photos to calibrate, 8 to score" in printed
    assert len(re.findall(r"\| \d+ s \| [\d,]+ MiB \|", printed)) == 5 + has_nncf
    assert len(re.findall(r"\| \d\d\.\d dB \|", printed)) == 4 + has_nncf
    assert "| YOLO11n at 640 |" in printed
