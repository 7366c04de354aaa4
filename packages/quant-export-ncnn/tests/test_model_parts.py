"""Models with a part that cannot convert: noise as an input, and the parts behind an obstacle."""

import shlex

import numpy as np
import pytest

from quant_export_ncnn import QuantizeError, run
from toys import Toy, contents, in_onnx, noise, photo_folder, quantize, sqnr


@pytest.fixture
def speech(path):
    """An encoder, noise, a choice of frames by the data, and a vocoder."""
    toy = Toy((1, 4, "length"))

    def conv(x, inputs, outputs, name):
        return toy.op("Conv", x, toy.random(outputs, inputs, 3), pads=[1, 1], name=name)

    x = conv(toy.x, 4, 16, "/encoder/Conv")
    x = toy.op("Add", x, toy.op("RandomNormalLike", x, name="noise"), name="noisy")
    loud = toy.op(
        "NonZero", toy.op("Greater", toy.op("ReduceMax", x, axes=[0, 1], keepdims=0), 0.0)
    )
    frames = toy.op("Gather", x, toy.op("Reshape", loud, [-1]), axis=2, name="frames")
    y = toy.op("Relu", conv(frames, 16, 32, "/vocoder/first/Conv"))
    return toy.save(path, toy.op("Tanh", conv(y, 32, 8, "/vocoder/last/Conv"), name="sound"))


def test_inspect_names_the_part_behind_the_obstacles_with_options_that_work(speech, out, command):
    lines = command("inspect", speech)[1].splitlines()
    index = next(i for i, x in enumerate(lines) if x.startswith("Part"))
    assert "'vocoder', with 92% of the weights" in lines[index]
    assert shlex.split(lines[index + 1]) == ["--inputs", "frames:0", "--outputs", "sound:0"]
    data = [noise(1, 4, 20 + n, seed=n) for n in range(8)]
    report = quantize(speech, iter(data), out, inputs="frames:0", outputs="sound:0")
    assert [x["shape"] for x in report["inputs"]] == [[1, 16, None]]
    assert report["outputs"][0]["sqnr_db"] > 25
    first = contents(out)["model.bin"]
    quantize(speech, data, out, inputs="frames:0", outputs="sound:0")
    assert contents(out)["model.bin"] == first


def test_noise_becomes_an_input(speech, out):
    data = noise(8, 4, 20)
    with pytest.raises(QuantizeError, match=r"draws random numbers\. With --inputs noise:0,"):
        quantize(speech, data, out)
    quantize(speech, data, out, inputs="noise:0", outputs="noisy:0")
    given = {"x": noise(1, 4, 9), "noise:0": np.zeros((1, 16, 9))}
    quiet, loud = run(out, [given, given | {"noise:0": np.ones((1, 16, 9))}], use_float=True)
    np.testing.assert_allclose(loud["noisy:0"] - quiet["noisy:0"], 1, atol=1e-5)


def test_photos_for_the_whole_model_calibrate_a_later_part(path, out, tmp_path):
    toy = Toy()
    features = toy.conv(toy.x, 3, 8, name="stem")
    toy.save(path, features, toy.conv(features, 8, 8, name="head"))
    photos = photo_folder(tmp_path / "photos")
    report = quantize(path, photos, out, inputs="stem:0", outputs="head:0", std=255)
    assert report["preprocessing"] is None
    features, expected = in_onnx(path, np.full((1, 3, 16, 16), 0.5, "f"))
    assert sqnr(expected, run(out, features)[0]["head:0"]) > 25
    with pytest.raises(
        QuantizeError, match=r"takes \[1, 8, 16, 16\].* whole model: .*\[1, 3, 16, 16\]"
    ):
        quantize(path, noise(4, 5, 16, 16), out, inputs="stem:0", outputs="head:0")
