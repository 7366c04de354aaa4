"""States are fed back: in calibration, in the measurement and in `run`."""

import numpy as np
import pytest

import quant_export_ncnn
from quant_export_ncnn import QuantizeError, run
from toys import Toy, in_onnx, noise, quantize, sqnr

FRAMES = noise(256, 8)


@pytest.fixture
def recurrent(path):
    """Its state grows far beyond what one step from zero gives, and its errors build up."""
    toy = Toy((1, 8))
    turn = np.linalg.qr(noise(8, 8))[0] * 0.99
    new = toy.op("Add", toy.op("Gemm", toy.input("s", (1, 8)), turn), toy.x, name="next")
    return toy.save(path, toy.linear(new, 8, 4, name="y"), new)


def truth(model, frames):
    state, found = np.zeros((1, 8), "f"), []
    for frame in frames:
        y, state = in_onnx(model, frame[None], state)
        found.append(y)
    return found


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (FRAMES, {}),
        ({"x": FRAMES, "s": FRAMES * 0}, {}),
        ({"x": FRAMES, "s": FRAMES * (np.arange(256) > 0)[:, None]}, {"state": "s=next:0"}),
    ],
    ids=["left out", "always zero", "named"],
)
def test_the_report_has_the_error_of_the_closed_loop(recurrent, out, data, options):
    report, later = quantize(recurrent, data, out, **options), noise(96, 8, seed=5)
    assert (report["inputs"][1]["state_from"], report["inputs"][1]["range"][1] > 10) == (
        "next:0",
        True,
    )
    assert (report["verification"]["closed_loop"], report["verification"]["samples"]) == (True, 64)
    expected, shipped = truth(recurrent, later), [x["y:0"] for x in run(out, later)]
    assert sqnr(expected, [x["y:0"] for x in run(out, later, use_float=True)]) > 35
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(sqnr(expected, shipped), abs=4)
    one_step = quantize(recurrent, {"x": FRAMES, "s": noise(256, 8, seed=3) * 7}, out)
    assert one_step["outputs"][0]["sqnr_db"] > report["outputs"][0]["sqnr_db"] + 8
    assert not one_step["verification"]["closed_loop"]


@pytest.mark.parametrize("eval_data", [None, noise(128, 8, seed=7)], ids=["held out", "given"])
def test_a_budget_is_met_in_the_closed_loop(recurrent, out, eval_data):
    """One step in int8 has well over 30 dB."""
    report, later = quantize(recurrent, FRAMES, out, min_sqnr=30, eval_data=eval_data), FRAMES[::-1]
    assert [x["met"] for x in report["budget"]] == [True]
    assert sqnr(truth(recurrent, later), [x["y:0"] for x in run(out, later)]) > 30


def test_with_no_option_the_error_does_not_build_up(path, out):
    toy, frames = Toy((1, 128)), noise(256, 128)
    turn = np.linalg.qr(noise(128, 128))[0] * 0.999
    new = toy.op("Add", toy.op("Gemm", toy.input("s", (1, 128)), turn), toy.x, name="next")
    toy.save(path, toy.linear(new, 128, 4, name="y"), new)
    report = quant_export_ncnn.quantize(path, frames, out)
    assert (report["verdict"], report["outputs"][0]["sqnr_db"] > 30) == ("good", True)
    _, written, all_int8 = (x["sqnr_db"] for x in report["comparison"]["models"])
    assert written == pytest.approx(report["outputs"][0]["sqnr_db"], abs=1)
    assert all_int8 < 25  # One step has 33 dB.


def test_each_file_is_a_sequence_of_its_own(recurrent, out, tmp_path):
    (folder := tmp_path / "clips").mkdir()
    for name in "ab":
        np.save(folder / f"{name}.npy", FRAMES[:40])
    quantize(recurrent, folder, out, eval_data=FRAMES[:10])
    found = [x["y:0"] for x in run(out, folder)]
    np.testing.assert_array_equal(found[:40], found[40:])


def test_a_state_that_never_varies_is_never_good(recurrent, out, tmp_path, command):
    quantize(recurrent, FRAMES, first := tmp_path / "first")
    np.savez(data := tmp_path / "zeros.npz", in0=FRAMES, in1=FRAMES * 0)
    arguments = "quantize", first / "float.param", "--data", data, "--out", out, "--effort=fast"
    summary = command(*arguments)[1]
    assert "good" not in summary.partition("Verdict")[2]
    assert summary.partition("Next")[2].splitlines()[0].endswith(" --state in1=out1")
    assert "in a closed loop" in command(*arguments, "--state", "in1=out1")[1]


@pytest.mark.parametrize(
    ("state", "message"),
    [("s", "needs IN=OUT"), ("s=y:0", r"'y:0' is \[1, 4\]"), (["s=next:0"] * 2, "twice")],
)
def test_a_wrong_state_is_explained(recurrent, out, state, message):
    with pytest.raises(QuantizeError, match=message):
        quantize(recurrent, FRAMES, out, state=state)
