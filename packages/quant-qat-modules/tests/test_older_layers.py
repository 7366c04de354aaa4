"""What users of torch.ao-style layers and of NVIDIA's switch write."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import quant_qat_modules as qat
from quant_observers import SqnrMeter, get_qconfig

ao = pytest.importorskip("torch.ao.quantization")
CONFIG, X = get_qconfig("x86"), torch.linspace(-2, 2, 96).view(2, 3, 4, 4)


def test_the_config_may_follow_the_other_arguments():
    layers = [
        qat.Conv2d(3, 4, 1, 1, 0, 1, 1, True, "zeros", CONFIG),
        qat.ConvTranspose1d(3, 4, 1, 1, 0, 0, 1, True, 1, "zeros", CONFIG),
        qat.Linear(3, 4, True, CONFIG),
        qat.ConvBn2d(3, 4, 1, 1, 0, 1, 1, None, "zeros", 0.5, 0.25, True, CONFIG),
        qat.ConvTransposeBn2d(3, 4, 1, 1, 0, 0, 1, None, 1, "zeros", 0.5, 0.25, True, CONFIG),
    ]
    assert all(x.qconfig is CONFIG and x.weight_fake_quant is x.weight_quantizer for x in layers)
    assert {(x.bn.eps, x.bn.momentum, x.freeze_bn) for x in layers[3:]} == {(0.5, 0.25, True)}
    assert qat.Linear(3, 4, True, "meta").weight.is_meta


def test_a_config_that_cannot_be_pickled_does_not_stop_the_layer():
    config = ao.QConfig(lambda: CONFIG.activation(), lambda: CONFIG.weight())
    layer = qat.Conv2d(3, 4, 1, qconfig=config)
    assert copy.deepcopy(layer).qconfig is config
    assert torch.equal(pickle.loads(pickle.dumps(layer))(X), layer(X))


def test_a_folding_layer_has_the_older_methods():
    layer = qat.ConvTransposeBn2d(3, 4, 2, qconfig=get_qconfig("x86", method="max"))
    layer(X)
    assert torch.equal(qat.ConvTransposeBn2d.transform(layer)(X), layer.eval()(X))
    layer.bn.weight.data.fill_(3)
    layer.reset_running_stats()
    assert (layer.bn.running_mean.any(), layer.bn.weight[0]) == (False, 3)
    layer.reset_bn_parameters()
    assert layer.bn.weight[0] == 1


def test_a_fused_relu_is_kept():
    fused, x = torch.ao.nn.intrinsic.ConvReLU1d(nn.Conv1d(3, 4, 1), nn.ReLU()), X[:, :, 0]
    fused.qconfig = CONFIG
    layer = qat.Conv1d.from_float(fused)
    assert layer.weight is fused[0].weight
    assert layer(x).min() == 0
    torch.testing.assert_close(layer(x), fused(x), atol=0.05, rtol=0)
    assert torch.equal(layer.to_float()(x), fused(x))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_torchs_checkpoint_loads_strictly_and_keeps_a_frozen_scale(frozen):
    theirs = torch.ao.nn.qat.Conv2d(3, 4, 3, qconfig=ao.get_default_qat_qconfig("x86", 0))
    theirs(X)
    theirs.weight_fake_quant.enable_observer(not frozen)
    theirs.weight.data /= 2
    layer = qat.Conv2d(3, 4, 3, qconfig=get_qconfig("x86_vnni"))
    layer.load_state_dict(theirs.state_dict())
    layer(X)
    spanning = theirs.weight.abs().amax((1, 2, 3)) / 127
    torch.testing.assert_close(
        layer.weight_quantizer.scale, theirs.weight_fake_quant.scale if frozen else spanning
    )
    with pytest.warns(UserWarning, match="scales for the outputs"):
        layer.load_state_dict(theirs.state_dict() | {"activation_post_process.scale": X[0, 0, 0]})


def test_the_switch_takes_nvidias_keyword():
    with qat.switch_on_quantization(do_quantization=True):
        assert type(nn.Linear(1, 1)) is qat.Linear
        with qat.switch_on_quantization(do_quantization=False):
            assert type(nn.Linear(1, 1)) is nn.Linear


def test_a_parametrized_layer_goes_there_and_back():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    layer = qat.Conv2d.from_float(normed, CONFIG)
    layer(X).sum().backward()
    assert normed.parametrizations.weight.original0.grad.any()
    assert not torch.equal(layer(X), normed(X))
    assert torch.equal(layer.to_float()(X), normed(X))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_with_its_defaults_the_simulation_is_exact_and_quiet():
    config = get_qconfig("x86", method="max")
    conv, x = qat.Conv2d(64, 64, 3, qconfig=config).eval(), torch.randn(8, 64, 32, 32)
    meter = SqnrMeter()
    meter.update(conv(x), conv.cuda()(x.cuda()).cpu())
    assert meter.db > 85  # TF32 would give about 70.
    with warnings.catch_warnings(action="error"):
        qat.LSTM(8, 8, 2, qconfig=config).cuda()(torch.randn(5, 2, 8).cuda())
