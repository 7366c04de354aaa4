"""Weights as indices into a table of values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_observers import algorithms


def sqnr(expected, actual):
    return float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10())


def test_normal_weights_come_near_the_best_table_there_is():
    weights = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    rounded = algorithms.round_to_table(weights, algorithms.fit_table(weights))
    assert sqnr(weights, rounded) == pytest.approx(43.8, abs=0.5)  # 6.02 dB a bit, less 4.35 dB.


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 40), st.floats(0, 0.99), st.integers(-20, 10))
def test_a_table_is_sorted_and_has_zero_and_both_extremes(seed, rows, sparsity, exponent):
    random = torch.Generator().manual_seed(seed)
    weights = torch.randn(rows, 90, generator=random) ** 3 * 10.0**exponent
    weights[torch.rand(weights.shape, generator=random) < sparsity] = 0
    table = algorithms.fit_table(weights)
    assert len(table) <= 256
    assert (table.diff() > 0).all()
    assert 0 in table
    rounded, peak = algorithms.round_to_table(weights, table), weights.abs().max()
    assert (rounded[weights == 0] == 0).all()
    assert (rounded - weights).abs().max() <= 0.1 * peak


def test_few_different_weights_stay_exact():
    weights = torch.arange(200.0).repeat(20, 1)
    assert algorithms.round_to_table(weights, algorithms.fit_table(weights)).equal(weights)


def test_gptq_onto_a_table_keeps_the_output_nearer_than_rounding_does():
    random = torch.Generator().manual_seed(0)
    weights, mixing = torch.randn(32, 64, generator=random), torch.randn(8, 64, generator=random)
    seen, unseen = (torch.randn(2, 2000, 8, generator=random) @ mixing).unbind()
    hessian, table = algorithms.Hessian(weights[None], 1), algorithms.fit_table(weights)
    hessian.update(algorithms.patches(seen))
    fitted, nearest = (
        algorithms.gptq_onto_table(hessian, table),
        algorithms.round_to_table(weights, table),
    )
    assert torch.isin(fitted, table).all()
    expected = unseen @ weights.T
    assert sqnr(expected, unseen @ fitted.T) > sqnr(expected, unseen @ nearest.T) + 5
