"""The search's grids and its rule of acceptance. Its two backends test the steps."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant_observers import FakeQuantize, QConfigTraits, QuantizerTraits, get_qconfig, search
from quant_observers.algorithms import InputQParams
from quant_observers.search import Site, improves, worst_db
from quant_observers.search._site import Shaping


def errors(*decibels):
    """For each sample, a signal of 1 in each part, with this SQNR."""
    noises = 10 ** (-torch.tensor(decibels, dtype=torch.float64).view(len(decibels), -1) / 10)
    return torch.stack([torch.ones_like(noises), noises], 1)


OLD = errors(*[30] * 8)


def test_the_public_names():
    assert search.__all__ == [
        *("Backend", "Candidates", "NoGradientError", "Product", "SearchResult", "SearchStep"),
        *("Site", "Split", "State", "improves", "round_weights", "search", "worst_db"),
    ]


def test_the_figure_is_that_of_the_worst_part_with_any_signal():
    found = errors((20, 10, 0))
    found[:, 0, 2] = 0
    assert worst_db(found) == pytest.approx(10)


@pytest.mark.parametrize("is_likely", [False, True])
@pytest.mark.parametrize(("gain", "kept"), [(0.2, True), (0.02, False), (-0.2, False)])
def test_a_change_that_all_samples_agree_on_is_taken_as_measured(is_likely, gain, kept):
    assert improves(errors(*[30 + gain] * 8), OLD, is_likely=is_likely) == kept


@pytest.mark.parametrize("shift", [0.1, 0.8])
def test_a_coin_toss_keeps_a_likely_step_and_drops_any_other(shift):
    new = errors(*(30 + shift + x for x in [2, -2] * 4))  # It gains -0.35 or 0.35 dB.
    assert (improves(new, OLD, is_likely=True), improves(new, OLD)) == (True, False)


@pytest.mark.parametrize(("loss", "kept"), [(0.4, True), (0.6, False)])
def test_a_step_may_lose_what_it_is_allowed(loss, kept):
    assert improves(errors(*[30 - loss] * 8), OLD, is_likely=True, allowed_db=0.5) == kept


def test_the_other_parts_decide_where_the_worst_stays_as_it_is():
    old = errors(*[(20, 21)] * 4)
    assert improves(errors(*[(20, 25)] * 4), old)
    assert not improves(errors(*[(19, 60)] * 4), old)


@pytest.mark.parametrize("is_likely", [False, True])
@pytest.mark.parametrize("noise", [torch.nan, torch.inf, 1e6])
def test_one_ruined_sample_is_never_taken_for_chance(is_likely, noise):
    new = errors(*[40] * 8)
    new[3, 1] = noise
    assert not improves(new, OLD, is_likely=is_likely)


def test_an_input_that_is_never_negative_gets_every_step_whatever_its_range():
    site = Site(grid=InputQParams(1), products=[], sizes=0)
    site.observe(torch.tensor([[0.0, 1]]), 1)
    clips = np.geomspace(1, 9, 999).tolist()
    assert {site.spanning(x, Shaping(asymmetric=True)).zero_point for x in clips} == {-127}


@given(
    st.floats(1e-3, 10), st.integers(-127, 127), st.lists(st.floats(1, 50), min_size=3, max_size=3)
)
def test_a_grid_rounds_as_the_quantizer_that_is_given_it(scale, zero_point, factors):
    grid = InputQParams(scale, zero_point, torch.tensor(factors))
    x = torch.randn(2, 3, 50, generator=torch.Generator().manual_seed(0)) * 50 * scale
    (quantizer := FakeQuantize()).fit_input(scale, zero_point, grid.channel_scale[:, None])
    steps = (grid.rounded(x, 1) - quantizer(x)).abs() / grid.steps[:, None]
    assert (steps > 0.01).float().mean() < 0.01  # A value near a half may fall either way.
    assert ((grid.rounded(x, 1) - grid.clipped(x, 1)).abs() <= 0.501 * grid.steps[:, None]).all()


def test_traits_are_a_configs_own_or_the_defaults():
    assert QConfigTraits.of(get_qconfig("x86")).per_token
    assert QConfigTraits.of(get_qconfig("ncnn")).float_reason("conv3d")
    assert QConfigTraits.of(object()) == QConfigTraits()
    assert QuantizerTraits.of(get_qconfig("ncnn").weight()) == QuantizerTraits(for_weight=True)
