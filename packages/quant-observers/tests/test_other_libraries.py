"""torch.ao's way to build observers, weight averages, and devices without float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import quant_observers as ours
from quant_observers import FakeQuantize, MinMaxObserver, QuantSpec, SqnrMeter, get_qconfig

ao = pytest.importorskip("torch.ao.quantization")
X = torch.randn(6, 50, generator=torch.Generator().manual_seed(0)) + 0.5
PER_CHANNEL = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "quant_min": -127}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MinMaxObserver", {"dtype": torch.quint8}),
        ("MinMaxObserver", {"dtype": torch.quint8, "reduce_range": True}),
        ("MovingAverageMinMaxObserver", {"dtype": torch.qint8, "averaging_constant": 0.5}),
        ("MinMaxObserver", {"quant_min": 0, "quant_max": 15}),
        ("PerChannelMinMaxObserver", {**PER_CHANNEL, "quant_max": 127, "ch_axis": 1}),
        ("MovingAveragePerChannelMinMaxObserver", {"qscheme": torch.per_channel_affine}),
    ],
)
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_inside_torchs_fake_quantize_an_observer_rounds_as_torchs_own(name, options):
    mine, theirs = (ao.FakeQuantize(getattr(x, name).with_args(**options)) for x in (ours, ao))
    alone = FakeQuantize.with_args(observer=getattr(ours, name)).with_args(**options)()
    for x in (X, 2 * X):
        expected = theirs(x)
        torch.testing.assert_close(mine(x), expected)
        torch.testing.assert_close(alone(x), expected)
    assert (mine.dtype, mine.qscheme, mine.ch_axis) == (
        theirs.dtype,
        theirs.qscheme,
        theirs.ch_axis,
    )


@pytest.mark.filterwarnings("ignore")
def test_torchs_eager_flow_takes_our_observers():
    model = nn.Sequential(ao.QuantStub(), nn.Linear(50, 4), ao.DeQuantStub()).eval()
    model.qconfig = ao.QConfig(
        ours.HistogramObserverKL.with_args(dtype=torch.quint8, reduce_range=True),
        ours.PerChannelMinMaxObserver.with_args(**PER_CHANNEL),
    )
    expected = (prepared := ao.prepare(model))(X)
    meter = SqnrMeter()
    meter.update(expected, ao.convert(prepared)(X))
    assert 15 < meter.db < 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float16}, "must be torch.qint8"),
        ({"qscheme": torch.per_channel_affine}, "takes qscheme"),
        ({"quant_min": 3, "quant_max": 200}, "no grid"),
        ({"spec": QuantSpec(), "dtype": torch.qint8}, "only one"),
        ({"is_dynamic": True}, "per_token"),
        ({"dtpye": torch.qint8}, "dtpye"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MinMaxObserver(**options)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("method", ["moving_average", "mse"])
def test_an_average_that_is_written_through_the_state_dict_follows(method, learnable):
    model = get_qconfig("x86", method=method, learnable=learnable).activation()
    average = copy.deepcopy(model)  # Before anything was observed.
    for x in (X, 3 * X):
        model(x)
        for own, new in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            own.lerp_(new, 1.0) if own.is_floating_point() else own.copy_(new)
    assert torch.equal(average(5 * X), model(5 * X))


class NoFloat64(TorchDispatchMode):
    """As on MPS, for which the meta device stands."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first, kwargs = args[0] if args else None, kwargs or {}
        if getattr(first, "is_meta", False) and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(first.shape, dtype=first.dtype)
        result = func(*args, **kwargs)
        if getattr(result, "is_meta", False) and result.dtype == torch.float64:
            raise TypeError(f"{func} made float64")
        return result


@pytest.mark.parametrize("method", ["moving_average", "mse", "max"])
def test_a_device_without_float64_is_never_asked_for_it(method):
    observer, x, meter = (
        get_qconfig("x86", method=method).activation().observer,
        X.to("meta"),
        SqnrMeter(),
    )
    with NoFloat64():
        observer(x)
        observer.merge(copy.deepcopy(observer))
        meter.update(x, x)
    assert meter.signal == X.numel()


def test_a_weight_only_config_leaves_inputs_as_they_are():
    assert get_qconfig("x86", activation_bits=None).activation()(X) is X
    with pytest.raises(ValueError, match="activation_bits=None"):
        get_qconfig("ncnn", activation_bits=None)
