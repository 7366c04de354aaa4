"""Dynamic axes: a model is right at every size that its conditions allow, and they allow enough."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from lowered import MANY, SETTINGS, NotLoweredError
from quant_export_ncnn._data.conditions import first_unmet, simplify
from quant_export_ncnn._frontends.onnx.lower.sizes import Assumptions, Size, bounds, larger, smaller
from toys import Toy, noise

END = 2**63 - 1
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 12, 17, 33, 70]
PLANES = [(1, 1), (2, 3), (4, 4), (5, 8), (7, 7), (8, 16), (9, 6), (12, 12), (16, 11), (24, 33)]


def size_of(toy, y, axis):
    """As a vector of one value."""
    return toy.op("Gather", toy.op("Shape", y), [axis])


def scalar(toy, size):
    return toy.op("Squeeze", size, [0])


def joined(toy, *sizes):
    return toy.op("Concat", *([x] if isinstance(x, int) else x for x in sizes), axis=0)


def random_step(draw, toy, y, earlier):
    """One more op on `y`, which has four axes and keeps its 4 channels."""
    axis, flag, few = draw(st.integers(2, 3)), draw(st.booleans()), st.integers(1, 3)
    size, places = size_of(toy, y, axis), st.sampled_from([0, 1, 2, 5, -1, -2, -5])
    match draw(st.sampled_from(STEPS)):
        case "slice":
            step = draw(st.sampled_from([1, 1, 2, 3, -1, -2]))
            end = draw(places | st.just(END if step > 0 else -END))
            return toy.op("Slice", y, [draw(places)], [end], [axis], [step])
        case "half":
            half = toy.op("Div", toy.op("Add", size, [1]), [2])
            return toy.op(
                "Slice", y, *([[0], half] if flag else [toy.op("Neg", half), [END]]), [axis]
            )
        case "gather":
            return toy.op("Gather", y, draw(st.lists(places, min_size=1, max_size=3)), axis=axis)
        case "pad":
            mode, sides = draw(st.sampled_from(["constant", "edge", "reflect", "wrap"])), [0] * 8
            sides[axis], sides[4 + axis] = draw(st.integers(0, 2)), draw(st.integers(0, 2))
            return toy.op("Pad", y, sides, 0.5, mode=mode)
        case "pad to a multiple":
            amount = toy.op("Mod", toy.op("Neg", size), [draw(few) + 1])
            return toy.op("Pad", y, joined(toy, 0, amount), 0.5, [axis])
        case "window":
            kind = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
            kernel = [draw(few), draw(few)]
            strides = [min(draw(few), k + 1) for k in kernel]
            options = {"kernel_shape": kernel, "strides": strides}
            if flag:
                options["auto_pad"] = draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER"]))
            else:
                options["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
                # A window with gaps may miss every value, for which ONNX defines no result.
                is_padded = "Pool" in kind and any(options["pads"])
                options["dilations"] = [1 if is_padded else draw(st.integers(1, 2))] * 2
                options |= {} if "Conv" in kind else {"ceil_mode": draw(st.booleans())}
            options |= {"count_include_pad": draw(st.booleans())} if "Av" in kind else {}
            return toy.op(kind, y, *([toy.random(4, 4, *kernel)] * ("Conv" in kind)), **options)
        case "scale":
            scales = [1.0, 1, *(draw(st.sampled_from([1, 2, 3, 0.5])) for _ in range(2))]
            mode = "nearest" if flag else "linear"
            transform = draw(st.sampled_from(["half_pixel", "asymmetric", "align_corners"]))
            return toy.op(
                "Resize", y, "", scales, mode=mode, coordinate_transformation_mode=transform
            )
        case "resize like":
            other = draw(st.sampled_from(earlier))
            return toy.op(
                "Add", toy.op("Resize", y, "", "", toy.op("Shape", other), mode="linear"), other
            )
        case "earlier":
            return toy.op("Sub", y, draw(st.sampled_from(earlier)))
        case "transpose":
            return toy.op("Transpose", y, perm=[0, 1, 3, 2])
        case "tokens":
            rows = toy.op("Transpose", toy.op("Reshape", y, [1, 4, -1]), perm=[0, 2, 1])
            rows = toy.op("LayerNormalization", rows, noise(4), epsilon=0.1) if flag else rows
            rows = toy.op("Transpose", toy.op("MatMul", rows, toy.random(4, 4)), perm=[0, 2, 1])
            return toy.op("Reshape", rows, toy.op("Shape", y))
        case "flatten":
            return toy.op("Reshape", y, [1, 4, 1, -1] if flag else [1, 4, -1, 2])
        case "reduce":
            kind = draw(st.sampled_from(["Mean", "Max", "Sum", "L2"]))
            reduced = toy.op(f"Reduce{kind}", y, [axis])
            return toy.op("Expand", reduced, toy.op("Shape", y)) if flag else reduced
        case "softmax":
            return toy.op("Softmax" if flag else "LogSoftmax", y, axis=axis)
        case "tile":
            return toy.op("Tile", y, [1, 1, draw(few), draw(few)])
        case "concat":
            return toy.op("Concat", y, toy.op("Neg", y), axis=axis)
        case "blocks":
            blocks = toy.op("SpaceToDepth", y, blocksize=2)
            return toy.op("DepthToSpace", blocks, blocksize=2, mode="CRD")
        case "positions":
            numbers = toy.op("Range", 0, scalar(toy, size_of(toy, y, 3)), 1)
            numbers = toy.op("Min", numbers, 5) if flag else numbers
            return toy.op("Add", y, toy.op("Gather", noise(20), numbers))
        case "length":
            return toy.op("Div", y, toy.op("Cast", size, to=TensorProto.FLOAT))
        case "triangle":
            return toy.op("Trilu", y, draw(places), upper=flag)
        case "sums":
            return toy.op("CumSum", y, axis, reverse=flag, exclusive=draw(st.booleans()))
    return toy.op("InstanceNormalization", y, noise(4), noise(4, seed=2), epsilon=0.1)


STEPS = [
    *("slice", "half", "gather", "pad", "pad to a multiple", "scale", "resize like", "earlier"),
    *("transpose", "tokens", "flatten", "reduce", "softmax", "tile", "concat", "blocks", "length"),
    *("positions", "triangle", "sums", "norm", "window", "window", "window"),
]


@settings(SETTINGS, max_examples=MANY or 250)
@given(st.data())
def test_random_graphs_at_random_sizes(same, data):
    toy = Toy((1, 4, "height", "width"))
    earlier, first = [toy.x], [noise(1, 4, *data.draw(st.sampled_from(PLANES)))]
    for _ in range(data.draw(st.integers(1, 4))):
        earlier.append(random_step(data.draw, toy, earlier[-1], earlier))
        assume(same.is_valid(toy, earlier[-1], first))  # ONNX Runtime may crash on an empty value.
    try:
        same(toy, earlier[-1], arrays=first)
    except NotLoweredError as error:
        # The first is a limit of ncnn's. ONNX Runtime alone takes the second.
        assume("longer expression" not in str(error) and "kernel does not fit" not in str(error))
        raise
    for sample in ([noise(1, 4, *x)] for x in PLANES):
        if not first_unmet(same.conditions, sample):
            same.compare_later(sample)


def bound(toy):
    return toy.op("Slice", toy.x, [0], [8], [1])


def last_few(toy):
    return toy.op("Slice", toy.x, [-4], [END], [1])


def every_other(toy):
    return toy.op("Slice", toy.x, [0], [END], [1], [2])


def clamped_positions(toy):
    numbers = toy.op("Range", 0, scalar(toy, size_of(toy, toy.x, 1)), 1)
    return toy.op("Add", toy.x, toy.op("Gather", noise(9, 4), toy.op("Min", numbers, 8)))


def table_of_positions(toy):
    numbers = toy.op("Slice", np.arange(40)[None], [0], size_of(toy, toy.x, 1), [1])
    return toy.op("Add", toy.x, toy.op("Gather", noise(40, 4), numbers))


def causal_attention(toy):
    scores, size = toy.op("Einsum", toy.x, toy.x, equation="bic,bjc->bij"), size_of(toy, toy.x, 1)
    fill = toy.op("Expand", -np.inf, joined(toy, size, size))
    weights = toy.op("Softmax", toy.op("Add", scores, toy.op("Trilu", fill, 1)))
    return toy.op("MatMul", weights, toy.x)


def in_threes(toy):
    return toy.op("Reshape", toy.x, [1, -1, 12])


def same_convolution(toy):
    columns = toy.op("Transpose", toy.x, perm=[0, 2, 1])
    return toy.op("Conv", columns, toy.random(3, 4, 5), strides=[3], auto_pad="SAME_UPPER")


def branch_on_the_length(toy):
    is_long = toy.op("Greater", size_of(toy, toy.x, 1), [7])
    return toy.op("Where", is_long, toy.x, toy.op("Neg", toy.x))


def spectrum(toy):
    wave = toy.op("Reshape", toy.x, [1, -1, 1])
    return toy.op("STFT", wave, 3, noise(8), 8)


@pytest.mark.parametrize(
    ("build", "conditions"),
    [
        *((x, []) for x in (bound, last_few, every_other, clamped_positions, causal_attention)),
        (same_convolution, []),
        (table_of_positions, ["in0.shape[1] <= 40"]),
        (in_threes, ["in0.shape[1] % 3 == 0"]),
        (spectrum, ["in0.shape[1] >= 2"]),
    ],
)
@pytest.mark.parametrize("first", [3, 12])
def test_no_length_is_refused_that_onnx_takes(same, build, conditions, first):
    toy = Toy((1, "length", 4))
    same(toy, build(toy), arrays=[noise(1, first, 4)], later=[[noise(1, n, 4)] for n in LENGTHS])
    assert (same.conditions, same.refused) == (conditions, [])


@pytest.mark.parametrize("kind", ["Conv", "AveragePool"])
@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
def test_a_stride_far_above_the_kernel_is_right_or_refused(same, kind, side):
    toy = Toy((1, 4, 1, "width"))
    weights = [toy.random(4, 4, 1, 1)] * (kind == "Conv")
    y = toy.op(kind, toy.x, *weights, kernel_shape=[1, 1], strides=[1, 5], auto_pad=side)
    later = [[noise(1, 4, 1, n)] for n in range(1, 11)]
    same(toy, y, arrays=[noise(1, 4, 1, 6)], later=later)
    assert 0 < len(same.refused) <= 6


def test_a_branch_on_a_size_is_a_condition(same):
    toy = Toy((1, "length", 4))
    later = [[noise(1, n, 4)] for n in LENGTHS]
    same(toy, branch_on_the_length(toy), arrays=[noise(1, 12, 4)], later=later)
    assert same.conditions == ["in0.shape[1] >= 8"]


def test_a_skip_connection_needs_multiples_and_no_expression(same):
    toy = Toy((1, 4, "height", "width"))
    y = toy.op("MaxPool", toy.x, kernel_shape=[4, 4], strides=[4, 4])
    y = toy.op("Concat", toy.op("Resize", y, "", [1.0, 1, 4, 4]), toy.x, axis=1)
    later = [[noise(1, 4, *x)] for x in PLANES]
    layers = same(toy, y, arrays=[noise(1, 4, 8, 8)], later=later, batch_axis=0)
    assert (layers, same.refused) == (["Pooling", "Interp", "Concat"], [])
    assert same.conditions == ["in0.shape[2] % 4 == 0", "in0.shape[3] % 4 == 0"]


FORMULAS = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-9, 9).map(str),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%"]), st.integers(1, 8))
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
    ),
    max_leaves=6,
)


@settings(SETTINGS, max_examples=MANY or 300)
@given(FORMULAS)
def test_a_size_is_its_formula_and_stays_within_its_bounds(formula):
    axes = {name: Assumptions().axis("in0", axis, 5) for axis, name in enumerate("ab")}
    size = eval(formula, {"min": smaller, "max": larger, **axes})
    assert (size.value if isinstance(size, Size) else size) == eval(formula, {"a": 5, "b": 5})
    for a, b in itertools.product([1, 2, 3, 8, 13], repeat=2):
        value = eval(formula, {"a": a, "b": b})
        assert first_unmet([f"{size} == {value}"], [np.empty((a, b))]) is None
        assert bounds(size)[0] <= value <= bounds(size)[1]


@pytest.mark.parametrize(
    "text", ["__import__('os')", "in0.dump('x')", "in7.min() < 1", "1 +", "2 ** 9 ** 9 ** 9"]
)
def test_a_condition_runs_no_code(text):
    with pytest.raises(ValueError, match=r"malformed|cannot be evaluated"):
        first_unmet([text], [np.zeros(1)])


def test_conditions_on_two_axes_or_of_no_short_form_stay_as_they_are():
    given = ["in0.shape[1] != 7", "in0.shape[2] * in0.shape[3] == 196"]
    assert simplify(given) == given
