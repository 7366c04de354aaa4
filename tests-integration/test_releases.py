"""What users stored with a release still opens, and what they wrote against it still runs."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import quant_dbr
import stored
from quant_calib_runner import calibrate, compute_amax, disable_calibration, load_stats
from quant_export_ncnn import quantize, run
from quant_export_ncnn._cli.commands import app
from quant_export_ncnn._cli.main import main
from shipping import ALL_INT8

RELEASES = sorted((Path(__file__).parent / "releases").iterdir())
SINCE_THE_SEARCH = [folder for folder in RELEASES if (folder / "searched.pt").exists()]
X = stored.batches()[0]
NEW_DEFAULTS = {"target": "phone", "prefer": "balanced"}  # CHANGELOG.md has the upgrade step.


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def assert_result(release, name, actual):
    expected = np.load(release / "results.npz")[name]
    # Another CPU adds floats in another order, and a flipped rounding is a step in 127.
    tolerance = np.abs(expected).max() / 500
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, atol=tolerance, rtol=0)


def test_an_output_folder_runs_with_its_preprocessing(release):
    [outputs] = run(release / "folder", stored.photo(0))
    assert_result(release, "folder", outputs.popitem()[1])


def keys(value, path=""):
    if isinstance(value, dict):
        return {x for key, item in value.items() for x in keys(item, f"{path}.{key}")} | {path}
    items = value if isinstance(value, list) else ()
    return {x for item in items for x in keys(item, path)} | {path}


def test_its_float_model_and_table_build_again_and_the_report_keeps_its_keys(release, tmp_path):
    folder, photos = release / "folder", [stored.photo(index) for index in range(6)]
    build = functools.partial(quantize, folder / "float.param", photos, tmp_path, mean=128, std=64)
    before = json.loads((folder / "report.json").read_text())
    del before["packages"]  # Its keys are data: the packages that the run used.
    del before["ncnn_calls"]  # CHANGELOG.md has the upgrade step.
    assert keys(before) <= keys(build(min_sqnr=10, task="classify", **ALL_INT8))
    again = build(table=folder / "model.table")
    assert {layer["precision"] for layer in again["layers"]} == {"int8"}
    assert again["outputs"][0]["sqnr_db"] > 30


def test_saved_statistics_give_their_scales(release):
    load_stats(layer := stored.calibrated_layer(), release / "statistics.safetensors")
    compute_amax(layer)
    disable_calibration(layer)
    assert_result(release, "statistics", layer(X))


def test_a_checkpoint_resumes(release, tmp_path):
    path, seen = shutil.copy(release / "checkpoint.safetensors", tmp_path), []
    layer = stored.calibrated_layer()
    calibrate(layer, stored.batches(), checkpoint=path, callback=seen.append)
    assert [progress.batches for progress in seen] == [4, 5, 6]
    assert_result(release, "statistics", layer(X))


def test_a_converted_model_loads(release):
    model = quant_dbr.load(stored.Net().eval(), release / "converted.safetensors")
    assert_result(release, "converted", model(X))


def converted_otherwise():
    model = stored.prepared(stored.Net(), "max")
    calibrate(model, [3 * X])
    return quant_dbr.convert(model)


BLANK = {
    "quantizer": stored.quantizer,
    "folding_layer": stored.folding_layer,
    "prepared": lambda: stored.prepared(stored.Net(), "max"),
    "converted": converted_otherwise,
}


@pytest.mark.parametrize("name", BLANK)
def test_a_state_dict_loads_strictly(release, name):
    module = BLANK[name]().eval()
    module.load_state_dict(torch.load(release / f"{name}.pt"))
    assert_result(release, name, module(X))


@pytest.mark.parametrize("release", SINCE_THE_SEARCH, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["searched", "weight_only"])
def test_what_a_search_fitted_loads_prepared_and_converted(release, name):
    options = {"activation_bits": None} if name == "weight_only" else {}
    prepared = stored.prepared_deep_net(**options)
    prepared.load_state_dict(torch.load(release / f"{name}.pt"))
    assert_result(release, name, prepared(X))
    converted = quant_dbr.load(stored.deep_net(), release / f"{name}.safetensors")
    assert_result(release, f"{name}_converted", converted(X))


@pytest.fixture(params=SINCE_THE_SEARCH, ids=lambda folder: folder.name)
def project(request, tmp_path):
    return shutil.copytree(request.param / "project", tmp_path / "project")


def float_nodes(folder):
    layers = json.loads((folder / "report.json").read_text())["layers"]
    return [layer["onnx_nodes"] for layer in layers if layer["precision"] == "float"]


def test_a_config_keeps_the_same_layers_float_however_often_it_is_run(project):
    config = project / "kept/quant-ncnn.toml"
    expected, text = float_nodes(config.parent), config.read_bytes()
    assert len(expected) == 3
    for _ in range(2):  # The second run finds the report of the first.
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", "--config", str(config)])
        assert float_nodes(config.parent) == expected
    assert config.read_bytes() == text


def test_a_table_builds_the_same_weights_from_the_onnx_file(project):
    table, out = project / "whole/model.table", project / "again"
    quantize(project / "net.onnx", project / "samples.npy", out, table=table)
    assert (out / "model.bin").read_bytes() == (project / "whole/model.bin").read_bytes()


def _with_new_default(parameter):
    name = parameter.split()[1].partition("=")[0]
    return f"KEYWORD_ONLY {name}={NEW_DEFAULTS[name]!r}" if name in NEW_DEFAULTS else parameter


def test_every_call_still_binds_as_it_did(release):
    now = stored.signatures()
    for name, before in json.loads((release / "surface.json").read_text())["signatures"].items():
        if name == "quant_export_ncnn.quantize":
            before = [_with_new_default(x) for x in before]
        assert set(before) <= set(now[name]), name
        by_position = [x for x in before if x.startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        added = set(now[name]) - set(before)
        assert [x for x in added if "=" not in x and not x.startswith("VAR")] == [], name


def test_every_option_still_means_what_it_did(release):
    before, now = json.loads((release / "surface.json").read_text())["options"], stored.options(app)
    for name, option in before.items():
        assert set(option["choices"]) <= set(now[name]["choices"]) or not now[name]["choices"], name
        assert now[name]["required"] <= option["required"], name
        option["default"] = NEW_DEFAULTS.get(name.removeprefix("quantize --"), option["default"])
        for key in ("default", "flag", "multiple"):
            assert now[name][key] == option[key], name
    commands = {name.split()[0] for name in before}
    added = [name for name in now.keys() - before.keys() if name.split()[0] in commands]
    assert [name for name in added if now[name]["required"]] == []
