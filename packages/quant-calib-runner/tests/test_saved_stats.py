"""Statistics on disk, and runs that resume."""

import json
import os

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open

from nets import Net, batches, scales, state
from quant_calib_runner import (
    CalibrationError,
    calibrate,
    collect_stats,
    compute_amax,
    disable_calibration,
    load_stats,
    save_stats,
)


@pytest.fixture
def saved(tmp_path):
    collect_stats(model := Net(), batches()[:2])
    save_stats(model, path := tmp_path / "stats.safetensors")
    return path


def calibrated():
    calibrate(model := Net(), batches())
    return model


def test_a_run_goes_on_from_saved_statistics(saved):
    load_stats(model := Net(), str(saved))
    calibrate(model, batches()[2:], reset=False)
    assert state(model) == state(calibrated())


def test_saved_statistics_serve_another_method_and_grid_without_data(saved):
    options = {"method": "kl", "activation_bits": 4, "weight_bits": 4}
    load_stats(model := Net(**options), saved)
    compute_amax(model)
    disable_calibration(model)
    model(batches()[0])  # The weights' quantizers take their ranges from the weights.
    assert scales(compute_amax(model)) == scales(calibrate(Net(**options), batches()[:2]).ranges)


def test_the_same_statistics_give_the_same_bytes(saved):
    load_stats(model := Net(), saved)
    save_stats(model, again := saved.parent / "new folder" / "again")
    assert again.read_bytes() == saved.read_bytes()


def test_a_file_of_version_1_opens(tmp_path):
    """Written out by hand, so that the format cannot drift with the code."""
    header = {"version": 1, "observers": {"0": "HistogramObserver"}}
    counts = torch.zeros(2, 12288, dtype=torch.int64)
    counts[0, -1], counts[1, -1 - 512] = 3, 1  # Three at the maximum, and one an octave below it.
    scalars = {f"0/{name}": torch.tensor(0) for name in ("zeros", "masked", "non_finite")}
    extremes = {"0/min_val": torch.tensor([-127.0]), "0/max_val": torch.tensor([254.0])}
    metadata = {"quant-calib-runner": json.dumps(header)}
    safetensors.torch.save_file({"0/counts": counts} | scalars | extremes, tmp_path / "f", metadata)
    loaded, collected = (torch.nn.Sequential(Net().first.input_q) for _ in range(2))
    load_stats(loaded, tmp_path / "f")
    collect_stats(collected, [torch.tensor([254.0, 254, -127, 254])])
    assert state(loaded[0].observer) == state(collected[0].observer)


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["quant-calib-runner"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    safetensors.torch.save_file(tensors, path, {"quant-calib-runner": json.dumps(header)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save(Net().state_dict(), path), "not written by save_stats"),
        (lambda path: safetensors.torch.save_file(Net().state_dict(), path), "not written by"),
        (lambda path: rewrite(path, lambda h, t: h.update(version=2)), "version 2.*Upgrade"),
        (lambda path: rewrite(path, lambda h, t: t.pop("last.input_q/counts")), "is damaged"),
        (lambda path: save_stats(Net(branch=True), path), "also has 'rare.input_q'"),
        (lambda path: save_stats(Net().first, path), "lacks 'first.input_q'"),
        (lambda path: save_stats(Net(method="max"), path), "another kind of observer"),
    ],
)
def test_a_wrong_file_is_named_and_changes_nothing(saved, spoil, message):
    spoil(saved)
    before = state(model := calibrated())
    with pytest.raises(CalibrationError, match=message) as caught:
        load_stats(model, saved)
    assert str(saved) in str(caught.value)
    assert state(model) == before


@given(share=st.floats(0, 0.01) | st.floats(0, 0.9999))
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_file_cut_off_anywhere_is_refused(saved, share):
    data = saved.read_bytes()
    (cut := saved.with_name("cut")).write_bytes(data[: int(len(data) * share)])
    with pytest.raises(CalibrationError, match="damaged"):
        load_stats(Net(), cut)


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CalibrationError, match=r"stats\.safetensors: No space left"):
        save_stats(calibrated(), saved)
    assert [file.read_bytes() for file in saved.parent.iterdir()] == [before]


def interrupted(path, where):
    """Stop in the fourth batch: while it is fetched, or halfway through the model."""
    model = Net()

    def stop(*_):
        raise KeyboardInterrupt

    def data():
        yield from batches()[:3]
        model.last.register_forward_pre_hook(stop) if where == "model" else stop()
        yield batches()[3]

    with pytest.raises(KeyboardInterrupt):
        calibrate(model, data(), checkpoint=path)


@pytest.mark.parametrize(("where", "interval"), [("data", 60), ("model", 0)])
def test_a_checkpoint_resumes_after_the_last_whole_batch(tmp_path, monkeypatch, where, interval):
    monkeypatch.setattr("quant_calib_runner._checkpoint._SECONDS_BETWEEN_SAVES", interval)
    interrupted(path := tmp_path / "run.safetensors", where)
    seen = []
    report = calibrate(model := Net(), batches(), checkpoint=path, callback=seen.append)
    assert [progress.batches for progress in seen] == [4, 5, 6]
    assert report.samples == 96
    assert state(model) == state(calibrated())
    assert not path.exists()


@pytest.mark.parametrize("data", [batches()[::-1], batches()[:2]], ids=["reordered", "shorter"])
def test_a_checkpoint_of_other_data_is_refused_and_kept(tmp_path, data):
    interrupted(path := tmp_path / "run.safetensors", "data")
    before = path.read_bytes()
    with pytest.raises(CalibrationError, match="does not begin with the 3 batches"):
        calibrate(Net(), data, checkpoint=path)
    assert path.read_bytes() == before


def test_a_checkpoint_never_takes_the_place_of_another_file(saved):
    before = saved.read_bytes()
    with pytest.raises(CalibrationError, match="is no checkpoint"):
        calibrate(Net(), batches(), checkpoint=saved)
    with pytest.raises(CalibrationError, match="Cannot write"):
        calibrate(Net(), batches(), checkpoint=saved / "below a file", callback=pytest.fail)
    assert saved.read_bytes() == before
