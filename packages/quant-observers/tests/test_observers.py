"""What every observer guarantees, and the min-max family."""

import copy
import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quant_observers
from feeding import fed, grid_ends, qparams, scale_of, state
from quant_observers import (
    HistogramObserver,
    HistogramObserverKL,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    NonFiniteError,
    NotObservedError,
    ObserverError,
    PerChannelMinMaxObserver,
    QuantSpec,
)

PER_CHANNEL = [PerChannelMinMaxObserver, MovingAveragePerChannelMinMaxObserver]
KINDS = [MinMaxObserver, MovingAverageMinMaxObserver, HistogramObserver, *PER_CHANNEL]
every_observer = pytest.mark.parametrize("kind", KINDS)
order_free = pytest.mark.parametrize("kind", [MinMaxObserver, HistogramObserver])
finite_values = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1)
specs = st.builds(
    QuantSpec,
    bits=st.integers(2, 8),
    symmetric=st.booleans(),
    signed=st.booleans(),
    power_of_two=st.booleans(),
)


def test_the_public_names():
    assert quant_observers.__all__ == [
        "FakeQuantize",
        "HistogramObserver",
        "HistogramObserverKL",
        "MinMaxObserver",
        "MovingAverageMinMaxObserver",
        "MovingAveragePerChannelMinMaxObserver",
        "NonFiniteError",
        "NotObservedError",
        "Observer",
        "ObserverError",
        "PerChannelMinMaxObserver",
        "QConfig",
        "QConfigTraits",
        "QuantSpec",
        "Quantizer",
        "QuantizerTraits",
        "SqnrMeter",
        "dequantize",
        "get_qconfig",
        "quantize",
    ]


@pytest.mark.parametrize(
    ("spec", "values", "expected"),
    [
        (QuantSpec(), [1, -254], ([2], [0])),
        (QuantSpec(signed=False), [1, -254], ([2], [128])),
        (QuantSpec(symmetric=False), [-10, 500], ([2], [-123])),
        (QuantSpec(symmetric=False, signed=False), [-10, 500], ([2], [5])),
        (QuantSpec(symmetric=False, signed=False), [300, 510], ([2], [0])),
        (QuantSpec(symmetric=False, signed=False), [-300, -510], ([2], [255])),
        (QuantSpec(bits=2), [3], ([3], [0])),
        (QuantSpec(power_of_two=True), [254], ([2], [0])),
        (QuantSpec(power_of_two=True), [254.001], ([4], [0])),
    ],
)
def test_min_max_fits_the_range_and_zero_onto_the_grid(spec, values, expected):
    assert qparams(fed(MinMaxObserver(spec), *torch.tensor(values))) == expected


@given(values=st.lists(st.floats(-100, 100, width=32)), bits=st.integers(2, 8))
def test_affine_min_max_agrees_with_torch(values, bits):
    x = torch.tensor([1.0, *values])
    theirs = torch.ao.quantization.MinMaxObserver(torch.uint8, quant_min=0, quant_max=2**bits - 1)
    ours = MinMaxObserver(QuantSpec(bits=bits, symmetric=False, signed=False))
    (scale,), zero_point = qparams(fed(theirs, x))
    assert qparams(fed(ours, x)) == ([pytest.approx(scale)], zero_point)


def test_per_channel_scales_follow_the_axis_and_a_zero_channel_gets_1():
    x = torch.tensor([[254.0, 0.0, 1.0], [2.0, 0.0, -63.5]])
    assert scale_of(fed(PerChannelMinMaxObserver(QuantSpec(axis=-1)), x)).tolist() == [2, 1, 0.5]
    assert scale_of(fed(PerChannelMinMaxObserver(), x[0, :2])).tolist() == [2, 1]


def test_a_moving_average_starts_at_the_first_batch():
    observer = MovingAverageMinMaxObserver(averaging_constant=0.25)
    fed(observer, torch.tensor([-8.0, 100.0]), torch.tensor([0.0, 208.0]))
    assert (observer.min_val, observer.max_val, scale_of(observer)) == (-6, 127, 1)


def test_a_per_channel_moving_average_agrees_with_torch():
    batches = torch.randn(50, 3, 8, generator=torch.Generator().manual_seed(0))
    theirs = fed(torch.ao.quantization.MovingAveragePerChannelMinMaxObserver(0.1), *batches)
    ours = fed(MovingAveragePerChannelMinMaxObserver(averaging_constant=0.1), *batches)
    torch.testing.assert_close((ours.min_val, ours.max_val), (theirs.min_val, theirs.max_val))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: HistogramObserver(QuantSpec(axis=0)), "axis=None"),
        (lambda: PerChannelMinMaxObserver(QuantSpec()), "an axis"),
        (lambda: MinMaxObserver(8), "must be a QuantSpec"),
        (lambda: MovingAverageMinMaxObserver(averaging_constant=0), "averaging_constant=0"),
        (lambda: HistogramObserver(method="entropy"), "method='entropy'.*kl"),
        (lambda: HistogramObserver(percentile=0.9999), "such as 99.99"),
        (lambda: MinMaxObserver()([1.0]), "takes a tensor; got list"),
        (lambda: MinMaxObserver()(torch.ones(2) * 1j), "complex"),
        (lambda: MinMaxObserver()(torch.ones(2).to_sparse()), "sparse"),
        (lambda: PerChannelMinMaxObserver(QuantSpec(axis=2))(torch.ones(2, 2)), "no axis 2"),
        (lambda: fed(PerChannelMinMaxObserver(), torch.ones(3), torch.ones(1)), "1 ch.* after 3"),
        (lambda: MinMaxObserver().merge(HistogramObserver()), "one kind"),
        (lambda: KINDS[1]().merge(KINDS[1](averaging_constant=1)), "averaging_constant=1 into"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


@every_observer
def test_no_values_is_an_error_and_not_a_default_scale(kind):
    with pytest.raises(NotObservedError):
        fed(kind(), torch.empty(0, 3)).calculate_qparams()
    observer = fed(kind(), torch.ones(2, 3))
    observer.reset()
    with pytest.raises(NotObservedError):
        observer.calculate_qparams()


@every_observer
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_non_finite_values_are_refused_and_change_nothing(kind, bad):
    observer = fed(kind(ignore_masks=bad != -math.inf), torch.tensor([[1.0, 2.0]]))
    before = state(observer)
    with pytest.raises(NonFiniteError):
        observer(torch.tensor([[500.0, bad, -math.inf]]))
    assert state(observer) == before


@every_observer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_an_attention_mask_sets_no_range(kind, dtype):
    scores, least = torch.tensor([[-3.0, 0.0, 5.0]], dtype=dtype), torch.finfo(dtype).min
    masks = torch.tensor([[-math.inf, least, least + 100]], dtype=dtype)
    masked = fed(kind(), masks, torch.cat([scores, masks], 1), masks)
    assert state(masked) == state(fed(kind(), scores)) | {"masked": 9}
    with pytest.raises(NotObservedError, match="only attention masks"):
        fed(kind(), masks).calculate_qparams()


def test_a_large_negative_value_is_no_mask():
    assert grid_ends(fed(MinMaxObserver(), torch.tensor([-1e20])))[0] == pytest.approx(-1e20)


@pytest.mark.parametrize(
    "kind",
    [
        MinMaxObserver,
        MovingAverageMinMaxObserver,
        HistogramObserver,
        HistogramObserverKL,
        partial(HistogramObserver, method="percentile", percentile=90),
    ],
    ids=["minmax", "average", "mse", "kl", "percentile"],
)
@given(values=finite_values, spec=specs)
def test_a_scale_and_its_reciprocal_are_finite_and_positive(kind, values, spec):
    observer = fed(kind(spec, ignore_masks=False), *torch.tensor(values).split(3))
    scale, zero_point = observer.calculate_qparams()
    assert 0 < scale < math.inf
    assert 0 < 1 / scale < math.inf
    assert spec.qmin <= zero_point <= spec.qmax
    assert (scale.dtype, zero_point.dtype, scale.shape) == (torch.float32, torch.int32, (1,))
    assert not spec.power_of_two or math.frexp(scale)[0] == 0.5


@order_free
@given(values=finite_values, size=st.integers(1, 5), order=st.randoms(), spec=specs)
def test_batch_order_and_size_change_nothing(kind, values, size, order, spec):
    values = [1e-3, *values]
    whole = fed(kind(spec), torch.tensor(values))
    order.shuffle(values)
    pieces = fed(kind(spec), *torch.tensor(values).split(size))
    assert state(whole) == state(pieces)
    assert qparams(whole) == qparams(pieces)


@pytest.mark.parametrize("kind", [MinMaxObserver, PerChannelMinMaxObserver, HistogramObserver])
@given(shards=st.lists(st.just([]) | finite_values, min_size=1, max_size=4))
@settings(max_examples=40)
def test_merging_is_exact(kind, shards):
    shards = [torch.tensor([values]) for values in shards]
    merged = kind()
    for shard in shards:
        merged.merge(fed(kind(), shard))
    assert state(merged) == state(fed(kind(), *shards))


@pytest.mark.parametrize("kind", [MovingAverageMinMaxObserver, PER_CHANNEL[1]])
@given(cut=st.integers(0, 9), constant=st.floats(0.01, 1))
def test_merging_a_moving_average_continues_it(kind, cut, constant):
    batches = torch.randn(9, 3, 4, generator=torch.Generator().manual_seed(cut))
    make = partial(kind, averaging_constant=constant)
    merged = fed(make(), *batches[:cut])
    merged.merge(fed(make(), *batches[cut:]))
    torch.testing.assert_close(merged.state_dict(), fed(make(), *batches).state_dict())


@every_observer
@given(values=finite_values)
@settings(max_examples=15)
def test_a_state_dict_round_trips_and_loading_aliases_nothing(kind, values):
    x = torch.tensor([[1.0, *values]] * 3)
    source, target = fed(kind(), x), kind()
    expected, saved = state(source), source.state_dict()
    target.load_state_dict(saved)
    assert state(target) == expected
    target.reset()
    assert {key: tensor.tolist() for key, tensor in saved.items()} == expected


@every_observer
def test_an_empty_state_dict_empties_the_observer(kind):
    observer = fed(kind(), torch.ones(3, 2))
    observer.load_state_dict(kind().state_dict())
    assert state(fed(observer, torch.ones(2, 2))) == state(fed(kind(), torch.ones(2, 2)))


def test_a_state_dict_from_a_later_version_is_refused():
    saved = MinMaxObserver().state_dict()
    saved._metadata[""]["version"] = 2
    with pytest.raises(ObserverError, match=r"version 2.*Upgrade"):
        MinMaxObserver().load_state_dict(saved)


@every_observer
def test_observing_returns_the_input_and_keeps_no_autograd_state(kind):
    x = torch.ones(2, 3, requires_grad=True)
    with torch.inference_mode():
        observer = fed(kind(), torch.ones(2, 3))
    assert observer(x) is x
    assert not any(b.requires_grad or b.is_inference() for b in observer.buffers())


@every_observer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_the_model_leaves_the_statistics_alone(kind, dtype):
    observer = fed(kind(), torch.tensor([[1e-9], [1.2345e6]]))
    assert state(copy.deepcopy(observer).to(dtype)) == state(observer)


@every_observer
def test_an_observer_built_on_the_meta_device_starts_empty(kind):
    with torch.device("meta"):
        observer = kind()
    assert state(observer.to_empty(device="cpu")) == state(kind())


@every_observer
def test_dtype_and_memory_layout_change_nothing(kind):
    x = torch.arange(-60, 60).reshape(2, 3, 4, 5)
    forms = (x, x.double(), x.half(), x.float().to(memory_format=torch.channels_last))
    assert [state(fed(kind(), form)) for form in forms] == [state(fed(kind(), x.float()))] * 4


@every_observer
def test_collecting_never_reads_a_value_back_from_a_device(kind):
    # A meta tensor has no values, so any step that would wait for a device raises.
    x = torch.empty(4, 8, device="meta")
    assert fed(kind(), x, x).max_val.is_meta


@every_observer
@given(values=finite_values)
@settings(max_examples=30)
def test_the_steps_taken_on_a_device_give_the_cpus_statistics(kind, values):
    batches = torch.tensor([values]).split(2, dim=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # Which takes the same steps.
        blind = fed(kind(), *batches)
    assert state(blind) == state(fed(kind(), *batches))


@every_observer
def test_compiled_code_collects_the_same_and_reports_nan_later(kind):
    batches = [torch.tensor([[1.0, -2.0, 0.0]]), torch.tensor([[300.0, -math.inf, 1e-3]])]
    observer = fed(kind(), batches[0])
    torch.compiler.reset()
    compiled = torch.compile(observer, backend="aot_eager", fullgraph=True)
    fed(compiled, torch.tensor([[1e9, math.nan, 0.0]]), batches[1])
    assert state(observer) == state(fed(kind(), *batches)) | {"non_finite": 1}
    with pytest.raises(NonFiniteError, match="1 of its calls"):
        observer.calculate_qparams()
