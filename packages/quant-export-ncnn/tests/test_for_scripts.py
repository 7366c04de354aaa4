"""Exit codes, JSON and `Next`; and that no file of the user's is lost, and no secret leaks."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import toy_detector
from quant_export_ncnn import QuantizeError, verify
from toys import noise, numbers, photo_folder, quantize

RELEASES = Path(__file__).parents[3] / "tests-integration/releases"


def snapshot(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def tiles(tmp_path):
    return toy_detector.dataset(tmp_path / "private tiles", train=8, val=6)


def test_a_poor_model_is_kept_and_next_mends_it(path, out, command, tmp_path):
    np.save(data := tmp_path / "it's data.npy", noise(64, 16))
    arguments = (
        "quantize",
        numbers(path, outlier=1000),
        "--data",
        data,
        "--out",
        out,
        "--effort=fast",
        "--prefer=size",
    )
    code, summary, errors = command(*arguments)
    assert (code, (out / "model.bin").exists()) == (3, True)
    assert "Failed: the verdict is poor" in errors
    code, printed, _ = command(*arguments, "--require", "nothing", "--json")
    assert (code, json.loads(printed)) == (0, json.loads((out / "report.json").read_bytes()))
    if sys.platform != "win32":
        program, *words = shlex.split(summary.partition("Next")[2].splitlines()[0])
        flags = [word.partition("=")[0] for word in words if word.startswith("--")]
        assert sorted(flags) == ["--data", "--effort", "--out", "--prefer"]
        assert (program, command(*words)[0]) == ("quant-ncnn", 0)


def test_require_good_is_stricter(classifier, samples, out, command, tmp_path):
    np.save(data := tmp_path / "few.npy", samples)
    arguments = "quantize", classifier, "--data", data, "--out", out, "--effort=fast"
    assert [command(*arguments, *more)[0] for more in ((), ["--require=good"])] == [0, 3]


def test_a_budget_that_the_samples_cannot_resolve_is_not_met(path, tiles, out, command):
    arguments = toy_detector.model(path), "--data", tiles, "--out", out, "--effort=fast"
    code, summary, _ = command(
        "quantize", *arguments, "--eval-data", tiles.parent / "images/val", "--max-drop=0.5"
    )
    assert (code, "That would take about" in summary) == (3, True)


def test_verify_with_more_data_updates_the_verdict(classifier, samples, out):
    assert quantize(classifier, samples, out, task="classify")["verdict"] == "fair"
    verify(out, np.repeat(samples, 9, 0), f'"{sys.executable}"')
    assert json.loads((out / "report.json").read_bytes())["verdict"] == "fair"  # The same data.
    np.save(more := out.with_name("more.npy"), noise(300, 3, 16, 16, seed=7))
    verify(out, more, f'"{sys.executable}"')
    report = json.loads((out / "report.json").read_bytes())
    assert (report["verdict"], report["verification"]["samples"]) == ("good", 300)
    assert '<h1 class="good">' in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["model.bin", "model.param", "quant-ncnn.toml", "report.json"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_file_of_the_users_is_not_written_over(classifier, samples, baseline, out, name, has_run):
    shutil.copytree(baseline, out) if has_run else out.mkdir()
    (out / name).write_text("mine")
    before = snapshot(out)
    with pytest.raises(QuantizeError, match="is not as an earlier run left it"):
        quantize(classifier, samples, out)
    assert snapshot(out) == before


@pytest.mark.parametrize("release", ["4adf2ee", "d2f6200"])
def test_the_folder_of_an_earlier_release_is_ours(classifier, samples, out, release):
    shutil.copytree(RELEASES / release / "folder", out)
    assert quantize(classifier, samples, out)["version"] == 2


def test_our_stale_files_go_and_the_users_stay(path, tiles, classifier, samples, tmp_path):
    quantize(toy_detector.model(path), tiles, out := tmp_path / "tiles_ncnn_model", pictures=True)
    assert {"metadata.yaml", "pictures.html", "float.bin"} <= {x.name for x in snapshot(out)}
    (out / "notes.txt").write_text("mine")
    written = quantize(classifier, samples, out)["files"]
    left = {x.relative_to(out).as_posix() for x in snapshot(out)}
    assert left == {*written, "report.json", "report.html", "notes.txt"}
    assert not left & {"metadata.yaml", "pictures.html", "float/float.bin"}


def test_a_folder_that_is_deployed_holds_nothing_private(path, tiles, tmp_path, command):
    (tiles.parent / "images/val/notes.docx").touch()
    on = f'"{sys.executable}" -X password=hunter2'
    out, model = tmp_path / "tiles_ncnn_model", toy_detector.model(path)
    assert (
        command("quantize", model, "--data", tiles, "--out", out, "--effort=fast", "--on", on)[0]
        == 0
    )
    verify(out, tiles.parent / "images/val", on, fp16=False)
    for secret in ("hunter2", tmp_path.name, "private tiles", "data:image"):
        assert [x.name for x, text in snapshot(out).items() if secret.encode() in text] == []
    again = "quantize", model, "--data", tiles, "--config", out / "quant-ncnn.toml"
    assert command(*again)[0] == 0


def test_a_cut_yolo_does_not_get_the_name_that_ultralytics_loads(path, tiles, tmp_path):
    with pytest.raises(QuantizeError, match="without _ncnn_model in its name"):
        quantize(toy_detector.model(path), tiles, tmp_path / "x_ncnn_model", outputs="scores")


def test_photos_need_their_range_and_an_old_config_had_one(classifier, out, tmp_path, command):
    photos = photo_folder(tmp_path / "photos")
    with pytest.raises(QuantizeError, match=r"--std 255 for 0\.\.1, or --std 1"):
        quantize(classifier, photos, out)
    quantize(classifier, photos, out, std=1)
    config = out / "quant-ncnn.toml"
    config.write_text(
        config.read_text().replace("version = 2", "version = 1").replace("std = 1", "")
    )
    assert "std 1,1,1" in command("quantize", "--config", config)[1]


def test_only_the_command_line_runs_a_decoder(path, tiles, out, tmp_path, command):
    (code := tmp_path / "own.py").write_text(
        "import numpy as np\n"
        "def boxes(outputs):\n"
        "    [[x]] = outputs.values()\n"
        "    corners = x[:2] - x[2:4] / 2, x[:2] + x[2:4] / 2\n"
        "    return np.vstack([*corners, x[4:].max(0), x[4:].argmax(0)]).T\n"
    )
    photo, decode = tiles.parent / "images/val/100.png", ("--decode", f"{code}:boxes")
    arguments = "quantize", toy_detector.model(path), "--data", tiles, "--out", out, "--effort=fast"
    assert "a decoder is given" in command(*arguments, *decode)[1]
    assert b"own.py" not in b"".join(snapshot(out).values())
    assert command("run", out, photo)[1].count(" at ") == 0
    drawn = command("run", out, photo, *decode, "--draw", picture := tmp_path / "boxes.png")
    assert (drawn[1].count(" at "), picture.exists()) == (3, True)
    assert "has no function 'other'" in command(*arguments, "--decode", f"{code}:other")[2]
    (config := tmp_path / "c.toml").write_text(f"decode = '{code}:boxes'")
    assert "a file may not run code" in command(*arguments, "--config", config)[2]
