"""The command line, the report and `run`."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import quant_export_ncnn
from quant_export_ncnn import QuantizeError, run
from quant_export_ncnn._support.terminal import ProgressDisplay
from toys import classifier as make_classifier
from toys import contents, in_ncnn, in_onnx, noise, photo_folder, picture, quantize, sqnr

FILES = [
    "float.bin",
    "float.param",
    "model.bin",
    "model.param",
    "model.table",
    "quant-ncnn.toml",
    "report.html",
    "report.json",
]


def test_the_public_names():
    assert quant_export_ncnn.__all__ == [
        "QuantizeError",
        "QuantizeWarning",
        "Report",
        "bundle",
        "compare",
        "export",
        "get_table",
        "quantize",
        "run",
        "verify",
    ]


def test_help_imports_nothing_heavy():
    script = "from quant_export_ncnn._cli.main import main; main(['quantize', '--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "onnx", "ncnn", "numpy"}


def test_the_conversion_need_not_wait_for_torch():
    script = "import sys, quant_export_ncnn._pipeline.quantize; "
    script += "import quant_export_ncnn._frontends.onnx.frontend; "
    script += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_quantize_then_run(command, tmp_path, out):
    model = make_classifier(tmp_path / "m.onnx", names=("[red]stem\x1b[2J", "body", "head"))
    photos = photo_folder(tmp_path / "photos")
    options = ["--resize", 18, "--crop", 16, "--mean", "120, 110,100", "--std", 50, "--bgr"]
    code, summary, progress = command(
        "quantize", model, "--data", photos, "--out", out, *options, "--keep-float", "head"
    )
    assert code == 0
    assert "Calibrating" in progress
    assert sorted(file.name for file in out.iterdir()) == FILES
    report = json.loads((out / "report.json").read_text())
    for fact in (
        f"SQNR {report['outputs'][0]['sqnr_db']:.1f} dB",
        "top-1 agreement",
        "that also chose the scales and the search steps: too few to hold any out",
        "BGR, short side 18, crop to 16x16",
        "of float)",
        "on this CPU",
        " of 3 in int8",
        r"[red]stem\x1b[2J",
        "because it matches --keep-float head",
    ):
        assert fact in summary

    pixels = np.asarray(picture(0).resize((24, 18), Image.Resampling.BILINEAR), np.float32)
    tensor = ((pixels[1:17, 4:20, ::-1] - np.float32([120, 110, 100])) / 50).transpose(2, 0, 1)
    for flags, name in (([], "model.param"), (["--float"], "float.param")):
        code, printed, _ = command(
            "run", out, photos / "photo 0.png", "--save", tmp_path / "y.npz", *flags
        )
        expected = in_ncnn(out / name, tensor)
        assert code == 0
        assert f"head:0 [1, 10]  top {expected.argmax()}: " in printed
        with np.load(tmp_path / "y.npz") as saved:
            assert np.array_equal(saved["head:0"], expected[None, None])


def test_a_repeated_run_gives_the_same_bytes_but_for_the_timing(classifier, samples, baseline, out):
    report = quantize(classifier, samples, out)
    assert report == json.loads((out / "report.json").read_text())
    assert (report["format"], report["version"]) == ("quant-ncnn-report", 2)
    assert contents(out) == contents(baseline)
    before, after = (
        (f / "report.json").read_text().partition('"timing"')[0] for f in (baseline, out)
    )
    assert before == after


def test_the_reported_figures_are_those_of_the_written_files(classifier, samples, out):
    unseen = noise(70, 3, 16, 16, seed=5)
    report = quantize(classifier, samples, out, eval_data=iter(unseen))
    expected = np.concatenate([in_onnx(classifier, sample[None])[0] for sample in unseen])
    actual = np.stack([in_ncnn(out / "model.param", sample) for sample in unseen])
    (output,) = report["outputs"]
    assert output["sqnr_db"] == pytest.approx(sqnr(expected, actual), abs=0.1)
    assert output["agreement_percent"] == pytest.approx(
        100 * np.mean(expected.argmax(1) == actual.argmax(1))
    )
    assert (report["verification"]["samples"], report["verification"]["used_in_calibration"]) == (
        70,
        False,
    )
    assert report["size"]["int8_bytes"] == (out / "model.bin").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mean", "a,b"], "--mean needs numbers"),
        (["--crop", "2.5"], "--crop needs whole numbers"),
        (["--shape", "1,3,16,16", "--shape", "x=1,3,16,16"], "Each --shape must name"),
        (["--shape", "x=1x3x8x8"], "does not fit"),
        (["--eval-data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_bad_option_is_one_line_and_exit_code_1(
    command, classifier, samples, tmp_path, out, options, message
):
    np.save(tmp_path / "data.npy", samples)
    code, printed, errors = command(
        "quantize", classifier, "--data", tmp_path, "--out", out, *options
    )
    assert (code, printed) == (1, "")
    assert errors.splitlines()[-1].startswith("Error: ")
    assert message in errors.splitlines()[-1]


def test_a_warning_reaches_the_terminal(command, classifier, tmp_path, out):
    photos = photo_folder(tmp_path / "photos")
    code, _, errors = command(
        "quantize", classifier, "--data", photos, "--out", out, "--mean", "0.485,0.456,0.406"
    )
    assert code == 0
    assert errors.count("Warning: --mean 0.485,0.456,0.406 looks like the 0..1 scale") == 1


def test_run_takes_arrays_and_refuses_photos_without_a_recipe(baseline, samples):
    results = run(baseline, samples[:2])
    assert np.array_equal(results[1]["head:0"][0], in_ncnn(baseline / "model.param", samples[1]))
    with pytest.raises(QuantizeError, match="calibrated on arrays"):
        run(baseline, picture(0))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("report.json", None, "There is no .*report.json"),
        ("report.json", lambda b: b[:200], "Cannot read .*report.json"),
        ("report.json", lambda b: b"[]", "Cannot read"),
        ("report.json", lambda b: b.replace(b'"inputs"', b'"x"'), "it lacks .inputs"),
        ("report.json", lambda b: b.replace(b'"in0"', b"null"), "ncnn_name cannot be None"),
        ("report.json", lambda b: b.replace(b'"in0"', b'"data"'), "the blob 'data'"),
        ("report.json", lambda b: b.replace(b'"version": 2', b'"version": 3'), "Upgrade"),
        ("model.bin", None, r"model\.bin: No such file"),
        ("model.bin", lambda b: b[:-8], "damaged: the .bin ends within"),
        ("model.param", lambda b: b[:300], "damaged"),
    ],
)
def test_run_names_a_damaged_file(baseline, samples, out, name, damage, message):
    file = shutil.copytree(baseline, out) / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(QuantizeError, match=message):
        run(out, samples)


def test_run_takes_files_that_windows_has_saved(baseline, samples, out):
    for name in ("report.json", "model.param"):
        file = shutil.copytree(baseline, out, dirs_exist_ok=True) / name
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        assert np.array_equal(run(out, samples)[0]["head:0"], run(baseline, samples)[0]["head:0"])


def test_a_terminal_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setattr("rich.console.monotonic", lambda: now[0])
    now, display = [0], ProgressDisplay()
    display.stage("Trying")
    for now[0] in display.over(range(0, 100, 10)):
        if now[0] == 40:
            break
    display.close()
    assert re.search(r"4/10.*01:00 left", capsys.readouterr().err)
