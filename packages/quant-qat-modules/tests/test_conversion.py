"""Between float and quantized layers, and their state dicts."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import quant_qat_modules as qat
from comparing import COARSE, MAX, flat, off, quantizers, randomize, switched
from quant_observers import MinMaxObserver, PerChannelMinMaxObserver, QuantSpec, get_qconfig

X, IMAGE, INDICES = torch.randn(3, 2, 4), torch.randn(2, 4, 5, 5), torch.tensor([[0, 3]])
LAYERS = {
    "Linear": ((4, 3), (X,)),
    "Conv2d": ((4, 6, 3), (IMAGE,)),
    "ConvTranspose2d": ((4, 6, 3), (IMAGE,)),
    "AdaptiveAvgPool2d": ((1,), (IMAGE,)),
    "Embedding": ((5, 4), (INDICES,)),
    "EmbeddingBag": ((5, 4), (INDICES,)),
    "LSTM": ((4, 3, 2), (X,)),
    "GRU": ((4, 3), (X,)),
    "MultiheadAttention": ((4, 2), (X, X, X)),
}
WITH_FOLDING = {**LAYERS, "ConvBn2d": LAYERS["Conv2d"], "ConvTransposeBn2d": LAYERS["Conv2d"]}


def test_the_public_names():
    convolutions = [
        f"Conv{kind}{dims}d" for kind in ("", "Bn", "Transpose", "TransposeBn") for dims in "123"
    ]
    functions = ["deactivate", "initialize", "quantization_setup", "select_default_calib_method"]
    functions += ["switch_on_quantization", "freeze_bn_stats", "update_bn_stats"]
    assert sorted(qat.__all__) == sorted({*convolutions, *LAYERS, *functions})


@pytest.mark.parametrize("name", LAYERS)
def test_from_float_and_back_shares_the_parameters_and_changes_nothing(name):
    arguments, call = LAYERS[name]
    plain = getattr(nn, name)(*arguments).eval()
    before, expected, seed = repr(plain), plain(*call), torch.get_rng_state()
    plain.qconfig = COARSE
    layer = getattr(qat, name).from_float(plain)
    assert not torch.allclose(flat(layer(*call))[0], flat(expected)[0], atol=1e-4)
    assert not any(module.training for module in layer.modules())
    del plain.qconfig, layer.qconfig
    for module in (plain, layer.to_float()):
        assert repr(module) == before
        assert list(map(id, module.parameters())) == list(map(id, layer.parameters()))
        assert b"quant_" not in pickle.dumps(module)
        assert_close(module(*call), expected)
    assert quantizers(layer)
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("name", WITH_FOLDING)
@pytest.mark.parametrize("learnable", [False, True])
def test_state_dict_deepcopy_and_pickle_give_the_same_layer(name, learnable):
    arguments, call = WITH_FOLDING[name]
    qconfig = get_qconfig("x86", activation_bits=4, weight_bits=4, learnable=learnable)
    layer, fresh = (getattr(qat, name)(*arguments, qconfig=qconfig) for _ in range(2))
    layer(*call)
    fresh.load_state_dict(switched(layer).state_dict())
    assert_close(fresh.state_dict(), layer.state_dict(), atol=0, rtol=0)
    call = [x * 2 if x.is_floating_point() else x for x in call]
    for twin in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(twin.eval()(*call), layer.eval()(*call))


def test_a_float_checkpoint_leaves_calibration_alone_and_a_torn_one_is_refused():
    model, checkpoint = nn.Sequential(qat.Linear(4, 3, qconfig=MAX)), nn.Sequential(nn.Linear(4, 3))
    model.eval()(X)
    model.load_state_dict(checkpoint.state_dict())
    assert model[0].input_quantizer.scale == X.abs().max() / 127
    assert_close(model[0].weight_quantizer.scale, checkpoint[0].weight.abs().amax(1) / 127)
    torn = {key: t for key, t in model.state_dict().items() if "input_quantizer" not in key}
    with pytest.raises(RuntimeError, match=r"Missing.*0\.input_quantizer"):
        model.load_state_dict(torn)


@pytest.mark.parametrize("version", [None, 1, 2, 7])
@pytest.mark.parametrize("kind", [qat.ConvBn2d, qat.ConvTransposeBn2d])
def test_the_flat_layout_loads_whatever_version_it_claims(kind, version):
    source, target = (nn.Sequential(kind(4, 6, 3, qconfig=MAX)) for _ in range(2))
    randomize(source[0].bn)
    source(IMAGE)
    saved = source.state_dict()
    for key in [key for key in saved if ".bn." in key]:
        name = key.removeprefix("0.bn.")
        saved["0." + {"weight": "gamma", "bias": "beta"}.get(name, name)] = saved.pop(key)
    saved._metadata = {"0": {"version": version} if version else {}}
    keys = list(saved)
    target.load_state_dict(saved)
    assert_close(target.state_dict(), source.state_dict())
    assert list(saved) == keys


def test_a_state_dict_has_a_version_and_a_later_one_is_refused():
    saved = (model := nn.Sequential(qat.ConvBn1d(1, 1, 1))).state_dict()
    assert saved._metadata["0"]["version"] == 2
    saved._metadata["0"]["version"] = 3
    with pytest.raises(ValueError, match=r"'0' has version 3.*Upgrade"):
        model.load_state_dict(saved)


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_built_on_the_meta_device_takes_a_float_checkpoint(assign):
    plain, qconfig = nn.Linear(4, 3), get_qconfig("ncnn", learnable=True)
    layer = qat.Linear(4, 3, device="meta", qconfig=qconfig).eval()
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(plain.state_dict(), assign=assign)
    assert_close(layer(X), qat.Linear.from_float(plain, qconfig)(X))


@pytest.mark.parametrize(
    "qconfig",
    [
        ao.get_default_qconfig("x86"),
        ao.get_default_qat_qconfig("x86"),
        SimpleNamespace(activation=MinMaxObserver, weight=PerChannelMinMaxObserver),
    ],
    ids=["torch", "torch qat", "observers"],
)
def test_other_configs_give_scales_per_output_channel_that_follow_the_weight(qconfig):
    layer = qat.ConvTranspose2d(4, 6, 3, groups=2, qconfig=qconfig)
    quantized, before = layer(IMAGE), layer.weight_quantizer.scale
    layer.weight.data /= 2
    layer(IMAGE)
    assert before.shape == (6,)
    assert_close(layer.weight_quantizer.scale, before / 2)
    layer.weight.data *= 2
    assert 0 < (quantized - off(layer)(IMAGE)).abs().max() < 0.1


def test_a_parametrized_weight_is_quantized_as_it_is_computed():
    layer = weight_norm(qat.Linear(4, 3, qconfig=MAX))
    layer.parametrizations.weight.original0.data *= 5
    layer(X)
    assert_close(layer.weight_quantizer.scale, layer.weight.detach().abs().amax(1) / 127)


def test_a_layer_that_was_compiled_in_place_does_not_stay_float():
    (plain := nn.Linear(4, 3)).compile(backend="eager")
    assert not torch.allclose(qat.Linear.from_float(plain, COARSE)(X), plain(X))


class Custom(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def folding(*modules):
    return qat.ConvBn2d.from_float(nn.Sequential(nn.Conv2d(2, 3, 1), *modules), MAX)


AXIS_1 = SimpleNamespace(
    activation=MinMaxObserver, weight=lambda: PerChannelMinMaxObserver(QuantSpec(axis=1))
)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: qat.Linear(2, 2, qconfig="ncnn"), "qconfig='ncnn'.*get_qconfig"),
        (lambda: qat.ConvTranspose1d(2, 2, 1, qconfig=AXIS_1), "axis=1"),
        (lambda: qat.ConvTranspose1d(2, 2, 1, padding_mode="reflect"), "padding mode"),
        (lambda: qat.ConvTranspose1d(2, 2, 1, padding="same"), "padding='same'"),
        (lambda: qat.ConvBn1d(2, 2, 1, track_running_stats=False), "track_running_stats=False"),
        (lambda: qat.Conv1d(2, 2, 1)(X, [4]), "no output_size"),
        (lambda: qat.Linear.from_float(nn.Linear(2, 2)), "module.qconfig"),
        (lambda: qat.Linear.from_float(nn.Conv1d(2, 2, 1), MAX), "needs a torch.nn.Linear"),
        (lambda: qat.Linear.from_float(Custom(2, 2), MAX), "Custom. Its own code would be lost"),
        (lambda: qat.Linear.from_float(nn.LazyLinear(2), MAX), "Run a lazy layer once"),
        (lambda: qat.Linear.from_float(qat.Linear(2, 2), MAX), r"to_float\(\)"),
        (lambda: weight_norm(qat.ConvBn2d(2, 2, 1)).fold(), "remove_parametrizations"),
        (lambda: folding(nn.BatchNorm2d(3), nn.ReLU()), "and nothing else"),
        (lambda: folding(nn.GroupNorm(1, 3)), "got GroupNorm"),
        (lambda: folding(nn.BatchNorm2d(4)), "num_features=4"),
    ],
)
def test_an_unsupported_case_is_refused_and_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
