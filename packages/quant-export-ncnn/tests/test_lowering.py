"""The rules and the float passes against ONNX Runtime: rule by rule, and on random graphs."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from lowered import MANY, SETTINGS
from quant_export_ncnn._frontends.onnx.lower.lowering import fits_ncnn
from toys import Toy, noise


def factored(draw, size):
    """The size as a product of up to six numbers, in any order."""
    sizes = []
    for _ in range(draw(st.integers(0, 5))):
        sizes.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0][:6])))
        size //= sizes[-1]
    return draw(st.permutations([*sizes, size]))


def random_step(draw, toy, y, x, earlier):
    """One more op on `y`. `x` is an array of its shape, and so is the second result."""
    axis, flag = draw(st.integers(0, x.ndim - 1)), draw(st.booleans())
    size, small = x.shape[axis], x.size <= 2000
    kinds = ["reshape", "transpose"] * 3 + ["slice", "gather", "split", "reduce", "softmax"]
    kinds += ["constant", "earlier", "linear", "where", "norm"]
    match draw(st.sampled_from(kinds + ["tile", "expand", "concat", "pad"] * small)):
        case "reshape":
            return toy.op("Reshape", y, shape := factored(draw, x.size)), x.reshape(shape)
        case "transpose":
            order = draw(st.permutations(range(x.ndim)))
            return toy.op("Transpose", y, perm=order), x.transpose(order)
        case "slice":
            start, step = draw(st.integers(0, size - 1)), draw(st.sampled_from([1, 2, 3, -1, -2]))
            end = size if step > 0 else -size - 1
            kept = np.arange(size)[start:end:step]
            return toy.op("Slice", y, [start], [end], [axis], [step]), x.take(kept, axis)
        case "gather":
            kept = draw(
                st.lists(st.integers(-size, size - 1), min_size=1, max_size=24 if small else 3)
            )
            return toy.op("Gather", y, kept, axis=axis), x.take(kept, axis)
        case "split" if size > 1:
            parts = toy.op("Split", y, [size // 2, size - size // 2], axis=axis, outputs=2)
            return parts[flag], np.split(x, [size // 2], axis)[flag]
        case "reduce":
            axes = sorted(draw(st.sets(st.integers(0, x.ndim - 1), min_size=1, max_size=3)))
            kind = draw(st.sampled_from(["Mean", "Max", "Sum", "L2", "LogSumExp"]))
            keep = flag or len(axes) == x.ndim
            return toy.op(f"Reduce{kind}", y, axes, keepdims=keep), x.sum(
                tuple(axes), keepdims=keep
            )
        case "softmax":
            return toy.op("Softmax" if flag else "LogSoftmax", y, axis=axis), x
        case "constant":
            shape = [size if draw(st.booleans()) else 1 for size in x.shape[axis:]]
            operands = [y, noise(*shape)][:: -1 if flag else 1]
            return toy.op(draw(st.sampled_from(["Add", "Sub", "Mul", "Min"])), *operands), x
        case "earlier" if like := [name for name, size in earlier if size == x.size]:
            return toy.op("Sub", y, toy.op("Reshape", draw(st.sampled_from(like)), x.shape)), x
        case "linear" if x.shape[-1] < 100:
            weight = toy.random(draw(st.integers(1, 9)), x.shape[-1]).T
            return toy.op("Add", toy.op("MatMul", y, weight), weight[0]), x @ weight
        case "where":
            return toy.op("Where", noise(*x.shape[axis:]) > 0, y, toy.op("Tanh", y)), x
        case "norm":
            return toy.op(
                "LayerNormalization", y, noise(*x.shape[axis:]), axis=axis, epsilon=0.1
            ), x
        case "tile":
            repeats = [1 + (index == axis) for index in range(x.ndim)]
            return toy.op("Tile", y, repeats), np.tile(x, repeats)
        case "expand":
            shape = [3 if size == 1 else size for size in x.shape]
            return toy.op("Expand", y, shape), np.broadcast_to(x, shape)
        case "concat":
            return toy.op("Concat", y, toy.op("Neg", y), axis=axis), np.concatenate([x, x], axis)
        case "pad":
            mode = draw(st.sampled_from(["constant", "edge"] + ["reflect"] * (size > 2)))
            sides = [(1, 2) if index == axis else (0, 0) for index in range(x.ndim)]
            return toy.op("Pad", y, np.transpose(sides).ravel(), 0.5, mode=mode), np.pad(x, sides)
    return toy.op("Tanh", y), x


@settings(SETTINGS, max_examples=MANY or 400)
@given(st.data())
def test_random_graphs(same, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 16]), min_size=1, max_size=4))
    toy, x, earlier = Toy(shape), np.zeros(shape), []
    y = toy.x
    for _ in range(data.draw(st.integers(1, 7))):
        earlier.append((y, x.size))
        y, x = random_step(data.draw, toy, y, x, earlier)
    same(toy, y if fits_ncnn(x.shape) else toy.op("Reshape", y, [-1]))


@SETTINGS
@given(st.data())
def test_any_order_of_seven_axes(same, data):
    toy, order = Toy((24, 12, 10)), data.draw(st.permutations(range(7)))
    y = toy.op("Transpose", toy.op("Reshape", toy.x, [2, 3, 4, 3, 4, 2, 5]), perm=order)
    same(toy, toy.op("Reshape", y, [-1, 16]))


@settings(SETTINGS, max_examples=MANY or 300)
@given(st.data())
def test_every_window(same, data):
    def some(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(rank)]

    rank = data.draw(st.integers(1, 3))
    kind = data.draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
    toy, kernel = Toy((data.draw(st.integers(1, 3 if rank < 3 else 1)), 4, *some(5, 8))), some(1, 3)
    options, weights = {"kernel_shape": kernel, "strides": some(1, 3)}, []
    if padding := data.draw(st.sampled_from([None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        # ONNX Runtime departs from the standard where a stride is longer than the kernel.
        options |= {"auto_pad": padding, "strides": np.minimum(options["strides"], kernel).tolist()}
    else:
        pads = np.minimum([some(0, 2), some(0, 2)], np.subtract(kernel, 1))
        options |= {"pads": pads.ravel().tolist(), "dilations": some(1, 2)}
    if "Conv" in kind:
        groups = options["group"] = data.draw(st.sampled_from([1, 2, 4]))
        weights = [toy.random(4, 4 // groups, *kernel), toy.random(4)]
    elif not padding:
        options["ceil_mode"] = data.draw(st.integers(0, 1))
        options |= {"count_include_pad": data.draw(st.integers(0, 1))} if "Av" in kind else {}
    same(toy, toy.op("Flatten", toy.op(kind, toy.x, *weights, **options)))


@settings(SETTINGS, max_examples=MANY or 200)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.lists(st.sampled_from([2, 4, 8, 16]), min_size=4, max_size=4),
)
def test_every_mode_of_resize(same, mode, transform, nearest, sizes):
    toy = Toy((1, 8, *sizes[:2]))
    options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": nearest}
    same(toy, toy.op("Resize", toy.x, "", "", [1, 8, *sizes[2:]], **options))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {}),
        ("RNN", 1, {}),
    ],
)
def test_recurrent_layers_with_their_states(same, kind, gates, options, direction, batch):
    toy, count, states = Toy((4, batch, 3)), 1 + (direction == "bidirectional"), 1 + (gates == 4)
    weights = [noise(count, gates * 5, size) / 2 for size in (3, 5)] + [noise(count, gates * 10)]
    given = [toy.input(f"state{i}", (count, batch, 5)) for i in range(states)]
    options = {"hidden_size": 5, "direction": direction, "outputs": 1 + states, **options}
    layers = same(toy, *toy.op(kind, toy.x, *weights, "", *given, **options))
    assert (kind in layers) == ("clip" not in options and (kind, len(options)) != ("GRU", 3))


@pytest.mark.parametrize("fill", [-np.inf, np.finfo("f").min, -1e4])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_row_that_is_wholly_masked_is_as_in_onnx(same, fill, is_added):
    toy, fill = Toy((1, 2, 3, 4)), np.float32(fill)
    mask = toy.input("mask", (1, 1, 3, 4), TensorProto.BOOL)
    y = toy.op("Where", mask, 0.0 if is_added else toy.x, fill)
    y = toy.op("Softmax", toy.op("Add", toy.x, y) if is_added else y)
    kept = np.array([[[[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 0, 0]]]], bool)
    same(toy, toy.op("Where", toy.op("IsNaN", y), 0.0, y), arrays=[noise(1, 2, 3, 4), kept])


def test_where_is_not_spoiled_by_infinity_on_the_other_side(same):
    toy = Toy((1, 3))
    y = toy.op("Where", toy.op("Equal", toy.x, 0.0), 7.0, toy.op("Div", 1.0, toy.x))
    same(toy, y, arrays=[np.array([[2, 0, -4]], "f")])


def test_ids_serve_both_as_indices_and_as_numbers(same):
    toy = Toy((1, 6), dtype=TensorProto.INT64)
    used = toy.op("Cast", toy.op("Not", toy.op("Equal", toy.x, 1)), to=TensorProto.INT64)
    places = toy.op("Mul", toy.op("CumSum", used, 1), used)
    rows = [toy.op("Gather", toy.random(n, 4), x) for n, x in ((50, toy.x), (9, places))]
    same(toy, toy.op("Add", *rows), arrays=[np.array([[0, 49, 7, 2, 1, 1]])])


@pytest.mark.parametrize("kind", ["Div", "Mod"])
@pytest.mark.parametrize("divisor", [3, 7, 49, -41])
def test_whole_numbers_divide_exactly(same, kind, divisor):
    toy = Toy((1, 1000), dtype=TensorProto.INT64)
    y = toy.op("Cast", toy.op(kind, toy.x, divisor), to=TensorProto.FLOAT)
    same(toy, y, arrays=[np.arange(-500, 500)[None]])


@pytest.mark.parametrize(
    "equation",
    ["bij,bjk->bik", "bij,bkj", "...ij,...kj->...ki", "bij,bjk->j", "bij,bkl->bijl", "abc->ca"],
)
def test_einsum(same, equation):
    toy = Toy((2, 3, 3))
    others = [toy.input("y", (2, 3, 3))] * ("," in equation)
    same(toy, toy.op("Einsum", toy.x, *others, equation=equation))


def test_assignment_to_a_slice(same):
    toy = Toy((1, 5, 3))
    part = toy.op("Sigmoid", toy.op("Slice", toy.x, [1], [3], [1]))
    same(toy, toy.op("ScatterND", toy.x, [[[0, 1], [0, 2]]], part))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_elements_are_gathered_by_indices_from_the_data(same, axis):
    toy = Toy((4, 5, 6))
    places = toy.op("Cast", toy.input("places", (3, 5, 2)), to=TensorProto.INT64)
    arrays = [noise(4, 5, 6), np.float32(np.arange(30).reshape(3, 5, 2) % 7 - 3)]
    same(toy, toy.op("GatherElements", toy.x, places, axis=axis), arrays=arrays)


def test_if_and_loop_on_constants_leave_no_trace(same):
    def body(nodes, inputs, outputs):
        typed = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "on": TensorProto.BOOL}
        sides = (
            [
                helper.make_tensor_value_info(x, typed.get(x, 1), () if x in typed else None)
                for x in side
            ]
            for side in (inputs, outputs)
        )
        return helper.make_graph([helper.make_node(*node) for node in nodes], "body", *sides)

    toy = Toy((1, 4))
    is_wide = toy.op("Greater", toy.op("Size", toy.x), 3)
    branches = {
        f"{k}_branch": body([(op, ["x"], [k])], [], [k])
        for k, op in (("then", "Relu"), ("else", "Neg"))
    }
    turn = body(
        [("Sin", ["a"], ["b"]), ("Identity", ["go"], ["on"])], ["i", "go", "a"], ["on", "b"]
    )
    y = toy.op("Loop", 2, True, toy.op("If", is_wide, **branches), body=turn)
    assert same(toy, y) == ["ReLU", "UnaryOp", "UnaryOp"]


def test_a_channels_last_graph_is_transposed_only_at_its_ends(same):
    toy = Toy((1, 6, 6, 3))
    y = toy.x
    for _ in range(3):
        z = toy.conv(toy.op("Transpose", y, perm=[0, 3, 1, 2]), 3, 3, bias=None)
        z = toy.op("Add", toy.op("Transpose", z, perm=[0, 2, 3, 1]), toy.random(3))
        y = toy.op("Relu", z) if y == toy.x else toy.op("Add", z, y)
    layers = same(toy, y)
    assert (layers.count("Permute"), layers.count("BinaryOp")) == (2, 2)


def test_what_old_opsets_spell_out_becomes_one_layer_each(same):
    toy = Toy((1, 5, 8))
    centred = toy.op("Sub", toy.x, toy.op("ReduceMean", toy.x, axes=[-1]))
    variance = toy.op("ReduceMean", toy.op("Pow", centred, 2.0), axes=[-1])
    y = toy.op("Div", centred, toy.op("Sqrt", toy.op("Add", variance, 1e-5)))
    y = toy.op("MatMul", toy.op("Add", toy.op("Mul", y, noise(8)), noise(8)), toy.random(8, 8))
    bent = toy.op("Add", toy.op("Erf", toy.op("Div", y, 2**0.5)), 1.0)
    y = toy.op("Mul", toy.op("Mul", y, bent), 0.5)
    assert same(toy, y, opset=9) == ["LayerNorm", "InnerProduct", "GELU"]


def test_a_curve_that_is_only_near_a_known_one_stays_as_it_is(same):
    toy = Toy((1, 64))
    y = toy.op("Mul", toy.x, toy.op("Sigmoid", toy.op("Mul", toy.x, 1.702)))
    assert same(toy, y) == ["BinaryOp", "Sigmoid", "BinaryOp"]


def test_outputs_may_repeat_an_input_or_each_other(same):
    toy = Toy((1, 4))
    y = toy.op("Relu", toy.x)
    same(toy, toy.op("Identity", toy.x), y, toy.op("Identity", y), toy.op("Neg", y))


def test_an_op_that_onnx_defines_by_others(same):
    toy = Toy((1, 2, 5, 4))
    keys, values = (toy.input(name, (1, 2, 5, 4)) for name in "kv")
    assert onnx.defs.has("Attention", 23)
    same(toy, toy.op("Attention", toy.x, keys, values, is_causal=1), opset=23)


@pytest.mark.parametrize("opset", [9, 11])
def test_constants_are_computed_as_their_opset_has_it(same, opset):
    toy = Toy((1, 4, 6))
    size = toy.op("Unsqueeze", toy.op("Gather", toy.op("Shape", toy.x), 2), axes=[0])
    assert same(
        toy, toy.op("Reshape", toy.x, toy.op("Concat", size, [-1], axis=0)), opset=opset
    ) == ["Reshape"]


@SETTINGS
@given(st.data())
def test_padding_and_constants_around_a_convolution_are_folded_into_it(same, data):
    toy, sides = Toy((1, 4, 6, 7)), data.draw(st.lists(st.integers(0, 2), min_size=4, max_size=4))
    y = toy.op("Pad", toy.x, [0, 0, *sides[:2], 0, 0, *sides[2:]])
    y = toy.conv(
        y,
        4,
        4,
        group=data.draw(st.sampled_from([1, 4])),
        bias=data.draw(st.sampled_from([True, None])),
    )
    for kind in data.draw(st.lists(st.sampled_from(["Add", "Sub", "Mul", "Div"]), max_size=4)):
        constant = noise(4, 1, 1, seed=len(toy.nodes)) if data.draw(st.booleans()) else -1.5
        y = toy.op(kind, y, constant)
    assert same(toy, toy.op("Relu", y), batch_axis=0) in (["Convolution"], ["ConvolutionDepthWise"])


@pytest.mark.parametrize("sizes", [[4, 4], [3, 1, 4]])
def test_a_shuffle_and_a_split_are_one_layer_each(same, sizes):
    toy = Toy((1, 8, 5, 5))
    y = toy.op("Transpose", toy.op("Reshape", toy.x, [1, 2, 4, 5, 5]), perm=[0, 2, 1, 3, 4])
    parts = toy.op("Split", toy.op("Reshape", y, [1, 8, 5, 5]), sizes, axis=1, outputs=len(sizes))
    layers = same(
        toy, *(toy.conv(x, size, 2) for x, size in zip(parts, sizes, strict=True)), batch_axis=0
    )
    assert [x for x in layers if x != "Convolution"] == ["ShuffleChannel", "Slice"]


@pytest.mark.parametrize("mask", [None, (1, 1, 5, 7), (1, 3, 5, 7)])
@pytest.mark.parametrize("target", ["x86", "armv8.2"])
def test_attention_is_fused_only_where_that_pays(same, target, mask):
    toy = Toy((1, 3, 5, 8))
    keys, values = toy.input("keys", (1, 3, 7, 8)), toy.input("values", (1, 3, 7, 4))
    y = toy.op("Div", toy.op("MatMul", toy.x, toy.op("Transpose", keys, perm=[0, 1, 3, 2])), 3.0)
    y = toy.op("Add", y, toy.input("mask", mask)) if mask else y
    layers = same(toy, toy.op("MatMul", toy.op("Softmax", y), values), target=target, batch_axis=0)
    assert ("SDPA" in layers, "Softmax" in layers) == (target == "x86", target != "x86")
