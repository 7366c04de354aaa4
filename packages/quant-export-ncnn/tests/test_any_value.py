"""Each rule on the values that calibration data seldom has: negative, zero, huge or infinite."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from lowered import MANY, SETTINGS
from toys import Toy, noise

MAGNITUDES = [0, 1e-12, 1e-3, 0.5, 1, 2, 3, 20, 100, 1e4, 1e9]
VALUES = [sign * x for x in MAGNITUDES for sign in (1, -1)][1:]
TOTAL = [
    *("Abs", "Neg", "Floor", "Ceil", "Round", "Atan", "Relu", "LeakyRelu", "Sigmoid", "Tanh"),
    *("Erf", "Mish", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Sign", "Softsign"),
    *("Softplus", "Asinh", "Gelu", "Shrink", "ThresholdedRelu"),
]
PARTIAL = ["Sqrt", "Log", "Reciprocal", "Asin", "Acos", "Acosh", "Atanh", "Exp", "Sinh", "Cosh"]


def one_by_one(same, toy, y, values=VALUES):
    """Each value by itself, since the tolerance follows the greatest. 19 leave a partial vector."""
    later = [[np.full((1, 19), x, "f")] for x in values]
    same(toy, y, opset=20, arrays=[np.ones((1, 19), "f") * 0.75], later=later)


@pytest.mark.parametrize("kind", TOTAL + PARTIAL)
def test_each_function(same, kind):
    toy = Toy((1, 19))
    # On some CPUs ncnn's Mish leaves 6e-8 of a negative input, where it should leave nothing.
    values = [x for x in VALUES if kind != "Mish" or x > -1000]
    one_by_one(same, toy, toy.op("Clip", toy.op(kind, toy.x), -200.0, 1e10), values)


@pytest.mark.parametrize("power", [0, 1, 2, 3, 17, 31, -1, -2, -3, 0.5, 0.1, 1.5, -0.5])
@pytest.mark.parametrize("form", ["scalar", "vector", "computed"])
def test_each_power(same, power, form):
    toy = Toy((1, 19))
    exponent = np.full(() if form == "scalar" else 19, power, "f")
    if form == "computed":
        exponent = toy.op("Add", toy.op("Mul", toy.op("Tanh", toy.x), 0.0), exponent)
    one_by_one(same, toy, toy.op("Pow", toy.x, exponent), VALUES[:-2])


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax", "ReduceLogSumExp"])
def test_scores_that_are_far_apart(same, kind):
    toy = Toy((1, 19))
    later = [[noise(1, 19) * scale + shift] for scale in (1, 300) for shift in (0, 1e3, -1e3)]
    same(toy, toy.op(kind, toy.x), later=later)


@settings(SETTINGS, max_examples=MANY or 60)
@given(st.lists(st.sampled_from([*PARTIAL, "Neg", "times", "over"]), min_size=1, max_size=3))
def test_a_branch_that_is_not_taken_does_no_harm(same, kinds):
    toy = Toy((1, 19))
    y = toy.x
    for kind in kinds:
        y = (
            toy.op({"times": "Mul", "over": "Div"}[kind], toy.x, y)
            if kind.islower()
            else toy.op(kind, y)
        )
    y = toy.op("Where", toy.op("Equal", toy.x, 0.6), y, 7.0)
    one_by_one(same, toy, y)


@pytest.mark.parametrize(
    ("kind", "divisor"), [*itertools.product(["Div", "Mod"], [3, 1000, -77777])]
)
def test_whole_numbers_divide_exactly_up_to_the_stated_limit(same, kind, divisor):
    toy = Toy((1, 500), dtype=TensorProto.INT64)
    y = toy.op("Mod", toy.op(kind, toy.x, divisor), 100)  # So that an error of 1 shows.
    near = np.arange(500)[None]
    multiples = (2**23 // abs(divisor) - near // 3) * divisor + near % 3 - 1
    later = [[2**23 - near], [near - 2**23], [multiples], [-multiples], [2**25 + near]]
    same(toy, toy.op("Cast", y, to=TensorProto.FLOAT), arrays=[near], later=later)
    assert len(same.refused) == 1


def test_the_limit_on_integers_allows_for_what_they_are_multiplied_by(same):
    toy = Toy((1, 4), dtype=TensorProto.INT64)
    y = toy.op("Mod", toy.op("Add", toy.op("Mul", toy.x, 1000), 7), 97)
    same(toy, toy.op("Cast", y, to=TensorProto.FLOAT), arrays=[np.arange(4)[None]])
    assert same.conditions == ["in0.min() >= -8192", "in0.max() <= 8192"]


@pytest.mark.parametrize("use", ["alone", "computed", "as a number too", "in two tables"])
def test_a_negative_index_counts_from_the_end_or_is_refused(same, use):
    toy = Toy((1, 3), dtype=TensorProto.INT64)
    y = toy.op("Gather", noise(9, 4), toy.op("Add", toy.x, 1) if use == "computed" else toy.x)
    if use == "as a number too":
        y = toy.op("Add", y, toy.op("Cast", toy.op("Unsqueeze", toy.x, [2]), to=TensorProto.FLOAT))
    if use == "in two tables":
        y = toy.op("Add", y, toy.op("Gather", noise(12, 4), toy.x))
    same(toy, y, arrays=[np.array([[0, 3, 7]])], later=[[np.array([[-1, -9, 2]])]])
    assert bool(same.refused) == (use not in ("alone", "computed"))
