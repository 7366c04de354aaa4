"""The arithmetic that both paths share, and the quantizers that hold its results."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from quant_observers import FakeQuantize, ObserverError, algorithms, get_qconfig
from quant_observers.algorithms import ChannelStats, Hessian, gptq_round, patch_sums, patches

NCNN = get_qconfig("ncnn")
_needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=_needs_cuda)]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_public_names():
    assert algorithms.__all__ == [
        *("ChannelStats", "Hessian", "InputQParams", "PixelLevels", "best_clip"),
        *("bias_correction", "candidate_clips", "fit_table", "gptq_onto_table", "gptq_round"),
        *("grid_errors", "patch_sums", "patches", "round_to_table", "tap_scales", "without_tf32"),
    ]


@given(st.integers(1, 3), st.sampled_from([1, 2, 4]), st.data())
@settings(max_examples=30)
def test_patches_are_what_a_convolution_multiplies(dims, groups, data):
    kernel, stride, dilation = (
        data.draw(st.lists(st.integers(1, most), min_size=dims, max_size=dims))
        for most in (3, 2, 2)
    )
    x, weight = randn(2, 4, *[6] * dims), randn(8, 4 // groups, *kernel)
    expected = getattr(functional, f"conv{dims}d")(x, weight, None, stride, 0, dilation, groups)
    view, filters = (
        patches(x, groups, kernel, stride, dilation),
        weight.view(groups, 8 // groups, -1),
    )
    actual = filters @ view.reshape(groups, filters.shape[2], -1)
    torch.testing.assert_close(actual.flatten(), expected.transpose(0, 1).flatten())
    sums, count = patch_sums(view)
    means = expected.transpose(0, 1).flatten(1).mean(1)
    torch.testing.assert_close((filters @ sums).flatten() / count, means, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@given(seed=st.integers(0, 999), qmax=st.sampled_from([7, 127]), equalized=st.booleans())
@settings(max_examples=15)
def test_gptq_beats_the_nearest_integers_on_correlated_inputs(device, seed, qmax, equalized):
    x = (randn(600, 6, seed=seed) @ randn(6, 40, seed=seed + 1) + randn(600, 40) / 10).to(device)
    weight = randn(12, 40, seed=seed + 2).to(device)
    factors = (randn(1, 1, 40) * equalized / 2).exp().to(device)
    hessian, scaled = Hessian(weight[None], 1), weight / factors[0]
    hessian.update(patches(x[:400]))
    least = scaled.abs().amax(1) / qmax
    integers, scales = gptq_round(hessian, least, factors, qmax)
    assert integers.abs().max() <= qmax
    assert (scales >= least).all()

    def error(rounded):
        return (x[400:] @ (rounded * factors[0] - weight).T).norm()

    nearest = (scaled / least[:, None]).round() * least[:, None]
    assert error(integers * scales[:, None]) < 0.7 * error(nearest)


def gptq_error(x, weight, updates, thorough):
    """On the rows after the first 96, to which it was fitted."""
    hessian = Hessian(weight[None], updates, thorough)
    for rows in x[:96].chunk(updates):
        hessian.update(patches(rows))
    integers, scales = gptq_round(hessian, weight.abs().amax(1) / 127)
    return (x[96:] @ (integers * scales[:, None] - weight).T).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("taps", "updates", "most"), [(128, 8, 0.85), (9, 8, 0.97), (128, 1, 1)])
@given(seed=st.integers(0, 999))
@settings(max_examples=5)
def test_thorough_gptq_does_better_on_unseen_inputs(device, taps, updates, most, seed):
    """With fewer rows than taps by its damping, and with few taps by its many scales."""
    x = randn(999, 4, seed=seed) @ randn(4, taps, seed=seed + 1) / 2 + randn(999, taps)
    x, weight = x.to(device), randn(64, taps, seed=seed + 2).to(device)
    assert gptq_error(x, weight, updates, True) < most * gptq_error(x, weight, updates, False)


def test_a_corrected_bias_restores_the_mean():
    filters, rounded = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 2.5]])
    exact, seen = torch.tensor([[[3.0], [4.0]]]), torch.tensor([[[3.5], [4.0]]])
    assert algorithms.bias_correction(filters, rounded, exact, seen).tolist() == [11 - 13.5]


@given(st.integers(0, 999), st.floats(-4, 4), st.booleans(), st.booleans())
def test_no_channel_that_was_seen_is_clipped(seed, shift, asymmetric, rectified):
    x = (randn(9, 6, 20, seed=seed) + shift) * (2 * randn(6, 1, seed=seed)).exp()
    x = x.relu() + 1e-3 * (x > -9) if rectified else x
    stats = ChannelStats()
    stats.update(x)
    depthwise = [randn(6, 1, 1, 9)]
    found = stats.qparams(max(stats.amax), depthwise, asymmetric=asymmetric, cross_layer=True)
    factors = 1 if found.channel_scale is None else found.channel_scale[:, None]
    assert (x * factors / found.scale + found.zero_point).abs().max() <= 127.001
    assert found.zero_point == -127 or not (asymmetric and rectified)


def test_a_fitted_input_uses_every_step_of_each_channel():
    quantizer, x = NCNN.activation(), torch.tensor([[-1.0, 0.26], [254.4, 30.0], [300.0, 0.01]])
    quantizer.fit_input(1.0, -127, torch.tensor([1.0, 10.0]))
    assert quantizer.integers(x).tolist() == [[-127, -124], [127, 127], [127, -127]]
    torch.testing.assert_close(quantizer(x), torch.tensor([[0, 0.3], [254, 25.4], [254, 0]]))
    quantizer.enable_observer()
    quantizer(x)
    assert (quantizer.channel_scale, quantizer.zero_point.item()) == (None, 0)
    with pytest.raises(ObserverError, match="zero_point=-128"):
        quantizer.fit_input(1.0, -128)


@given(st.integers(0, 999), st.booleans())
@settings(max_examples=20)
def test_a_fitted_weight_keeps_its_integers_until_it_moves_half_a_step(seed, learnable):
    weight, factors = randn(5, 8, seed=seed), randn(8).exp()
    scales = (weight * factors).abs().amax(1) / 110
    integers = (weight * factors / scales[:, None] + 2 * randn(5, 8)).round().to(torch.int8)
    quantizer = get_qconfig("ncnn", learnable=learnable).weight()
    quantizer.fit_weight(weight, (integers, scales), factors)
    torch.testing.assert_close(quantizer(weight), integers * scales[:, None] / factors)
    for same in (weight.half().float(), weight * randn(5, 1).exp()):
        quantizer.follow(same)
        assert torch.equal(quantizer.integers(same), integers)
    quantizer(weight.requires_grad_()).sum().backward()
    torch.testing.assert_close(weight.grad, torch.ones(5, 8))


def test_what_is_fitted_is_saved_loaded_and_cleared():
    x, plain, fitted = randn(4, 3), NCNN.activation(), NCNN.activation()
    expected, state = plain(x), copy.deepcopy(plain.state_dict())
    fitted.fit_input(0.01, -100, torch.tensor([1.0, 2.0, 4.0]))
    plain.load_state_dict(fitted.state_dict())
    assert torch.equal(plain(x), fitted(x))
    assert torch.equal(pickle.loads(pickle.dumps(fitted.half()))(x), plain(x))
    fitted.load_state_dict(state)
    assert torch.equal(fitted(x), expected)


def test_a_pickle_from_before_anything_could_be_fitted_still_rounds():
    quantizer = FakeQuantize()
    expected = quantizer(randn(9))
    quantizer._buffers = {name: x for name, x in quantizer._buffers.items() if x is not None}
    assert torch.equal(pickle.loads(pickle.dumps(quantizer))(randn(9)), expected)


def test_tf32_is_off_inside_the_block_alone():
    class OnCuda:
        is_cuda = True

    conv, before = torch.backends.cudnn.conv, torch.backends.cudnn.allow_tf32
    with algorithms.without_tf32(OnCuda()):
        assert conv.fp32_precision == "ieee"
    assert (conv.fp32_precision, torch.backends.cudnn.allow_tf32) == ("tf32", before)


@given(st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_grid_errors_are_the_rounding_noise_and_each_samples_clipped_sum(samples, shared, seed):
    random = torch.Generator().manual_seed(seed)
    x, grad = torch.randn(2, samples, 4, 30, generator=random, dtype=torch.float64)
    x = x * (x.abs() > 0.3)
    high = 0.5 + 2 * torch.rand(3, 1 if shared else 4, generator=random).double()[[0, 1, 2, 0]]
    found = algorithms.grid_errors(x, high / 100, -high / 2, high)(grad)
    for ends, actual in zip(high[..., None], found, strict=True):
        rounding = ((ends / 100 * grad * (x != 0)) ** 2 / 12).sum()
        clipping = ((x.clamp(-ends / 2, ends) - x) * grad).sum((1, 2)).square().sum()
        assert float(actual) == pytest.approx(float(rounding + clipping))


def peak_errors(peaks, clips):
    """Of an output that is each sample's peak."""
    return [float(((peaks - x).clamp(min=0) ** 2 + (x / 127) ** 2 / 12).mean()) for x in clips]


def test_the_best_clip_for_a_few_samples_holds_for_others():
    unseen, chosen, least = (0.3 * randn(20_000, seed=99)).exp(), [], []
    for seed in range(40):
        peaks = (0.3 * randn(50, seed=seed)).exp()
        clips = algorithms.candidate_clips(float(peaks.max()), 1, 8)
        errors = peak_errors(peaks, clips)
        chosen.append(algorithms.best_clip(clips, errors, peaks.tolist()))
        least.append(clips[errors.index(min(errors))])
    assert sum(peak_errors(unseen, chosen)) < sum(peak_errors(unseen, least)) / 4


def test_a_bound_that_samples_reach_gets_no_headroom():
    peaks = (3 * randn(50).exp()).clamp(max=6)
    clips = algorithms.candidate_clips(6.0, 3, 8)
    assert algorithms.best_clip(clips, peak_errors(peaks, clips), peaks.tolist()) == 6


@given(
    st.lists(st.floats(0, 1e30), min_size=2, max_size=8).filter(any),
    st.lists(st.floats(0, 2.0**100, width=32), min_size=1, max_size=9).filter(any),
    st.floats(1e-6, 2),
)
def test_the_best_clip_stays_near_those_that_were_rated(errors, amax, start):
    clips = algorithms.candidate_clips(max(amax), start * max(amax), len(errors))
    assert 0.999 * clips[-1] < algorithms.best_clip(clips, errors, amax) < 2.4 * clips[0]
