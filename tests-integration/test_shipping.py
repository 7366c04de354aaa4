"""What is simulated in PyTorch is what ncnn computes."""

import copy

import ncnn
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_dbr import convert, prepare, summary
from quant_export_ncnn import QuantizeError, export, quantize, run
from quant_observers import get_qconfig
from real_data import decibels, needs_photos, photos
from shipping import DEVICES, NCNN, WAYS, Small, simulated, stripes, trained

pytestmark = pytest.mark.filterwarnings("error::quant_export_ncnn.QuantizeWarning")


def shipped(folder, x):
    return np.concatenate([next(iter(outputs.values())) for outputs in run(folder, [x])])


def calibrated(model, x, config=NCNN, **rules):
    prepared = prepare(model.eval(), {"": config, **rules}, (x,))
    calibrate(prepared, [x], progress=False)
    return prepared


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", WAYS)
def test_a_trained_network_ships_as_it_was_simulated(way, device, tmp_path):
    model, images = trained(way, device).train(), stripes(64, 2)[0]
    before = copy.deepcopy(model.state_dict())
    report = export(model, (images[:8].to(device),), tmp_path)
    assert model.training
    assert all(torch.equal(before[name], x) for name, x in model.state_dict().items())
    layers = report["layers"]
    assert [x["precision"] for x in layers] == ["int8"] * 5
    for layer in layers:
        scale = model.get_submodule(layer["onnx_nodes"][0]).input_quantizer.scale
        assert layer["input_scale"] == (1 / scale).item()
    figure = decibels(simulated(model.eval(), images), shipped(tmp_path, images))
    print(f"{way}: {figure:.1f} dB")
    assert figure >= 45
    assert report["outputs"][0]["qdq_sqnr_db"] >= 45


def test_with_its_preprocessing_the_model_takes_photos(tmp_path):
    x = torch.rand(8, 3, 8, 8)
    model = prepare(nn.Sequential(nn.Conv2d(3, 4, 3)).eval(), {"": NCNN}, (x,))
    calibrate(model, [x], progress=False)
    export(model, x, tmp_path, photos={"std": 255, "bgr": True})
    pixels = (x[0].permute(1, 2, 0) * 255).byte()
    [found] = run(tmp_path, Image.fromarray(pixels.numpy()))[0].values()
    assert decibels(model(pixels.flip(2).permute(2, 0, 1)[None] / 255), found) > 45
    with pytest.raises(QuantizeError, match="no option 'size'"):
        export(model, x, tmp_path, photos={"size": 8})


@pytest.mark.parametrize("dynamo", [True, False])
def test_the_onnx_export_runs_in_onnx_runtime_and_needs_no_data(dynamo, tmp_path):
    model, images, path = trained("dbr", "cpu"), stripes(16, 2)[0], tmp_path / "model.onnx"
    torch.onnx.export(model, (images[:1],), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session, expected = onnxruntime.InferenceSession(path), simulated(model, images)
    outputs = [session.run(None, {"x": x.numpy()})[0] for x in images.split(1)]
    assert decibels(expected, np.concatenate(outputs)) >= 35  # Its optimizer rounds the biases.
    report = quantize(path, None, tmp_path)
    assert (report["calibration"], report["verification"]["data"]) == (None, "random inputs")
    assert decibels(expected, shipped(tmp_path, images)) >= 45


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(4, 8, 3, 2, 1), nn.ConvTranspose1d(8, 8, 4, 2, 1)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.lstm, self.weight = nn.LSTM(8, 6, batch_first=True), nn.Parameter(torch.randn(6, 5))

    def forward(self, x):
        x = self.up(self.down(x).relu()).transpose(1, 2)
        x = self.lstm(x + self.attention(x, x, x, need_weights=False)[0])[0] @ self.weight
        return x @ x.transpose(1, 2)


def decoder():
    norm = nn.BatchNorm2d(6)
    norm.weight.data = torch.tensor([0, -1.5, 1, 2, 1e-3, -0.2])
    up = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)
    return nn.Sequential(up, norm, nn.ReLU(), nn.ConvTranspose2d(6, 2, 3, (1, 2)))


@pytest.mark.parametrize(
    ("build", "shape", "floats", "bits"),
    [
        (Sequence, (4, 12), {"LSTM", "matmul", "scaled_dot_product_attention"}, 8),
        (decoder, (4, 5, 6), {"ConvTranspose2d"}, 8),
        (Small, (3, 16, 16), set(), 4),
    ],
)
def test_the_preset_rounds_just_where_ncnn_does(build, shape, floats, bits, tmp_path):
    torch.manual_seed(0)
    x, config = torch.randn(16, *shape), get_qconfig("ncnn", activation_bits=bits, weight_bits=bits)
    model = calibrated(plain := build(), x, config)
    assert {row.op for row in summary(model).rows if row.precision == "float"} <= floats
    export(model, x, tmp_path)
    expected = simulated(model, x)
    assert decibels(expected, shipped(tmp_path, x)) > decibels(simulated(plain, x), expected) + 20


@pytest.mark.parametrize("bits", [8, 4])
def test_the_float_model_is_the_one_without_any_rounding(bits, tmp_path):
    torch.manual_seed(0)
    plain, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Conv2d(8, 4, 1)),
        stripes(8, 0)[0] * 9,
    )
    model = calibrated(plain, x, get_qconfig("ncnn", activation_bits=bits, weight_bits=bits))
    report, expected = export(model, x, tmp_path), simulated(plain, x)
    floats = np.concatenate([y.popitem()[1] for y in run(tmp_path, [x], use_float=True)])
    assert decibels(expected, floats) > 100
    assert (report["float_check"]["against"], report["table_faults"]) == ("PyTorch", [])
    figure = decibels(expected, shipped(tmp_path, x))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(figure, abs=0.05)
    again = quantize(tmp_path / "float.param", x, tmp_path / "b", table=tmp_path / "model.table")
    assert [layer["precision"] for layer in again["layers"]] == ["int8"] * 2


def test_values_halfway_between_two_steps_go_the_same_way(tmp_path):
    """For the input, at a scale whose reciprocal is inexact; and for the weights."""
    layer = qat.Conv2d(1, 1, (1, 4), bias=False, qconfig=get_qconfig("ncnn", method="max"))
    layer.weight.data = torch.tensor([127, 0.5, 2.5, -4.5]).view(1, 1, 1, 4)
    calibrate(layer, [torch.linspace(-1, 1, 8).view(1, 1, 1, 8) * 254 / 255], progress=False)
    x = torch.arange(-254, 255).view(1, 1, 1, -1) / 255
    export(layer, x, tmp_path)
    step = layer.input_quantizer.scale.item()
    assert np.abs(shipped(tmp_path, x) - simulated(layer, x).numpy()).max() < step / 100


def test_dynamic_sizes_and_keyword_inputs(tmp_path):
    torch.manual_seed(0)
    model, wide = calibrated(Small(), stripes(8, 0)[0]), torch.randn(2, 3, 16, 40)
    free = {"x": {3: torch.export.Dim.DYNAMIC}}
    export(model, {"x": stripes(2, 0)[0]}, tmp_path, dynamic_shapes=free)
    assert decibels(simulated(model, wide), shipped(tmp_path, wide)) >= 45


def test_what_ncnn_cannot_run_is_refused_by_name(tmp_path):
    x, symmetric = stripes(4, 0)[0], get_qconfig("ncnn")
    pooled = WAYS["switch"]()
    pooled.pool.input_quantizer.enable_fake_quant()
    calibrate(pooled, [x], progress=False)
    per_token = [("head", get_qconfig("ncnn", per_token=True))]
    for model, message in (
        (
            calibrated(Small(), x, get_qconfig("x86", activation_bits=None)),
            r"'stem\.0\.input_quantizer' has a float input",
        ),
        (calibrated(Small(), x, module_name=per_token), "'head.* has a scale per token"),
        (pooled, r"'pool\.input_quantizer': ncnn does not round there"),
        (prepare(Small(), {"": symmetric}, (x,)), r"'stem\.0\.input_quantizer' has no scale"),
        (Small(), "no quantizer that rounds"),
        (convert(calibrated(Small(), x)), "no quantizer that rounds"),
    ):
        with pytest.raises(QuantizeError, match=message):
            export(model, x, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def layer_alone(net, lines, name, x):
    """The output of the layer in ncnn, and its params."""
    _, _, _, _, blob_in, blob_out, *params = lines[name]
    with net.create_extractor() as extractor:
        extractor.input(blob_in, ncnn.Mat(x.contiguous().numpy()).clone())
        return torch.from_numpy(np.array(extractor.extract(blob_out)[1])), params


@needs_photos
@pytest.mark.long
def test_resnet18_matches_layer_by_layer_and_in_accuracy(tmp_path):
    plain, images = timm.create_model("resnet18.a1_in1k", pretrained=True), photos("evaluation")
    model = prepare(plain.eval(), {"": get_qconfig("ncnn")}, (images[:1],))
    calibrate(model, photos("calibration").split(20), progress=False)
    layers = export(model, images[:2], tmp_path)["layers"]
    assert [x["precision"] for x in layers] == ["int8"] * 21

    order, seen = [name for name, _ in plain.named_modules()], {}
    for name in order:
        model.get_submodule(name).register_forward_hook(
            lambda _, args, y, name=name: seen.update({name: (args[0][0].clone(), y[0].clone())})
        )
    simulated(model, images[:1])
    lines = {
        x.split()[1]: x.split() for x in (tmp_path / "model.param").read_text().splitlines()[2:]
    }
    net = ncnn.Net()
    net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    assert net.load_param(str(tmp_path / "model.param")) == 0
    assert net.load_model(str(tmp_path / "model.bin")) == 0
    for layer in layers:
        [name] = layer["onnx_nodes"]
        actual, params = layer_alone(net, lines, layer["ncnn_name"], seen[name][0])
        expected = seen[name if name == "fc" else order[order.index(name) + 1]][1]  # The BatchNorm.
        expected = expected.relu() if "9=1" in params else expected
        if "8=102" in params:
            step = model.get_submodule(name.replace("conv1", "conv2")).input_quantizer.scale
            assert (actual - (expected / step).round().clamp(max=127)).abs().max() <= 1
        else:
            assert (actual - expected).abs().max() < expected.abs().max() / 127 / 100

    exact, expected = (
        torch.cat([simulated(m, x) for x in images.split(20)]) for m in (plain, model)
    )
    figures = decibels(exact, expected), decibels(exact, shipped(tmp_path, images))
    print("Simulated {:.2f} dB, in ncnn {:.2f} dB".format(*figures))
    assert figures[1] == pytest.approx(figures[0], abs=0.5)
