"""What a fake quantizer computes, and its switches and state."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feeding import draw, fed, qparams, rounded, scale_of, state
from quant_observers import (
    FakeQuantize,
    HistogramObserver,
    MinMaxObserver,
    NotObservedError,
    ObserverError,
    PerChannelMinMaxObserver,
    QuantSpec,
)

specs = st.builds(
    QuantSpec,
    bits=st.integers(2, 8),
    symmetric=st.booleans(),
    signed=st.booleans(),
    axis=st.sampled_from([None, 0, -1]),
    rounding=st.sampled_from(["half_even", "half_away"]),
    power_of_two=st.booleans(),
)


def frozen(x, **options):
    quantizer = fed(FakeQuantize(**options), x)
    quantizer.enable_observer(False)
    return quantizer


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(spec=specs, seed=st.integers(0, 99), learnable=st.booleans(), grad=st.booleans())
def test_the_output_is_exactly_that_of_the_integers(spec, seed, learnable, grad):
    quantizer, x = frozen(noise(seed, 3, 9), spec=spec, learnable=learnable), noise(100, 3, 9) * 2
    expected = rounded(x, spec, *quantizer.calculate_qparams())
    assert torch.equal(quantizer(x.requires_grad_(grad)), expected)


@pytest.mark.parametrize(
    ("rounding", "expected"), [("half_even", [0, 2, -2, 0]), ("half_away", [1, 2, -3, 0])]
)
def test_halves_round_as_the_spec_says(rounding, expected):
    quantizer = frozen(torch.tensor([127.0]), spec=QuantSpec(rounding=rounding))
    assert quantizer(torch.tensor([0.5, 1.5, -2.5, 0.49999997])).tolist() == expected


def test_the_gradient_passes_straight_through_except_where_clipped():
    x = torch.tensor([-128.0, -127.3, 0.2, 127.0, 500.0, -math.inf], requires_grad=True)
    quantizer = frozen(torch.tensor([127.0]), learnable=True)
    quantizer(x).backward(torch.full((6,), 3.0))
    assert x.grad.tolist() == [0, 3, 3, 3, 0, 0]
    assert quantizer.log2_gain.grad == pytest.approx(3 * (-127 + 0.3 - 0.2) * math.log(2), rel=1e-4)


@given(
    spec=specs.filter(lambda s: s.axis is not None and s.qmin <= 0),
    seed=st.integers(0, 99),
    size=st.sampled_from([0.2, 2]),
)
def test_gradients_are_those_of_torchs_learned_step_size_op(spec, seed, size):
    quantizer = frozen(noise(seed, 4, 20), spec=spec, learnable=True)
    x, upstream = (noise(100, 4, 20) * size).requires_grad_(), noise(101, 4, 20)
    ours = torch.autograd.grad(quantizer(x), (x, quantizer.log2_gain), upstream)
    scale, zero_point = quantizer.calculate_qparams()
    y = torch._fake_quantize_learnable_per_channel_affine(
        x, scale.requires_grad_(), zero_point.float(), spec.axis % 2, spec.qmin, spec.qmax
    )
    for_x, for_scale = torch.autograd.grad(y, (x, scale), upstream)
    torch.testing.assert_close(ours, (for_x, for_scale * scale * math.log(2)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("size", [1e-6, 1e3])
@pytest.mark.parametrize("spec", [QuantSpec(bits=4, axis=0), QuantSpec(bits=4, power_of_two=True)])
def test_a_learned_scale_recovers_from_an_outlier_at_any_size(spec, size):
    quantizer, x = FakeQuantize(spec=spec, learnable=True), noise(0, 2, 500) * size
    optimizer = torch.optim.Adam(quantizer.parameters(), lr=0.05)  # Before the channels are known.
    quantizer(torch.full((2, 1), 14 * size))
    for _ in range(100):
        optimizer.zero_grad()
        (error := ((quantizer(x) - x) / size).square().mean()).backward()
        optimizer.step()
    # From 0.33. The best scale gives 0.013; a power of two alternates around it, at up to 0.083.
    assert error < (0.09 if spec.power_of_two else 0.02)
    assert not spec.power_of_two or math.frexp(scale_of(quantizer))[0] == 0.5


def test_a_learned_scale_that_diverged_is_an_error():
    quantizer = frozen(torch.ones(1), learnable=True)
    quantizer.log2_gain.data.fill_(math.inf)
    with pytest.raises(ObserverError, match="learning rate"):
        quantizer.calculate_qparams()


def test_the_switches_are_separate():
    quantizer, x = FakeQuantize(MinMaxObserver()), torch.tensor([0.4, 254.0])
    quantizer.enable_fake_quant(False)
    assert quantizer(x) is x
    quantizer.enable_observer(False)
    quantizer(x * 10)
    quantizer.enable_fake_quant()
    assert quantizer(x * 2).tolist() == [0, 254]
    quantizer.enable_observer()
    assert quantizer(x * 2).tolist() == [0, 508]


def test_quantizing_without_a_scale_is_an_error():
    quantizer = FakeQuantize()
    quantizer.enable_observer(False)
    with pytest.raises(NotObservedError):
        quantizer(torch.ones(2))
    quantizer = frozen(torch.ones(2), learnable=True)
    quantizer.reset()
    with pytest.raises(NotObservedError):
        quantizer.calculate_qparams()


def test_the_scale_of_a_weight_follows_it_down():
    quantizer = FakeQuantize(PerChannelMinMaxObserver(), for_weight=True)
    fed(quantizer, torch.tensor([[254.0], [0.0]]), torch.tensor([[127.0], [63.5]]))
    assert scale_of(quantizer).tolist() == [1, 0.5]


def test_a_learned_scale_of_a_weight_is_a_multiple_of_the_observed_one():
    options = {"learnable": True, "for_weight": True}
    quantizer = fed(FakeQuantize(**options), torch.zeros(1))
    quantizer.log2_gain.data -= 1
    assert scale_of(fed(quantizer, torch.tensor([508.0]))) == 2
    plain = through_torch_save(quantizer, FakeQuantize(for_weight=True))
    assert scale_of(fed(plain, torch.tensor([508.0]))) == 2


def test_following_a_weight_sets_the_scale_and_observes_nothing():
    quantizer = FakeQuantize(PerChannelMinMaxObserver(), for_weight=True)
    quantizer.follow(torch.tensor([[254.0], [127.0]]))
    assert scale_of(quantizer).tolist() == [2, 1]
    with pytest.raises(NotObservedError):
        quantizer.observer.calculate_qparams()


def test_what_a_loader_leaves_in_a_quantizer_built_on_the_meta_device_is_no_scale():
    with torch.device("meta"):
        quantizer = FakeQuantize()
    for module in quantizer.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.full_like(buffer, 9, device="cpu"))
    assert state(quantizer.eval()) == state(FakeQuantize())


def test_another_method_takes_effect_on_update():
    quantizer = frozen(x := draw("student", 10_000), observer=HistogramObserver(), learnable=True)
    quantizer.log2_gain.data += 1
    quantizer.observer.method = "max"
    quantizer.update_qparams()
    assert qparams(quantizer) == qparams(fed(MinMaxObserver(), x))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: FakeQuantize(MinMaxObserver), r"such as MinMaxObserver\(\)"),
        (lambda: FakeQuantize(QuantSpec()), "calculate_qparams"),
        (lambda: FakeQuantize(MinMaxObserver(), spec=QuantSpec(bits=4)), "to the observer"),
        (lambda: FakeQuantize()(torch.arange(3)), "torch.int64"),
        (lambda: frozen(torch.ones(3), spec=QuantSpec(axis=0))(torch.ones(2)), "3 scales .* 2 ch"),
        (
            lambda: FakeQuantize(spec=QuantSpec(bits=4)).load_state_dict(
                FakeQuantize().state_dict()
            ),
            r"-127\.\.127, not -7\.\.7",
        ),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def through_torch_save(quantizer, fresh):
    torch.save(quantizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize(
    "duplicate",
    [lambda q, _: copy.deepcopy(q), lambda q, _: pickle.loads(pickle.dumps(q)), through_torch_save],
    ids=["deepcopy", "pickle", "state_dict"],
)
def test_a_copy_has_the_same_scale_and_switches_and_its_own_state(duplicate, axis, learnable):
    options = {"spec": QuantSpec(axis=axis, symmetric=False), "learnable": learnable}
    source, x = frozen(noise(0, 5, 3).requires_grad_(), **options), noise(1, 5, 3) * 3
    expected, before = source(x), state(source)
    twin = duplicate(source, FakeQuantize(**options))
    assert torch.equal(twin(x), expected)
    twin.enable_observer()
    twin(x)
    assert state(source) == before != state(twin)


def test_a_state_dict_keeps_values_that_the_scale_does_not_reflect_yet():
    source = fed(FakeQuantize(MinMaxObserver()), torch.tensor([127.0]))
    source.enable_fake_quant(False)
    source(torch.tensor([254.0]))
    assert scale_of(through_torch_save(source, FakeQuantize(MinMaxObserver()))) == 2


def test_learnable_and_plain_quantizers_load_each_others_scale():
    learner = through_torch_save(frozen(torch.tensor([127.0])), FakeQuantize(learnable=True))
    learner.log2_gain.data += 1
    assert scale_of(through_torch_save(learner, FakeQuantize())) == 2


def test_a_state_dict_of_a_later_version_is_refused_without_its_metadata_too():
    saved = dict(FakeQuantize().state_dict())
    saved["_extra_state"][0] = 3
    with pytest.raises(ObserverError, match="version 3"):
        FakeQuantize().load_state_dict(saved)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_once_it_has_trained_evaluation_changes_nothing(is_loaded):
    quantizer, x = FakeQuantize(), torch.linspace(-1, 1, 50)
    quantizer(x)
    if is_loaded:
        saved, quantizer = quantizer.state_dict(), FakeQuantize()
        quantizer.load_state_dict(saved)
    scale, first = quantizer.eval().scale, quantizer(x * 9)
    assert torch.equal(quantizer(x * 9), first)
    assert quantizer.scale == scale
    quantizer.train()(x * 9)
    assert (scale := quantizer.scale) > first.max() / 127
    quantizer.eval().disable_fake_quant()  # As in calibration.
    quantizer(x * 99)
    assert quantizer.scale > scale


def test_until_it_has_trained_it_observes_in_eval_mode():
    quantizer, x = FakeQuantize(), torch.linspace(-1, 1, 50)
    with torch.no_grad():
        quantizer(x)
    scale = quantizer.eval().scale
    quantizer(x * 9)
    assert quantizer.scale > scale
