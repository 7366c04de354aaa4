"""The histogram, and the ranges chosen from it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feeding import DISTRIBUTIONS, draw, fed, grid_ends, qparams, scale_of, sqnr
from quant_observers import HistogramObserver, HistogramObserverKL, MinMaxObserver, QuantSpec, _kl

METHODS = ["mse", "percentile", "kl", "max"]
AFFINE = QuantSpec(symmetric=False, signed=False)
both_grids = pytest.mark.parametrize("spec", [QuantSpec(), AFFINE], ids=["symmetric", "affine"])


def test_a_range_that_grows_by_12_decades_needs_no_more_memory():
    batches = [draw("gaussian", 1000) * 10.0**power for power in range(-6, 7)]
    grown = fed(HistogramObserver(), *batches)
    assert sum(buffer.nbytes for buffer in grown.buffers()) < 193 * 1024
    assert grown.counts.sum() == 13_000
    assert scale_of(grown) == scale_of(fed(HistogramObserver(), torch.cat(batches)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_counts_are_exact_past_2_to_the_24(dtype):
    many = torch.ones(2**24 + 1, dtype=dtype)
    observer = fed(HistogramObserver(), many, torch.tensor([0.0, -0.0, -1.0], dtype=dtype))
    assert observer.counts.amax(1).tolist() == [2**24 + 1, 1]
    assert observer.zeros == 2


@given(
    values=st.lists(st.floats(-60_000, 60_000, width=16)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_every_value_is_counted_once_and_under_its_sign(values, dtype):
    x = torch.tensor(values, dtype=dtype)
    observer = fed(HistogramObserver(), *x.split(4))
    assert [*observer.counts.sum(1), observer.zeros] == [sum(x > 0), sum(x < 0), sum(x == 0)]


def test_the_method_can_change_after_collection():
    x = draw("laplace", 100_000)
    observer, scales = fed(HistogramObserver(), x), set()
    for observer.method in METHODS:
        assert qparams(observer) == qparams(fed(HistogramObserver(method=observer.method), x))
        scales.add(float(scale_of(observer)))
    assert len(scales) == 4
    assert qparams(observer) == qparams(fed(MinMaxObserver(), x))


@both_grids
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0.0, 6.0, -0.3])
def test_a_constant_is_exact(spec, method, value):
    x = torch.full((100,), value)
    observer = fed(HistogramObserver(spec, method=method), x)
    assert sqnr(x, spec, *observer.calculate_qparams()) > 55  # A bin is 0.2% wide at most.


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_mse_range_is_within_a_tenth_of_a_db_of_brute_force(name, bits):
    x, spec = draw(name, 50_000), QuantSpec(bits=bits)
    widest = float(x.abs().max()) / spec.qmax
    best = max(sqnr(x, spec, widest * share / 200) for share in range(1, 201))
    assert sqnr(x, spec, scale_of(fed(HistogramObserver(spec), x))) > best - 0.1


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_so_is_an_affine_one_over_all_zero_points(name):
    x, spec = draw(name, 10_000), QuantSpec(bits=4, symmetric=False)
    widest = float(scale_of(fed(MinMaxObserver(spec), x)))
    best = max(sqnr(x, spec, widest * n / 50, at) for n in range(1, 51) for at in range(-8, 8))
    assert sqnr(x, spec, *fed(HistogramObserver(spec), x).calculate_qparams()) > best - 0.1


@pytest.mark.parametrize("name", ["gaussian", "student", "relu6"])
def test_a_power_of_two_scale_is_the_best_power_of_two(name):
    x, spec = draw(name, 50_000), QuantSpec(bits=4, power_of_two=True)
    best = max((2.0**power for power in range(-9, 9)), key=lambda scale: sqnr(x, spec, scale))
    assert scale_of(fed(HistogramObserver(spec), x)) == best


@pytest.mark.parametrize("percentile", [75, 99, 99.9, 100])
@pytest.mark.parametrize("name", ["gaussian", "relu", "relu6", "student"])
def test_a_percentile_is_that_of_the_magnitudes(name, percentile):
    x = draw(name, 200_000)
    observer = fed(HistogramObserver(method="percentile", percentile=percentile), x)
    expected = float(x.abs().quantile(percentile / 100))
    assert grid_ends(observer)[1] == pytest.approx(expected, rel=0.004, abs=1e-4)


def test_an_affine_percentile_clips_both_tails_alike():
    x = draw("gaussian", 200_000) + 1
    observer = fed(HistogramObserver(AFFINE, method="percentile", percentile=99), x)
    expected = x.quantile(torch.tensor([0.005, 0.995])).tolist()
    assert grid_ends(observer) == pytest.approx(expected, abs=float(scale_of(observer)))


def test_a_percentile_of_almost_only_zeros_keeps_the_other_values():
    x = torch.cat([torch.zeros(1_000_000), torch.linspace(1, 5, 20)])
    observer = fed(HistogramObserver(method="percentile"), x)
    assert grid_ends(observer)[1] == pytest.approx(5, rel=0.002)


def plain_divergence(counts, stop, levels, spikes=()):
    p = counts[:stop]
    p[-1] += sum(counts[stop:]) + sum(spikes[stop:])
    divergence = 0.0
    for level in range(levels):
        bins = range(level * stop // levels, (level + 1) * stop // levels)
        filled = [index for index in bins if p[index]]
        for index in filled:
            q = sum(counts[bins.start : bins.stop]) / len(filled)
            divergence += p[index] * math.log(p[index] / q) if q else math.inf
    return divergence / sum(counts)


def plain_stop(counts, levels, least):
    stops = range(len(counts), max(least, levels) - 1, -1)
    return min(stops, key=lambda stop: plain_divergence(counts, stop, levels))


@given(
    counts=st.lists(st.just(0) | st.integers(0, 10**9), min_size=8, max_size=60).filter(any),
    levels=st.integers(2, 8),
    spike=st.integers(0, 59),
)
def test_vectorised_divergences_equal_the_plain_ones(counts, levels, spike):
    spikes = [count * (index == spike) for index, count in enumerate(counts)]
    stops = torch.arange(levels, len(counts) + 1)
    fast = _kl.divergences(*torch.tensor([counts, spikes], dtype=torch.float64), stops, levels)
    plain = [plain_divergence(counts, stop, levels, spikes) for stop in stops.tolist()]
    assert fast.tolist() == pytest.approx(plain, abs=1e-9)


def test_the_kl_threshold_is_that_of_a_plain_search_of_2048_bins_and_128_levels():
    x = draw("laplace", 300_000).abs()
    top = float(x.max())
    stop = plain_stop(x.double().histc(2048, 0, top).tolist(), 128, least=1)
    assert stop < 1900
    # One level is 14 bins, and the two histograms differ by a count here and there.
    assert grid_ends(fed(HistogramObserverKL(), x))[1] / top * 2048 == pytest.approx(stop, abs=14)


def test_affine_kl_searches_the_right_threshold_and_then_the_left():
    x = torch.cat([draw("gaussian", 300_000), torch.tensor([-30.0, 50.0])])
    counts = x.double().histc(2048, -30, 50).tolist()
    stop = plain_stop(counts, 128, least=769)
    start = stop - plain_stop(counts[:stop][::-1], 128, least=stop - 768)
    expected = [-30 + edge * 80 / 2048 for edge in (start, stop)]
    assert -6 < expected[0] < -3 < 3 < expected[1] < 6
    assert grid_ends(fed(HistogramObserverKL(AFFINE), x)) == pytest.approx(expected, abs=0.1)


@both_grids
@pytest.mark.parametrize("spike", [0.0, 1e-6, -1e-6, 0.3])
def test_kl_is_not_misled_by_a_spike(spec, spike):
    x = draw("gaussian", 100_000).abs()
    spiked = fed(HistogramObserverKL(spec), x, torch.full((900_000,), spike))
    assert grid_ends(spiked)[1] == pytest.approx(
        grid_ends(fed(HistogramObserverKL(spec), x))[1], rel=0.05
    )


@both_grids
@pytest.mark.parametrize("name", [name for name in DISTRIBUTIONS if name != "student"])
def test_kl_stays_within_4_db_of_mse(spec, name):
    x = draw(name, 200_000)
    kl, mse = (fed(kind(spec), x) for kind in (HistogramObserverKL, HistogramObserver))
    assert sqnr(x, spec, *kl.calculate_qparams()) > sqnr(x, spec, *mse.calculate_qparams()) - 4


def test_kl_does_not_clip_a_spike_in_the_tail():
    x = torch.cat([draw("gaussian", 100_000), torch.full((5000,), 20.0), torch.tensor([40.0])])
    assert 20 <= grid_ends(fed(HistogramObserverKL(), x))[1] < 21


def test_kl_does_not_clip_a_narrow_band_down_to_its_first_bin():
    assert grid_ends(fed(HistogramObserverKL(), torch.linspace(5, 6, 10_000)))[1] > 5.99
