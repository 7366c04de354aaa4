"""`--config`, and the file with which each run can be repeated."""

import shutil

import pytest

import toys
from toys import contents, quantize


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    toys.photo_folder(folder / "photos")
    toys.classifier(folder / "model.onnx", (1, 3, "h", "w"))
    return folder


def test_the_written_file_repeats_a_run_after_the_project_has_moved(project, command, tmp_path):
    options = {"shape": (1, 3, 16, 16), "mean": (1, 2.5, 3), "bgr": True, "keep_float": ["he*"]}
    quantize(project / "model.onnx", project / "photos", project / "out", std=60, **options)
    moved = shutil.move(project, tmp_path / "moved")
    before, config = contents(moved / "out"), moved / "out" / "quant-ncnn.toml"
    text = config.read_text()
    (moved / "out" / "model.bin").unlink()
    assert command("quantize", "--config", config)[0] == 0
    assert (contents(moved / "out"), config.read_text()) == (before, text)
    status, _, said = command("quantize", "--config", config, "--std", "30")
    assert (status, config.read_text()) == (1, text)
    assert "would be written over" in said


def test_the_command_line_wins_over_a_typed_file(project, command, out):
    text = "model = 'model.onnx'\ndata = 'photos'\nout = 'unused'\neffort = 'fast'\nstd = 1\n"
    config = project / "typed.toml"
    config.write_text(
        text + "shape = '1,3,16,16'\nkeep_float = 'head'\n", "utf-8-sig", newline="\r\n"
    )
    assert command("quantize", "--config", config, "--std", "60", "--out", out)[0] == 0
    options = {"shape": (1, 3, 16, 16), "std": 60, "keep_float": "head"}
    options |= {"target": "phone", "prefer": "balanced"}
    quantize(project / "model.onnx", project / "photos", project / "direct", **options)
    assert contents(out) == contents(project / "direct")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("efort = 'fast'", "Did you mean 'effort'?"),
        ("effort = fast", "Cannot read the config"),
        ("effort = 'quick'", "cannot be 'quick'"),
        ("data = 3", "needs a path in quotes"),
        ("min-sqnr = 1\nmin_sqnr = 2", "twice"),
        ("version = 3", "Upgrade"),
        ("version = '2'", "without quotes"),
    ],
)
def test_a_faulty_file_names_the_cause(text, message, command, tmp_path):
    (config := tmp_path / "bad.toml").write_text(text)
    status, _, said = command("quantize", "--config", config)
    assert status == 1
    assert message in " ".join(said.split())
    assert "bad.toml" in said
