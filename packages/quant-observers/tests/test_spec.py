import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant_observers import QuantSpec, SqnrMeter, dequantize, quantize


def test_ties_round_to_even_and_outliers_saturate():
    x = torch.tensor([0.25, 0.75, -1.25, 100.0, -100.0, math.inf])
    assert quantize(x, 0.5, QuantSpec()).tolist() == [0, 2, -2, 127, -127, 127]


def test_ties_round_away_from_zero_on_request():
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997])
    assert quantize(x, 1.0, QuantSpec(rounding="half_away")).tolist() == [1, 2, 3, -1, -3, 0]


@given(st.floats(-200, 200, width=32))
def test_rounding_away_matches_exact_arithmetic(x):
    expected = math.copysign(min(math.floor(abs(Fraction(x)) + Fraction(1, 2)), 127), x)
    assert quantize(torch.tensor(x), 1.0, QuantSpec(rounding="half_away")) == expected


def test_each_channel_uses_its_own_scale():
    q = quantize(torch.full((2, 3), 8.0), torch.tensor([1.0, 2.0, 4.0]), QuantSpec(axis=-1))
    assert q.tolist() == [[8, 4, 2], [8, 4, 2]]


def test_fewer_bits_narrow_the_grid():
    assert quantize(torch.tensor([-99.0, 99.0]), 1.0, QuantSpec(bits=4)).tolist() == [-7, 7]


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({}, (-127, 127, torch.int8)),
        ({"symmetric": False}, (-128, 127, torch.int8)),
        ({"signed": False}, (1, 255, torch.uint8)),
        ({"symmetric": False, "signed": False}, (0, 255, torch.uint8)),
        ({"bits": 2}, (-1, 1, torch.int8)),
        ({"bits": 2, "symmetric": False, "signed": False}, (0, 3, torch.uint8)),
    ],
)
def test_the_grids(options, grid):
    spec = QuantSpec(**options)
    assert (spec.qmin, spec.qmax, spec.dtype) == grid


def test_the_zero_point_is_added_after_rounding():
    spec, x = QuantSpec(symmetric=False, signed=False), torch.tensor([-9.0, 0.25, 0.75, 999.0])
    q = quantize(x, 0.5, spec, 3)
    assert q.tolist() == [0, 3, 5, 255]
    assert dequantize(q, 0.5, spec, 3).tolist() == [-1.5, 0, 1, 126]
    with pytest.raises(ValueError, match="zero_point"):
        quantize(x, 0.5, spec)


def test_scales_per_channel_never_broadcast_along_some_other_axis():
    with pytest.raises(ValueError, match="2 scales"):
        quantize(torch.ones(2, 2), torch.ones(2), QuantSpec())


@pytest.mark.parametrize(
    "bad",
    [{"bits": 1}, {"bits": 9}, {"bits": 7.5}, {"rounding": "up"}, {"axis": 1.0}, {"signed": "no"}],
)
def test_a_bad_spec_names_its_field(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        QuantSpec(**bad)


def test_sqnr_pools_energy_over_updates():
    meter = SqnrMeter()
    meter.update(torch.tensor([6.0]), torch.tensor([6.0]))
    assert meter.db == math.inf
    meter.update(torch.tensor([8.0]), torch.tensor([9.0]))
    assert meter.db == pytest.approx(20)


def test_sqnr_never_hides_nan_or_broadcasts():
    meter = SqnrMeter()
    meter.update(torch.ones(2), torch.tensor([1.0, math.nan]))
    assert meter.db == -math.inf
    with pytest.raises(ValueError, match="shape"):
        meter.update(torch.ones(2, 1), torch.ones(2))
