import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quant_observers
from quant_observers import (
    HistogramObserver,
    MinMaxObserver,
    NonFiniteError,
    NotObservedError,
    Observer,
    ObserverError,
    PerChannelMinMaxObserver,
    QConfig,
    QuantSpec,
    get_qconfig,
    quantize,
)

every_observer = pytest.mark.parametrize(
    "kind", [MinMaxObserver, PerChannelMinMaxObserver, HistogramObserver]
)
finite_values = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1)


def fed(observer, *batches):
    for batch in batches:
        observer(batch)
    return observer


def scale_of(observer):
    return observer.calculate_qparams()[0]


def same_state(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def test_the_public_names():
    assert quant_observers.__all__ == [
        "HistogramObserver",
        "MinMaxObserver",
        "NonFiniteError",
        "NotObservedError",
        "Observer",
        "ObserverError",
        "PerChannelMinMaxObserver",
        "QConfig",
        "QuantSpec",
        "SqnrMeter",
        "get_qconfig",
        "quantize",
    ]


def test_min_max_puts_the_greatest_magnitude_on_127():
    observer = fed(MinMaxObserver(), torch.tensor([1.0, -254.0]), torch.tensor([3.0]))
    scale, zero_point = observer.calculate_qparams()
    assert (scale.tolist(), zero_point.tolist()) == ([2.0], [0])


def test_per_channel_scales_follow_the_axis_and_a_zero_channel_gets_1():
    x = torch.tensor([[254.0, 0.0, 1.0], [2.0, 0.0, -63.5]])
    assert scale_of(fed(PerChannelMinMaxObserver(QuantSpec(axis=1)), x)).tolist() == [2, 1, 0.5]


def test_a_changed_channel_count_is_an_error():
    with pytest.raises(ObserverError, match="1 channels on axis 0 after 3"):
        fed(PerChannelMinMaxObserver(), torch.ones(3, 2), torch.ones(1, 2))


def test_a_spec_of_the_wrong_granularity_is_refused():
    with pytest.raises(ValueError, match="axis=None"):
        HistogramObserver(QuantSpec(axis=0))
    with pytest.raises(ValueError, match="an axis"):
        PerChannelMinMaxObserver(QuantSpec())


@every_observer
def test_no_values_is_an_error_and_not_a_default_scale(kind):
    with pytest.raises(NotObservedError):
        fed(kind(), torch.empty(0, 3)).calculate_qparams()


@every_observer
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_values_are_refused_and_change_nothing(kind, bad):
    observer = fed(kind(), torch.tensor([[1.0, 2.0]]))
    before = copy.deepcopy(observer)
    with pytest.raises(NonFiniteError):
        observer(torch.tensor([[500.0, bad]]))
    assert same_state(observer, before)


@every_observer
@given(values=finite_values)
def test_a_scale_and_its_reciprocal_are_finite_and_positive(kind, values):
    scale = scale_of(fed(kind(), torch.tensor([values])))
    assert 0 < scale < math.inf
    assert 0 < 1 / scale < math.inf


@pytest.mark.parametrize("kind", [MinMaxObserver, HistogramObserver])
@given(values=finite_values, size=st.integers(1, 5), order=st.randoms())
def test_batch_order_and_size_change_nothing(kind, values, size, order):
    whole = fed(kind(), torch.tensor(values))
    order.shuffle(values)
    pieces = fed(kind(), *torch.tensor(values).split(size))
    assert same_state(whole, pieces)
    assert scale_of(whole) == scale_of(pieces)


@every_observer
def test_a_state_dict_round_trips_and_aliases_nothing(kind):
    source, target = fed(kind(), torch.arange(12.0).reshape(3, 4)), kind()
    target.load_state_dict(source.state_dict())
    expected = scale_of(source)
    source(torch.full((3, 4), 1e4))
    assert torch.equal(scale_of(target), expected)


@every_observer
def test_observing_returns_the_input_and_keeps_no_autograd_state(kind):
    x = torch.ones(2, 3, requires_grad=True)
    observer = kind()
    assert observer(x) is x
    with torch.inference_mode():
        observer(torch.ones(2, 3).t().t())
    assert not any(b.requires_grad or b.is_inference() for b in observer.buffers())


def test_a_range_that_grows_by_12_decades_needs_no_more_memory():
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(1000, generator=generator) * 10.0**power for power in range(-6, 7)]
    grown = fed(HistogramObserver(), *batches)
    assert grown.counts.shape == HistogramObserver().counts.shape
    assert grown.counts.sum() == 13_000
    assert scale_of(grown) == scale_of(fed(HistogramObserver(), torch.cat(batches)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_counts_are_exact_past_2_to_the_24(dtype):
    many = torch.ones(2**24 + 1, dtype=dtype)
    observer = fed(HistogramObserver(), many, torch.tensor([0.0, -0.0, -1.0], dtype=dtype))
    assert observer.counts.amax(1).tolist() == [2**24 + 1, 1]
    assert observer.zeros == 2


DISTRIBUTIONS = {
    "gaussian": torch.randn,
    "laplace": lambda n: torch.distributions.Laplace(0, 1).sample((n,)),
    "relu": lambda n: torch.randn(n).relu(),
    "sparse relu": lambda n: (torch.randn(n) - 1.28).relu(),
    "relu6": lambda n: (torch.randn(n) * 4).clamp(0, 6),
    "student": lambda n: torch.distributions.StudentT(3).sample((n,)),
    "tiny": lambda n: torch.randn(n) * 1e-20,
}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_histogram_range_is_within_a_tenth_of_a_db_of_brute_force(name, bits):
    torch.manual_seed(0)
    x, spec = DISTRIBUTIONS[name](100_000), QuantSpec(bits=bits)

    def noise(scale):
        return float((x.double() - quantize(x, scale, spec).double() * scale).square().sum())

    widest = float(x.abs().max()) / spec.qmax
    least = min(noise(widest * share / 200) for share in range(1, 201))
    chosen = noise(float(scale_of(fed(HistogramObserver(spec), x))))
    assert 10 * math.log10(chosen / least) < 0.1


def test_the_ncnn_preset_makes_fresh_observers_that_round_as_ncnn_does():
    qconfig = get_qconfig("ncnn")
    assert isinstance(qconfig, QConfig)
    assert isinstance(qconfig.activation(), Observer)
    assert qconfig.activation() is not qconfig.activation()
    assert qconfig.activation().spec == QuantSpec(rounding="half_away")
    assert qconfig.weight().spec == QuantSpec(axis=0, rounding="half_away")


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'tpu'.*ncnn"):
        get_qconfig("tpu")
