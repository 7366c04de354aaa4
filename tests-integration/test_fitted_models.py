"""What `calibrate(effort=)` finds is what is trained on, converted and shipped."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import quant_dbr
import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_export_ncnn import QuantizeWarning, export, quantize, run
from quant_observers import get_qconfig
from real_data import decibels
from shipping import DEVICES, NCNN, Small, simulated, stripes

pytestmark = pytest.mark.filterwarnings("error::quant_export_ncnn.QuantizeWarning")


def spread(norm):
    """Channels of very different sizes, as BatchNorm leaves them in trained networks."""
    norm.weight.data = (
        torch.logspace(-2, 0.5, len(norm.weight)) * torch.randn_like(norm.weight).sign()
    )
    norm.bias.data = norm.weight.data.abs() / 2
    return norm


def undoing(layer, norm):
    factors = norm.weight.data.abs().view(getattr(layer, "groups", 1), 1, -1, 1)
    layer.weight.data.view(len(factors), -1, factors.shape[2], layer.weight[0, 0].numel()).div_(
        factors
    )
    return layer


class Mobile(nn.Module):
    """Pixels, a functional stem, a depthwise and a grouped layer, and two readers of one tensor.

    With a multiple of 8 channels, ncnn's depthwise kernel for x86 would be only nearly exact.
    """

    def __init__(self):
        super().__init__()
        self.stem = nn.Parameter(torch.randn(12, 3, 3, 3) / 5)
        self.first, self.second = spread(nn.BatchNorm2d(12)), spread(nn.BatchNorm2d(12))
        self.depthwise = undoing(nn.Conv2d(12, 12, 3, padding=1, groups=12, bias=False), self.first)
        self.left = undoing(nn.Conv2d(12, 8, 3, padding=1, groups=2), self.second)
        self.right, self.head = undoing(nn.Conv2d(12, 8, 1), self.second), nn.Linear(8 * 64, 5)

    def forward(self, x):
        x = self.first(functional.conv2d(x, self.stem, None, 2, 1)).relu()
        x = self.second(self.depthwise(x)).relu()
        return self.head((self.left(x) + self.right(x)).relu().flatten(1))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 16, 3, padding=1), spread(nn.LayerNorm(16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.attention.in_proj_weight.data /= self.norm.weight.data.abs()
        self.up = nn.ConvTranspose1d(16, 4, 4, 2, 1)

    def forward(self, x):
        x = self.norm(self.conv(x).mT)
        return self.up(self.attention(x, x, x, need_weights=False)[0].mT.relu())


def pixels(count, seed, mean=(123.675, 116.28, 103.53)):
    """Flat areas, in which the error of a grid other than the pixels' own adds up."""
    coarse = torch.randint(256, (count, 3, 4, 4), generator=torch.Generator().manual_seed(seed))
    coarse[0, :, 0, :2] = torch.tensor([0, 255])
    return (functional.interpolate(coarse.float(), 16) - torch.tensor(mean).view(3, 1, 1)) / 58


def sequences(count, seed):
    return torch.randn(count, 4, 12, generator=torch.Generator().manual_seed(seed))


CASES = {
    "mobile": (Mobile, pixels, {"cross-layer equalization", "asymmetric activations"}),
    "tokens": (Tokens, sequences, {"range search with equalization"}),
}


def fitted(build, data, config=NCNN, device="cpu"):
    torch.manual_seed(0)
    plain = build().eval().to(device)
    model = quant_dbr.prepare(plain, {"": config}, (data(1, 0).to(device),))
    report = calibrate(model, data(96, 0).split(32), effort="default")
    return plain, model, {step.name for step in report.steps if step.kept}


def shipped(folder, x):
    return np.concatenate([outputs.popitem()[1] for outputs in run(folder, [x])])


def assert_ships(model, plain, x, folder):
    """Far nearer to the simulation than that is to float, and with the same integers."""
    report, expected = export(model, x[:2], folder), simulated(model, x)
    layers = [layer for layer in report["layers"] if layer["weights"]]
    assert {layer["precision"] for layer in layers} == {"int8"}
    assert min(layer["qdq_sqnr_db"] for layer in layers) > 100
    assert decibels(expected, shipped(folder, x)) > decibels(simulated(plain, x), expected) + 15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_the_search_gains_and_training_goes_on_and_it_ships(case, device, tmp_path):
    build, data, steps = CASES[case]
    (plain, model, kept), x = fitted(build, data, device=device), data(32, 1)
    assert steps <= kept
    calibrate(quick := copy.deepcopy(model), [data(96, 0)], check=False)
    before = decibels(simulated(plain, x), simulated(model, x))
    assert before > decibels(simulated(plain, x), simulated(quick, x)) + 10

    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    for batch in data(32, 2).to(device).split(8):
        optimizer.zero_grad()
        functional.mse_loss(model(batch), plain(batch).detach()).backward()
        optimizer.step()
    assert decibels(simulated(plain, x), simulated(model, x)) > before - 1
    assert_ships(model, plain, x, tmp_path)

    fresh = quant_dbr.prepare(plain, {"": NCNN}, (x.to(device),))
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(simulated(fresh, x), simulated(model, x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", ["ncnn", "x86"])
@pytest.mark.parametrize("case", CASES)
def test_it_converts_saves_and_loads(case, target, device, tmp_path):
    build, data, _ = CASES[case]
    plain, model, _ = fitted(build, data, get_qconfig(target, per_token=False), device)
    int8, x = quant_dbr.convert(model), data(32, 1).to(device)
    assert decibels(model(x), int8(x)) > decibels(plain(x), model(x)) + 15
    if target == "x86":  # GPTQ must leave the weights their headroom.
        assert "two passes" not in str(quant_dbr.summary(int8))
    quant_dbr.save(int8, tmp_path / "model")
    assert torch.equal(quant_dbr.load(plain, tmp_path / "model")(x), int8(x))


@pytest.mark.parametrize("mean", [(123.675, 116.28, 103.53), (127.5,) * 3, (0.0,) * 3])
def test_pixels_keep_their_own_levels(mean, tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.AdaptiveAvgPool2d(2))

    plain, model, kept = fitted(build, lambda *args: pixels(*args, mean))
    assert "pixel-exact input" in kept
    x = pixels(16, 1, mean)
    assert decibels(model(x), quant_dbr.convert(model)(x)) > 90
    assert_ships(model, plain, x, tmp_path)


def test_folding_layers_keep_their_fit_when_they_are_folded():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(3, 8, 3), spread(nn.BatchNorm2d(8)))
    last = nn.Sequential(undoing(nn.Conv2d(8, 8, 3), first[1]), nn.BatchNorm2d(8))
    layers = [qat.ConvBn2d.from_float(pair.eval(), NCNN) for pair in (first, last)]
    model, x = nn.Sequential(layers[0], nn.ReLU(), layers[1]).eval(), pixels(8, 1)
    report = calibrate(model, [pixels(64, 0)], effort="default")
    assert report.sqnr_db > report.steps[0].sqnr_db + 10
    assert torch.equal(layers[1].fold()(layers[0].fold()(x).relu()), model(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_as_onnx_it_runs_in_onnx_runtime_and_reaches_ncnn(dynamo, tmp_path):
    (plain, model, _), x, path = fitted(Mobile, pixels), pixels(8, 1), tmp_path / "model.onnx"
    torch.onnx.export(model, (x[:1],), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session, expected = onnxruntime.InferenceSession(path), simulated(model, x)
    outputs = np.concatenate([session.run(None, {"x": row.numpy()})[0] for row in x.split(1)])
    quantize(path, None, tmp_path)
    bar = decibels(simulated(plain, x), expected) + 10
    assert min(decibels(expected, outputs), decibels(expected, shipped(tmp_path, x))) > bar


def test_an_affine_model_ships_with_all_but_its_outermost_level(tmp_path):
    torch.manual_seed(0)
    plain, x = Small().eval(), stripes(32, 0)[0]
    model = quant_dbr.prepare(plain, {"": get_qconfig("x86", per_token=False)}, (x,))
    calibrate(model, [x])
    with pytest.warns(QuantizeWarning, match="255 of its 256 levels"):
        layers = export(model, x, tmp_path)["layers"]
    for layer in layers:
        scale = model.get_submodule(layer["onnx_nodes"][0]).input_quantizer.scale.item()
        assert layer["input_scale"] == pytest.approx(1 / scale)
    expected = simulated(model, x)
    assert decibels(expected, shipped(tmp_path, x)) > decibels(simulated(plain, x), expected) + 6


@pytest.mark.parametrize("bits", [8, None])
def test_a_language_model_with_weights_of_its_own_kind_gains(bits):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 40, "initializer_range": 0.2}
    plain, ids = (
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(),
        torch.randint(40, (72, 16)),
    )
    config = get_qconfig("x86", activation_bits=bits, weight_bits=5)
    model = quant_dbr.prepare(
        plain, {"": config, "object_type": [(nn.Embedding, None)]}, (ids[:1],)
    )
    report = calibrate(model, [{"input_ids": x} for x in ids[8:].split(16)], effort="default")
    assert report.sqnr_db > report.steps[0].sqnr_db + 0.5
    expected = model(ids[:8]).logits
    assert decibels(expected, quant_dbr.convert(model)(ids[:8]).logits) > 45
