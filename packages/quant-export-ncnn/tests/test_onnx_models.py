"""ONNX files as exporters write them, and as they get damaged."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, run
from toys import Toy, contents, in_ncnn, in_onnx, noise, quantize, shipped_sqnr, sqnr

NAMES = [
    ("with space", "/a/b/Conv", "слой_卷积"),
    ("x_param_0", "n" * 300, "[bold]odd*"),
    ("node_1", "value_0", "line\nbreak"),
]


@pytest.mark.parametrize("names", NAMES)
def test_names_have_no_effect_and_are_reported(path, out, samples, baseline, names):
    report = quantize(toys.classifier(path, names=names), samples, out)
    assert contents(out)["model.bin"] == contents(baseline)["model.bin"]
    assert shipped_sqnr(path, out, samples[0]) > 30
    assert tuple(layer["onnx_nodes"][0] for layer in report["layers"]) == names
    report = quantize(path, samples, out, keep_float=names[2])
    assert [layer["precision"] for layer in report["layers"]] == ["int8", "int8", "float"]


def test_a_name_that_is_not_utf8_is_refused_as_onnx_demands(classifier, path, out, samples):
    path.write_bytes(classifier.read_bytes().replace(b"Relu1", b"\xbe\xed\xbb\xfd1"))
    with pytest.raises(QuantizeError, match=r"toy\.onnx is not a valid model.*not UTF-8"):
        quantize(path, samples, out)


def test_a_tensor_that_nothing_makes_is_named(path, out, samples):
    toy = Toy()
    toy.save(path, toy.op("Add", toy.conv(toy.x, 3, 4), "ghost"))
    with pytest.raises(QuantizeError, match="not a valid model: nothing makes the tensor 'ghost'"):
        quantize(path, samples, out)


def test_a_scalar_input_works(path, out, samples):
    toy = Toy()
    toy.save(path, toy.op("Mul", toy.conv(toy.x, 3, 4), toy.input("gain", ()), name="y"))
    data = {"x": samples, "gain": noise(8)}
    quantize(path, data, out)
    expected = in_onnx(path, samples[2:3], np.array(data["gain"][2]))[0]
    assert sqnr(expected, run(out, data)[2]["y:0"]) > 30


def test_a_layer_that_the_ncnn_wheel_is_built_without_is_named(path, out, samples):
    toy = Toy()
    y = toy.op("Cast", toy.op("ArgMax", toy.conv(toy.x, 3, 4), axis=1), to=TensorProto.FLOAT)
    with pytest.raises(QuantizeError, match=r"its ArgMax node 'ArgMax1'.*--outputs Conv0:0"):
        quantize(toy.save(path, y), samples, out)


def test_layers_that_share_constants_all_survive(path, out, samples):
    toy = Toy()
    gain = toy.op("Constant", value=numpy_helper.from_array(toy.random(1, 3, 1, 1)))
    y = toy.x
    for _ in range(2):
        y = toy.op("Add", toy.op("Mul", toy.op("Tanh", toy.conv(y, 3, 3)), gain), y)
    quantize(toy.save(path, y), samples, out)
    assert shipped_sqnr(path, out, samples[0]) > 30


def test_layers_are_named_through_folded_batchnorm_and_shared_weights(path, out, samples):
    toy = Toy()
    y = toy.conv(toy.x, 3, 8, name="folded")
    gamma = np.float32([0, -1, 2, 3, 0.5, 1, 1, 4])
    y = toy.op(
        "Relu", toy.op("BatchNormalization", y, gamma, toy.random(8), toy.random(8), gamma**2 + 1)
    )
    y = toy.op("Relu", toy.conv(y, 8, 8, name="once"))
    y = toy.conv(y, 8, 8, weight="once.input1", name="twice")
    report = quantize(toy.save(path, y), samples, out)
    assert [x["onnx_nodes"] for x in report["layers"]] == [["folded"], ["once"], ["twice"]]


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_works_from_any_directory(tmp_path, out, samples, baseline, one_file):
    (tmp_path / "my модель").mkdir()
    options = {"all_tensors_to_one_file": one_file, "location": "weights.dat", "size_threshold": 0}
    model = toys.classifier(tmp_path / "my модель/m.onnx", save_as_external_data=True, **options)
    before = sorted(model.parent.iterdir())
    quantize(model, samples, out)
    assert contents(out) == contents(baseline)
    assert sorted(model.parent.iterdir()) == before


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_damaged_external_data_is_named(path, out, samples, damage):
    toys.classifier(path, save_as_external_data=True, location="weights.dat")
    data = path.with_name("weights.dat")
    data.unlink() if damage == "missing" else data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(QuantizeError, match=r"external data.*weights\.dat"):
        quantize(path, samples, out)


@pytest.mark.parametrize("opset", [9, 11, 21, onnx.defs.onnx_opset_version()])
def test_old_and_new_opsets_give_the_same_model(path, out, samples, baseline, opset):
    quantize(toys.classifier(path, opset=opset), samples, out)
    assert contents(out) == contents(baseline)


def test_weights_listed_as_inputs_are_not_inputs(classifier, path, out, samples, baseline):
    model = onnx.load(classifier)
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    onnx.save(model, path)
    quantize(path, samples, out)
    assert contents(out) == contents(baseline)


def test_a_float16_model_works(classifier, path, out, samples):
    model = onnx.load(classifier)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name)
        )
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    onnx.save(model, path)
    quantize(path, samples, out)
    assert shipped_sqnr(classifier, out, samples[0]) > 30


@pytest.mark.parametrize("batch", ["batch", None, 4])
def test_any_batch_size_gives_the_model_for_one_sample(path, out, samples, classifier, batch):
    report = quantize(toys.classifier(path, (batch, 3, 16, 16)), samples, out)
    assert report["calibration"]["samples"] == 8
    assert report["outputs"][0]["shape"] == [1, 10]
    assert shipped_sqnr(classifier, out, samples[0]) > 30


def size_dependent_toy(path):
    """Flattens by its own shape, which a static conversion would freeze."""
    toy = Toy(("batch", 3, "height", "width"))
    y = toy.conv(toy.op("Relu", toy.conv(toy.x, 3, 8, strides=[2, 2])), 8, 4)
    size = toy.op("Shape", y)
    height, width = (toy.op("Slice", size, [axis], [axis + 1]) for axis in (2, 3))
    target = toy.op("Concat", [1, 4], toy.op("Mul", height, width), axis=0)
    return toy.save(path, toy.op("Reshape", y, target))


def test_dynamic_sizes_are_right_where_calibration_never_was(path, out):
    report = quantize(size_dependent_toy(path), noise(4, 3, 16, 16), out)
    assert report["inputs"][0]["shape"] == [1, 3, None, None]
    assert report["outputs"][0]["shape"] == [1, 4, None]
    for size in [(9, 41), (50, 12)]:
        assert shipped_sqnr(path, out, noise(3, *size)) > 30
    assert run(out, [noise(3, 10, 6)])[0][report["outputs"][0]["onnx_name"]].shape == (1, 4, 15)


def test_samples_of_different_sizes_are_each_checked(path, out):
    data = [noise(3, 8 + index, 30 - index, seed=index) for index in range(7)]
    report = quantize(size_dependent_toy(path), data, out)
    assert report["calibration"]["samples"] == 7
    assert report["float_check"]["samples"] >= 7
    assert shipped_sqnr(path, out, data[6]) > 30


def test_a_late_sample_of_a_size_that_the_model_cannot_take_is_named(path, out):
    toy = Toy((1, 3, "height", "width"))
    up = toy.op("Resize", toy.conv(toy.x, 3, 3, strides=[2, 2]), "", [1.0, 1, 2, 2])
    toy.save(path, toy.op("Add", up, toy.x, name="the skip"))
    with pytest.raises(QuantizeError, match=r"shape\[2\] % 2 == 0.*data\[6\].*\[1, 3, 9, 9\]"):
        quantize(path, [*noise(6, 3, 8, 8), noise(3, 9, 9)], out)


def test_axes_that_are_dynamic_only_in_name_do_not_freeze_the_others(path, out, samples):
    toy = Toy((None, None, None, None))
    quantize(toy.save(path, toy.conv(toy.x, 3, 4)), samples, out)
    assert run(out, [noise(3, 5, 7)])[0]["Conv0:0"].shape == (1, 4, 5, 7)


def test_a_model_that_runs_at_one_size_only_says_so(path, out, samples):
    toy = Toy((1, 3, "height", "width"))
    toy.save(path, toy.linear(toy.op("Flatten", toy.conv(toy.x, 3, 2)), 512, 4))
    with pytest.warns(QuantizeWarning, match=r"right only for \[1, 3, 16, 16\]"):
        assert quantize(path, samples, out)["inputs"][0]["shape"] == [1, 3, 16, 16]


def test_freezing_a_size_that_cannot_stay_dynamic_needs_consent(path, out, samples):
    toy = Toy((1, 3, "height", "width"))
    options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    toy.save(path, toy.op("Resize", toy.conv(toy.x, 3, 4), "", [1.0, 1, 2, 2], **options))
    with pytest.raises(QuantizeError, match="add --shape x=1,3,16,16"):
        quantize(path, samples, out)
    with pytest.warns(QuantizeWarning, match="right only for"):
        quantize(path, samples, out, shape={"x": (1, 3, 16, 16)})
    assert shipped_sqnr(path, out, samples[0]) > 30


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 8, 8), r"does not fit the input 'x', which is \[1, 3, 16, 16\]"),
        ((16, 16), "does not fit"),
        ({"image": (1, 3, 16, 16)}, r"'image', but the model's inputs are \['x'\]"),
        ((1, 3, 0, 16), "above 0"),
    ],
)
def test_a_wrong_shape_option_is_explained(classifier, samples, out, shape, message):
    with pytest.raises(QuantizeError, match=message):
        quantize(classifier, samples, out, shape=shape)


def test_an_input_of_unknown_rank_needs_a_shape(path, out, samples):
    toy = Toy(None)
    toy.save(path, toy.conv(toy.x, 3, 4))
    with pytest.raises(QuantizeError, match="--shape x="):
        quantize(path, samples, out)
    quantize(path, samples, out, shape=(1, 3, 16, 16))
    assert shipped_sqnr(path, out, samples[0]) > 30


def test_integer_inputs_and_recurrent_state_come_from_an_npz(path, out, tmp_path):
    toy = Toy(("batch", 5), "token ids", TensorProto.INT64)
    mask = toy.input("mask", ("batch", 5, 1), TensorProto.INT64)
    state = toy.input("state", (1, "batch", 6))
    y = toy.op("Gather", toy.random(20, 8), toy.x, name="embedding")
    y = toy.op("Transpose", toy.op("Mul", y, toy.op("Cast", mask, to=1)), perm=[1, 0, 2])
    weights = toy.random(18, 8)[None], toy.random(18, 6)[None], toy.random(1, 36)
    attributes = {"hidden_size": 6, "linear_before_reset": 1, "name": "gru", "outputs": 2}
    steps, last = toy.op("GRU", y, *weights, "", state, **attributes)
    y = toy.op("Flatten", toy.op("Transpose", toy.op("Squeeze", steps, [1]), perm=[1, 0, 2]))
    toy.save(path, toy.linear(y, 30, 12, name="head"), last)
    data = {
        "state": noise(9, 1, 1, 6),
        "token ids": toy.rng.integers(0, 20, (9, 5)),
        "mask": toy.rng.integers(0, 2, (9, 5, 1)),
        "labels": np.arange(9),
    }
    np.savez(tmp_path / "data.npz", **data)
    report = quantize(path, tmp_path / "data.npz", out)
    assert [(x["ncnn_name"], x["onnx_name"], x["ncnn_dtype"]) for x in report["inputs"]] == [
        ("in0", "token ids", "int32"),
        ("in1", "mask", "float32"),
        ("in2", "state", "float32"),
    ]
    assert [x["precision"] for x in report["layers"]] == ["int8"] * 3
    expected = in_onnx(path, data["token ids"][:1], data["mask"][:1], data["state"][0])
    for wanted, actual in zip(expected, run(out, tmp_path / "data.npz")[0].values(), strict=True):
        assert wanted.shape == actual.shape
        assert sqnr(wanted, actual) > 30


def test_outputs_keep_the_onnx_order(path, out, samples):
    toy = Toy()
    early = toy.conv(toy.x, 3, 4, name="early")
    report = quantize(toy.save(path, toy.conv(early, 4, 6, name="late"), early), samples, out)
    assert [(x["ncnn_name"], x["onnx_name"]) for x in report["outputs"]] == [
        ("out0", "late:0"),
        ("out1", "early:0"),
    ]
    assert (
        sqnr(in_onnx(path, samples[:1])[1], in_ncnn(out / "model.param", samples[0], "out1")) > 30
    )


def test_an_unused_input_works(path, out, samples):
    toy = Toy()
    toy.input("unused", (1, 2))
    quantize(toy.save(path, toy.conv(toy.x, 3, 4)), {"x": samples, "unused": noise(8, 2)}, out)
    assert (
        sqnr(in_onnx(path, samples[:1], noise(1, 2))[0], in_ncnn(out / "model.param", samples[0]))
        > 30
    )


@pytest.mark.parametrize("content", [b"", b"not a model", "half"])
def test_a_file_that_is_not_a_whole_model_is_named(classifier, path, out, samples, content):
    path.write_bytes(classifier.read_bytes()[:3000] if content == "half" else content)
    with pytest.raises(QuantizeError, match=r"toy\.onnx is truncated or not an ONNX model"):
        quantize(path, samples, out)
    assert not out.exists()


def test_a_missing_model_is_named(path, out, samples):
    with pytest.raises(QuantizeError, match=r"toy\.onnx does not exist"):
        quantize(path, samples, out)


def test_a_model_past_2_gib_is_refused_unread(path, out, samples):
    toys.classifier(path, save_as_external_data=True)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[2].dims[0] = 2**24
    path.write_bytes(model.SerializeToString())
    with pytest.raises(QuantizeError, match="the limit is 2 GiB"):
        quantize(path, samples, out)


def test_a_model_that_computes_with_integers_is_refused(path, out, samples):
    toy = Toy()
    y = toy.op("DequantizeLinear", *toy.op("DynamicQuantizeLinear", toy.x, name="q", outputs=3))
    with pytest.raises(QuantizeError, match="integers: its node 'q'"):
        quantize(toy.save(path, toy.conv(y, 3, 4)), samples, out)


def test_nan_weights_are_named(path, out, samples):
    toy = Toy()
    toy.save(path, toy.conv(toy.x, 3, 4, weight=np.full((4, 3, 3, 3), np.nan), name="sick"))
    with pytest.raises(QuantizeError, match="node 'sick' hold NaN"):
        quantize(path, samples, out)


@pytest.mark.parametrize("position", [0, 6])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_nan_in_an_activation_names_the_layer_and_the_sample(path, out, position, at_the_end):
    toy = Toy()
    y = toy.op("Sqrt", toy.conv(toy.x, 3, 4, weight=np.ones((4, 3, 3, 3)), name="before"))
    toy.save(path, y if at_the_end else toy.conv(y, 4, 4))
    data = np.abs(noise(8, 3, 16, 16))
    data[position] *= -1
    with pytest.raises(QuantizeError, match=rf"'Sqrt1'.*after 'before'.*NaN.*data\[{position}\]"):
        quantize(path, data, out)


def test_infinity_from_a_convolution_names_it(path, out):
    toy = Toy()
    y = toy.conv(toy.x, 3, 4, weight=np.full((4, 3, 3, 3), 1e30), name="huge")
    with pytest.raises(QuantizeError, match=r"layer 'huge'.*infinity on data\[0\]"):
        quantize(toy.save(path, toy.conv(y, 4, 4)), noise(2, 3, 16, 16) * 1e20, out)


@pytest.mark.parametrize("op", ["Hardmax", "NoSuchOp"])
def test_an_op_that_cannot_be_converted_is_named(path, out, samples, op):
    toy = Toy()
    with pytest.raises(QuantizeError, match=op):
        quantize(toy.save(path, toy.op(op, toy.conv(toy.x, 3, 4))), samples, out)


def test_a_resize_that_ncnn_has_no_mode_for_converts(path, out, samples):
    toy = Toy()
    # ncnn has no such way to place the new pixels.
    attributes = {"nearest_mode": "floor", "coordinate_transformation_mode": "half_pixel"}
    y = toy.op("Resize", toy.conv(toy.x, 3, 4), "", [1.0, 1, 2, 2], name="up", **attributes)
    quantize(toy.save(path, y), samples, out)
    assert sqnr(in_onnx(path, samples[:1])[0], in_ncnn(out / "float.param", samples[0])) > 100


def test_an_empty_heat_map_is_no_mismatch_but_proves_nothing(path, out, samples):
    toy = Toy()
    toy.save(path, toy.op("Sigmoid", toy.conv(toy.x, 3, 1, bias=[-30.0])))
    with pytest.warns(QuantizeWarning, match="about zero on all"):
        quantize(path, samples, out)
    bright = samples[:1] * 30
    assert quantize(path, [*samples, *bright], out)["warnings"] == []
