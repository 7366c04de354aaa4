"""What fp16 would ruin computes in float32, as emulated phones show, and nothing else does."""

import numpy as np
import pytest
from onnx import TensorProto

from quant_export_ncnn import verify
from toys import Toy, noise, quantize

COUNT = 12


def over_rows(toy, x, width=16):
    return toy.op("MatMul", x, toy.random(8, width).T)


def large_values():
    toy = Toy((1, 8, 8, 8))
    y = toy.op("Sqrt", toy.op("Abs", toy.op("Mul", toy.conv(toy.x, 8, 8), 3e4)))
    return toy, toy.conv(y, 8, 8), noise(COUNT, 8, 8, 8) * 4


def one_loud_sample():
    toy, data = Toy((1, 6, 16)), noise(COUNT, 6, 16)
    data[7] *= 300
    energy = toy.op("ReduceSum", toy.op("Mul", toy.x, toy.x), [2])
    return toy, over_rows(toy, toy.op("Div", toy.x, toy.op("Sqrt", energy))), data


def large_product():
    toy = Toy((1, 6, 16))
    y = toy.op("MatMul", toy.x, toy.random(16, 16) * 200)
    return toy, over_rows(toy, toy.op("Mul", toy.op("Abs", y), 1e-4)), noise(COUNT, 6, 16) * 500


def small_input():
    toy = Toy((1, 8, 8, 8))
    y = toy.conv(toy.x, 8, 8, weight=toy.random(8, 8, 3, 3) * 1e6)
    return toy, toy.conv(y, 8, 8), noise(COUNT, 8, 8, 8) * 1e-6


def epsilon_on_a_later_silence():
    toy, data = Toy((1, 6, 16)), noise(COUNT, 6, 16)
    y = toy.op("Log", toy.op("Add", toy.op("Mul", toy.x, toy.x), 1e-9))
    return toy, over_rows(toy, y), data, data * (np.arange(16) > 5)


def angles_at_later_positions():
    toy = Toy((1, 6, 1), "position", TensorProto.INT64)
    angles = toy.op("Mul", toy.op("Cast", toy.x, to=TensorProto.FLOAT), 0.7 ** np.arange(16))
    places = np.random.default_rng(0).integers(0, 20, (COUNT, 6, 1))
    return toy, over_rows(toy, toy.op("Sin", angles)), places, places + 2500


def one_id_among_its_neighbours():
    toy = Toy((1, 6), "ids", TensorProto.INT64)
    is_word = toy.op("Cast", toy.op("Not", toy.op("Equal", toy.x, 50256)), to=TensorProto.FLOAT)
    y = toy.op("Mul", toy.op("Gather", noise(50260, 16), toy.x), toy.op("Unsqueeze", is_word, [2]))
    return toy, over_rows(toy, y), np.random.default_rng(0).integers(50252, 50260, (COUNT, 6))


CASES = [large_values, one_loud_sample, large_product, small_input, epsilon_on_a_later_silence]
CASES += [angles_at_later_positions, one_id_among_its_neighbours]


def check_on_phones(out, data, on_arm):
    for target in ("armv8.2", "armv8"):
        found = verify(out, data[4:8], on_arm(target))
        assert found["sqnr_db"] > min(found["here_sqnr_db"] - 3, 35)
        assert found["float_sqnr_db"] > 35


@pytest.mark.parametrize("case", CASES)
def test_a_phone_gives_what_this_machine_does(case, path, out, on_arm):
    toy, y, data, *later = case()
    assert quantize(toy.save(path, y), data, out, jobs=1)["float32_layers"]
    check_on_phones(out, (later or [data])[0], on_arm)


@pytest.mark.parametrize("in_float", [["first"], []])
def test_small_weights_on_raw_pixels_need_float32_unless_they_are_int8(path, out, on_arm, in_float):
    toy, data = Toy((1, 12, 24, 24)), noise(COUNT, 12, 24, 24) * 40 + 128
    y = toy.conv(toy.x, 12, 16, weight=toy.random(16, 12, 3, 3) * 2e-3, bias=None, name="first")
    toy.save(path, toy.conv(y, 16, 8, 1, bias=None))
    report = quantize(path, data, out, keep_float=in_float, jobs=1)
    assert list(report["float32_layers"]) == in_float
    check_on_phones(out, data, on_arm)


@pytest.mark.parametrize("padding", [{}, {"pads": None, "auto_pad": "SAME_UPPER"}])
@pytest.mark.parametrize("release", [20240102, 20261020])
def test_a_strided_depthwise_layer_is_right_at_every_width(path, out, on_arm, padding, release):
    for width in (4, 5, 14, 27, 28):
        toy, data = Toy((1, 8, 6, width)), noise(4, 8, 6, width)
        y = toy.conv(toy.x, 8, 8, group=8, strides=[2, 2], name="depthwise", **padding)
        quantize(toy.save(path, toy.conv(y, 8, 8, 1)), data, out, keep_float=["depthwise"], jobs=1)
        found = verify(out, data[:1], on_arm("armv8.2", release))
        assert found["sqnr_db"] > 33
        assert found["float_sqnr_db"] > 50


def test_an_ordinary_network_has_no_such_layer(classifier, samples, out):
    assert quantize(classifier, samples * 60 + 128, out)["float32_layers"] == {}


def test_a_mask_may_become_infinite(path, out):
    toy = Toy((1, 16, 16))
    masked = toy.op("Add", toy.x, np.triu(np.full((16, 16), -1e9, "f"), 1))
    toy.save(path, over_rows(toy, toy.op("Softmax", masked)))
    assert quantize(path, noise(COUNT, 16, 16), out)["float32_layers"] == {}


def test_the_summary_and_the_page_name_the_layers(path, out, command, tmp_path):
    toy, y, data = large_values()
    np.save(tmp_path / "data.npy", data)
    arguments = toy.save(path, y), "--data", tmp_path / "data.npy", "--out", out, "--effort=fast"
    assert "because values would overflow in fp16: " in command("quantize", *arguments)[1]
    assert "Values would overflow in fp16" in (out / "report.html").read_text(encoding="utf-8")
