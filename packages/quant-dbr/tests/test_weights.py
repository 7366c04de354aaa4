"""Weight-only models, computed weights, and the configs of PyTorch's prototype."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from eager_nets import DEVICES, X86, Code, Mixed, both, decibels, images, precisions
from quant_dbr import DbrError, convert, load, prepare, save, summary
from quant_observers import get_qconfig

WEIGHT_ONLY = get_qconfig("x86", activation_bits=None)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(9, 32), nn.LSTM(32, 32)
        self.attention, self.head = nn.MultiheadAttention(32, 2), nn.Linear(32, 5000)
        self.down = nn.Conv1d(32, 8, 4, padding="same", groups=2)
        self.up = nn.ConvTranspose1d(8, 32, 3, groups=2)

    def forward(self, tokens):
        x = self.lstm(self.table(tokens))[0]
        return self.head(self.up(self.down(self.attention(x, x, x)[0].T)).T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_weight_only_needs_no_data_and_computes_what_it_simulates(device, length, tmp_path):
    torch.manual_seed(0)
    model, tokens = Everything().to(device), torch.randint(9, (length,), device=device)
    prepared = prepare(model, {"": WEIGHT_ONLY}, (tokens,))
    int8 = convert(prepared)
    assert summary(int8).int8_share == 1
    assert decibels(prepared(tokens), int8(tokens)) > 100
    assert 35 < decibels(model(tokens), int8(tokens)) < 70
    save(int8, tmp_path / "model")
    assert torch.equal(load(Everything().to(device), tmp_path / "model")(tokens), int8(tokens))


@pytest.mark.parametrize("rows", [1, 20])
def test_weight_only_in_bfloat16_and_with_an_outlier(rows):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 16), torch.randn(rows, 64)
    x[:, 0] = 1e3
    int8 = convert(prepare(layer, {"": WEIGHT_ONLY}, (x,)))
    expected = functional.linear(x, int8.weight, layer.bias)
    assert decibels(expected, int8(x)) > 120
    assert decibels(expected, int8.bfloat16()(x.bfloat16())) > 40


def test_weight_only_leaves_products_of_activations_alone():
    prepared = prepare(Mixed().eval(), {"": WEIGHT_ONLY}, (images(),))
    int8 = convert(prepared, unreached="float")
    assert {row.precision for row in summary(int8).rows if row.op == "matmul"} == {"float"}
    assert decibels(prepared(images()), int8(images())) > 100


COMPUTING = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "older weight norm": nn.utils.weight_norm,
    "older spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", COMPUTING)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_computed_weight_trains_and_is_folded(kind, device, tmp_path):
    def build():
        layers = nn.Conv1d(4, 8, 3), nn.ConvTranspose1d(8, 4, 4, 2), nn.Linear(14, 3)
        return nn.Sequential(*(COMPUTING[kind](x.to(device)) for x in layers)).eval()

    torch.manual_seed(0)
    model, x = build(), torch.randn(16, 4, 8, device=device)
    expected, (prepared, _) = model(x), both(model, x)
    optimizer = torch.optim.SGD(prepared.parameters(), 1e-7)
    prepared(x).mean().backward()
    optimizer.step()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    int8 = convert(prepared)
    assert summary(prepared).int8_share == summary(int8).int8_share == 1
    assert set(precisions(int8).values()) == {"int8"}
    assert decibels(prepared(x), int8(x)) > 50
    assert decibels(expected, int8(x)) > 25
    assert torch.equal(model(x), expected)
    save(int8, tmp_path / "model")
    assert torch.equal(load(build(), tmp_path / "model")(x), int8(x))


def test_torchs_dynamic_config_is_for_linear_layers_and_needs_no_data():
    ao = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 5)).eval()
    rules = {"": ao.default_dynamic_qconfig}
    int8 = convert(prepare(model, rules, (images(),), observer_non_leaf_module_list=[nn.Linear]))
    assert precisions(int8) == {"0": "float", "1": "int8"}
    assert 30 < decibels(model(99 * images()), int8(99 * images())) < 70
    table = prepare(
        nn.Embedding(4, 4), {"": ao.float_qparams_weight_only_qconfig}, (torch.arange(4),)
    )
    assert summary(convert(table)).int8_share == 1
    with pytest.raises(DbrError, match="8-bit weights"):
        prepare(model, {"": ao.float16_dynamic_qconfig}, (images(),))


def test_the_prototypes_order_of_arguments_works():
    arguments = (Code(lambda self, x: self.fc(x), fc=nn.Linear(6, 2)), {"": X86}, (images(),))
    model = prepare(*arguments, False, None, [], {"output_dtypes": [torch.float16]}, True)
    assert (model(images()).dtype, model.training) == (torch.float16, False)
    with pytest.raises(DbrError, match="list of classes"):
        prepare(*copy.deepcopy(arguments), observer_non_leaf_module_list=["fc"])
