"""The presets, and what else fits the protocols."""

import math
import pickle

import pytest
import torch
from torch.ao import quantization as ao

from feeding import draw, fed, qparams
from quant_observers import (
    FakeQuantize,
    HistogramObserver,
    NotObservedError,
    ObserverError,
    QConfig,
    Quantizer,
    QuantSpec,
    get_qconfig,
)


@pytest.mark.parametrize(
    ("target", "activation", "weight"),
    [
        ("ncnn", QuantSpec(rounding="half_away"), QuantSpec(axis=0, rounding="half_away")),
        ("x86", QuantSpec(symmetric=False, signed=False), QuantSpec(axis=0)),
    ],
)
def test_a_preset_makes_fresh_quantizers_on_its_runtimes_grids(target, activation, weight):
    qconfig = get_qconfig(target)
    assert isinstance(qconfig, QConfig)
    assert isinstance(qconfig.activation(), Quantizer)
    assert qconfig.activation().observer is not qconfig.activation().observer
    assert (qconfig.activation().spec, qconfig.weight().spec) == (activation, weight)
    assert pickle.loads(pickle.dumps(qconfig)) == qconfig


def test_the_options_of_a_preset_reach_its_quantizers():
    options = {"method": "percentile", "percentile": 99}
    qconfig = get_qconfig("x86", activation_bits=7, weight_bits=4, learnable=True, **options)
    x, spec = draw("gaussian", 1000), QuantSpec(bits=7, symmetric=False, signed=False)
    assert qparams(fed(qconfig.activation(), x)) == qparams(
        fed(HistogramObserver(spec, **options), x)
    )
    assert qconfig.weight().spec.qmax == 7
    assert [len(list(q.parameters())) for q in (qconfig.activation(), qconfig.weight())] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tpu"}, r"'tpu'.*ncnn"),
        ({"target": "ncnn", "method": "best"}, r"'best'.*moving_average"),
        ({"target": "ncnn", "percentile": 101}, "percentile=101"),
        ({"target": "ncnn", "weight_bits": 16}, "bits=16"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        get_qconfig(**options)


def test_minus_infinity_in_a_weight_is_no_mask():
    with pytest.raises(ObserverError, match="NaN or infinity"):
        get_qconfig("ncnn").weight()(torch.tensor([[1.0, -math.inf]]))


@pytest.mark.parametrize("role", ["activation", "weight"])
def test_torchs_config_fits_and_its_observers_keep_their_grids(role):
    qconfig, x = ao.get_default_qconfig("x86"), draw("gaussian", 600).view(6, 100)
    assert isinstance(qconfig, QConfig)
    make = getattr(qconfig, role)
    with pytest.raises(NotObservedError):
        FakeQuantize(make()).calculate_qparams()
    ours, theirs = FakeQuantize(make()), ao.FakeQuantize(make)
    for quantizer in (ours, theirs):
        fed(quantizer, x).enable_observer(False)
    torch.testing.assert_close(ours(x * 3), theirs(x * 3))


def test_torchs_functions_for_whole_models_reach_our_switches():
    model = torch.nn.Sequential(quantizer := FakeQuantize())
    model.apply(ao.disable_observer).apply(ao.disable_fake_quant)
    assert (quantizer.observer_enabled, quantizer.fake_quant_enabled) == (False, False)
    model.apply(ao.enable_observer).apply(ao.enable_fake_quant)
    assert (quantizer.observer_enabled, quantizer.fake_quant_enabled) == (True, True)


class Fixed:
    def __init__(self, scale, zero_point):
        self.qparams = torch.tensor(scale), torch.tensor(zero_point)

    def __call__(self, x):
        return x

    def calculate_qparams(self):
        return self.qparams


def test_an_observer_needs_no_base_class():
    x = torch.tensor([0.3, 99.0])
    assert FakeQuantize(Fixed(0.5, 0))(x).tolist() == [0.5, 63.5]
    assert FakeQuantize(Fixed([0.25, 2], 0), spec=QuantSpec(axis=0))(x).tolist() == [0.25, 100]


@pytest.mark.parametrize(
    ("scale", "zero_point", "message"),
    [
        (0.0, 0, "not finite and positive"),
        (math.nan, 0, "not finite and positive"),
        ([1.0, 2.0], [0, 0], r"QuantSpec\(axis=0\)"),
        (1.0, 3, "symmetric=False"),
    ],
)
def test_what_an_observer_gives_is_checked(scale, zero_point, message):
    with pytest.raises(ObserverError, match=f"Fixed gave.*{message}"):
        FakeQuantize(Fixed(scale, zero_point))(torch.ones(2))
