"""Crashes, full disks and Ctrl-C: one clear message, and the earlier output whole."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quant_export_ncnn import QuantizeError
from quant_export_ncnn._runtime.child import Child
from quant_export_ncnn._support.output import publish
from toys import noise, quantize

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def snapshot(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def earlier(baseline, out):
    """An output folder that must come through the test untouched."""
    shutil.copytree(baseline, out)
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    yield out
    assert snapshot(out) == before


def start(model, data, out, scratch, prelude=""):
    scratch.mkdir()
    script = f"{prelude}\nfrom quant_export_ncnn._cli.main import main; main()"
    return subprocess.Popen(
        [sys.executable, "-c", script, "quantize", model, "--data", data, "--out", out],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
    )


def test_a_crash_of_ncnn_names_the_sample(classifier, samples, earlier, monkeypatch):
    begin = Child.ask

    def crash_on_the_sixth(child, program, doing, *arguments, **fields):
        if "data[5]" in doing:
            child.process.send_signal(signal.SIGSEGV)
            child.process.wait()
        return begin(child, program, doing, *arguments, **fields)

    monkeypatch.setattr(Child, "ask", crash_on_the_sixth)
    with pytest.raises(QuantizeError, match=r"ncnn crashed.* the float model on data\[5\]"):
        quantize(classifier, samples, earlier)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("stage", ["Converting", "Calibrating"])
def test_an_interruption_leaves_nothing_behind(classifier, earlier, tmp_path, number, stage):
    np.save(tmp_path / "data.npy", noise(5000, 3, 16, 16))
    # A test runner in the background has Ctrl-C ignored, and its children would inherit that.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with start(
        classifier, tmp_path / "data.npy", earlier, tmp_path / "scratch", prelude
    ) as process:
        next(line for line in process.stderr if line.startswith(stage))
        os.killpg(process.pid, number)
        rest = [line for line in process.stderr if not line.endswith("...\n")]
    assert process.returncode == 128 + number
    assert [line.partition(":")[0] for line in rest] == ["Interrupted"]
    assert not list((tmp_path / "scratch").glob("quant-ncnn-*"))


def test_no_room_for_temporary_files(classifier, samples, earlier, tmp_path):
    np.save(tmp_path / "data.npy", samples)
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    with start(
        classifier, tmp_path / "data.npy", earlier, tmp_path / "scratch", prelude
    ) as process:
        errors = process.stderr.read()
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert f"Error: Cannot write temporary files in {tmp_path / 'scratch'}" in errors


def failing(function, after, error):
    """Fails once, after `after` calls."""
    calls = []

    def wrapper(*arguments):
        calls.append(arguments)
        if len(calls) == after + 1:
            raise error
        return function(*arguments)

    return wrapper


def test_a_full_output_disk(classifier, earlier, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(os.fsync, 3, OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(QuantizeError, match=r"Cannot write to .*build: No space left"):
        quantize(classifier, noise(2, 3, 16, 16), earlier)


@pytest.fixture
def new_files(tmp_path):
    files = [tmp_path / name for name in ("model.param", "model.bin", "extra")]
    for file in files:
        file.write_text("new")
    return files


@pytest.mark.parametrize("after", range(5))
def test_a_failure_at_any_move_puts_the_old_files_back(earlier, new_files, monkeypatch, after):
    monkeypatch.setattr(Path, "replace", failing(Path.replace, after, PermissionError(13, "Busy")))
    with pytest.raises(QuantizeError, match="Busy"):
        publish({earlier / file.name: file for file in new_files})


def test_a_failure_removes_the_folders_made_for_it(tmp_path, new_files, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(os.fsync, 1, KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        publish({tmp_path / "a/b" / file.name: file for file in new_files})
    assert not (tmp_path / "a").exists()


def test_ctrl_c_among_the_moves_waits_until_all_are_done(baseline, out, new_files, monkeypatch):
    shutil.copytree(baseline, out)
    move = Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda *paths: (move(*paths), signal.raise_signal(signal.SIGINT))
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            publish({out / file.name: file for file in new_files})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert snapshot(out) == snapshot(baseline) | {file.name: b"new" for file in new_files}


def test_an_output_path_that_cannot_work_is_refused_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(QuantizeError, match="file is a file"):
        quantize("unread.onnx", [], tmp_path / "file/build")
    (tmp_path / "model.bin").mkdir()
    with pytest.raises(QuantizeError, match=r"model\.bin is a folder"):
        quantize("unread.onnx", [], tmp_path)


def test_onnx_runtime_is_told_to_send_no_telemetry(classifier, samples, out, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    settings, popen = [], subprocess.Popen

    def spy(*arguments, **options):
        settings.append(options["env"].get("ORT_DISABLE_TELEMETRY"))
        return popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", spy)
    quantize(classifier, samples, out)
    assert set(settings) == {"1"}
