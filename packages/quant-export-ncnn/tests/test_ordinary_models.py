"""Ops, layers and inputs that ordinary models have, and that ncnn has in another form."""

import numpy as np
import pytest
from onnx import TensorProto

from quant_export_ncnn import QuantizeError, QuantizeWarning, run
from toys import Toy, in_onnx, noise, param_lines, quantize, sqnr

ORT = {"domain": "com.microsoft"}


def float_sqnr(path, out, array):
    """Of the written float model against ONNX Runtime, on one sample."""
    [found] = run(out, [array], use_float=True)
    return min(map(sqnr, in_onnx(path, array), found.values()))


@pytest.mark.parametrize(
    ("groups", "parts", "has_mask"), [(1, 1, False), (2, 1, True), (2, 2, True)]
)
def test_deform_conv(same, groups, parts, has_mask):
    toy = Toy((1, 4, 7, 6))
    offsets = toy.input("offsets", (1, 12 * parts, 4, 3))
    mask = [toy.input("mask", (1, 6 * parts, 4, 3))] * has_mask
    options = {"group": groups, "offset_group": parts, "strides": [2, 2], "pads": [1, 0, 1, 1]}
    weight = toy.random(6, 4 // groups, 3, 2)
    y = toy.op("DeformConv", toy.x, weight, offsets, noise(6), *mask, **options)
    assert "DeformableConv2D" in same(toy, y)


@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(same, transform, ratio):
    toy = Toy((1, 4, 9, 8))
    options = {"output_height": 3, "output_width": 2, "sampling_ratio": ratio, "spatial_scale": 0.5}
    boxes = toy.input("boxes", (3, 4))
    y = toy.op(
        "RoiAlign", toy.x, boxes, [0, 0, 0], coordinate_transformation_mode=transform, **options
    )
    corners = np.float32([[1, 2, 9, 13], [-3, -2, 30, 7], [4, 4, 4.5, 4.2]])
    assert "ROIAlign" in same(toy, y, arrays=[noise(1, 4, 9, 8), corners])


def fused_conv(toy):
    image = toy.op("Reshape", toy.x, [1, 4, 4, 6])
    options = {"activation": "Clip", "activation_params": [-0.5, 0.4], "pads": [1] * 4}
    return toy.op("FusedConv", image, toy.random(4, 4, 3, 3), noise(4), image, **options, **ORT)


def fused_gemm(toy):
    options = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}
    rows = toy.op("Reshape", toy.x, [6, 16])
    return toy.op("FusedGemm", rows, toy.random(5, 16), noise(5), **options, **ORT)


def fused_matmul(toy):
    return toy.op("FusedMatMul", toy.x, toy.x, transB=1, alpha=0.3, **ORT)


def gelus(toy):
    y = toy.op("FastGelu", toy.op("BiasGelu", toy.x, noise(16), **ORT), noise(16), **ORT)
    return toy.op("QuickGelu", toy.op("Gelu", y, **ORT), **ORT)


def skip_norms(toy):
    vectors = [noise(16, seed=i) for i in range(3)]
    y = toy.op("SkipLayerNormalization", toy.x, toy.op("Relu", toy.x), *vectors, **ORT)
    y = toy.op("SkipSimplifiedLayerNormalization", y, toy.x, vectors[0], **ORT)
    return toy.op("SimplifiedLayerNormalization", y, vectors[1])


def encoder(toy):
    ids = toy.op(
        "Cast",
        toy.op("Mul", toy.op("Sigmoid", toy.op("Gather", toy.x, 0, axis=2)), 9.0),
        to=TensorProto.INT32,
    )
    tables = noise(9, 16), noise(8, 16, seed=2), ""
    mask = np.int32([[1, 1, 1, 1, 0, 0]])
    y, count = toy.op(
        "EmbedLayerNormalization", ids, "", *tables, noise(16), noise(16), mask, outputs=2, **ORT
    )
    return toy.op("Attention", y, toy.random(48, 16).T, noise(48), count, num_heads=2, **ORT)


@pytest.mark.parametrize(
    "build", [fused_conv, fused_gemm, fused_matmul, gelus, skip_norms, encoder]
)
def test_the_fused_ops_of_onnx_runtime(same, build):
    toy = Toy((1, 6, 16))
    assert same(toy, build(toy))


def test_a_state_of_five_axes(path, out):
    toy = Toy((2, 1, 4, 3, 8), "state")
    y = toy.conv(toy.op("Gather", toy.x, 1, axis=0), 4, 4)
    toy.save(path, toy.op("Concat", *[toy.op("Unsqueeze", y, [0])] * 2, axis=0))
    report = quantize(path, [noise(2, 1, 4, 3, 8, seed=i) for i in range(4)], out)
    assert report["inputs"][0]["ncnn_drops_axis"] == 1
    assert float_sqnr(path, out, noise(2, 1, 4, 3, 8)) > 80


def test_a_first_axis_whose_rows_meet_is_no_batch(path, out):
    toy = Toy(("n", 8))
    toy.save(path, toy.linear(toy.op("Sub", toy.x, toy.op("ReduceMean", toy.x, axes=[0])), 8, 4))
    report = quantize(path, [noise(5, 8, seed=i) for i in range(4)], out)
    assert report["inputs"][0]["shape"] == [None, 8]
    assert float_sqnr(path, out, noise(11, 8)) > 80


def test_a_ratio_that_never_varies_is_recorded_and_another_is_refused(path, out, samples):
    toy = Toy()
    ratio = toy.input("ratio", (1,))
    scales = toy.op("Concat", [1.0, 1], ratio, ratio, axis=0)
    toy.save(path, toy.conv(toy.op("Resize", toy.x, "", scales, mode="linear"), 3, 4))
    with pytest.warns(QuantizeWarning, match=r"ratio=\[0.5\]"):
        report = quantize(path, [{"x": x, "ratio": np.float32([0.5])} for x in samples], out)
    assert (report["inputs"][1]["ncnn_name"], report["inputs"][1]["fixed_value"]) == ("", [0.5])
    assert [kind for kind, _ in param_lines(out / "model.param")].count("Input") == 1
    assert run(out, samples[:1])[0].popitem()[1].shape == (1, 4, 8, 8)
    with pytest.raises(QuantizeError, match=r"right only.*0\.5"):
        run(out, [{"x": samples[0], "ratio": np.float32([0.25])}])


def test_run_refuses_a_size_that_the_conditions_rule_out(path, out):
    toy = Toy((1, "length", 4))
    toy.save(path, toy.op("MatMul", toy.op("Reshape", toy.x, [1, -1, 12]), toy.random(12, 4)))
    assert quantize(path, noise(4, 6, 4), out)["conditions"] == ["in0.shape[1] % 3 == 0"]
    assert "in0.shape[1] % 3 == 0" in (out / "report.html").read_text(encoding="utf-8")
    with pytest.raises(QuantizeError, match=r"only where in0.shape\[1\] % 3 == 0"):
        run(out, noise(1, 7, 4))


def written_as_ncnn(folder, lines, *weights):
    blobs = sum(int(line.split()[3]) for line in lines)
    (param := folder / "given.param").write_text(
        f"7767517\n{len(lines)} {blobs}\n" + "\n".join(lines)
    )
    np.concatenate([x for array in weights for x in (np.zeros(1, "f"), array)]).tofile(
        param.with_suffix(".bin")
    )
    return param


@pytest.mark.parametrize("between", ["Noop", "ReLU", None])
def test_the_focus_layer_of_ncnns_examples(tmp_path, out, samples, between):
    lines = ["Input x 0 1 x 0=16 1=16 2=3", "YoloV5Focus focus 1 1 x a"]
    lines += [f"{between} between 1 1 a b"] * bool(between)
    lines += [f"Convolution c 1 1 {'b' if between else 'a'} y 0=4 1=1 6=48"]
    quantize(written_as_ncnn(tmp_path, lines, weight := noise(48)), samples, out)
    x = samples[0].clip(0 if between == "ReLU" else None, 99)
    blocks = np.concatenate([x[:, top::2, left::2] for left in (0, 1) for top in (0, 1)])
    expected = np.einsum("oi,ihw->ohw", weight.reshape(4, 12), blocks)
    assert sqnr(expected, run(out, samples[:1], use_float=True)[0]["y"]) > 80


def test_a_convolution_of_a_pooled_vector_becomes_int8(tmp_path, out, samples):
    lines = ["Input x 0 1 x 0=16 1=16 2=3", "Pooling p 1 1 x a 4=1"]
    param = written_as_ncnn(tmp_path, [*lines, "Convolution c 1 1 a y 0=4 1=1 6=12"], noise(12))
    [layer] = quantize(param, samples, out)["layers"]
    assert (layer["type"], layer["precision"]) == ("InnerProduct", "int8")


def test_a_detection_layer_is_shipped_and_judged_by_its_boxes(tmp_path, out):
    lines = ["Input x 0 1 x 0=16 1=16 2=3", "Convolution head 1 1 x cells 0=7 1=4 3=4 6=336"]
    anchors = "-23304=2,4.0,4.0 -23305=1,0.0 -23306=1,4.0"
    lines.append(f"Yolov3DetectionOutput d 1 1 cells boxes 0=2 1=1 2=0.6 3=0.45 {anchors}")
    param, data = written_as_ncnn(tmp_path, lines, noise(336) / 5), noise(24, 3, 16, 16)
    data[::6] = 0  # Scenes in which it finds nothing.
    report = quantize(param, data, out)
    assert (report["task"]["name"], report["box_outputs"]) == ("detect", ["boxes"])
    assert report["task"]["measures"][0]["value"] > 80
    assert param_lines(out / "model.param")[-1][0] == "Yolov3DetectionOutput"
    assert quantize(param, data, out, outputs=["cells"])["box_outputs"] == []


@pytest.mark.parametrize("shape", [(1, 8), (1, 5, 8), (1, "length", 8)])
def test_an_output_that_is_read_again(path, out, shape):
    toy, data = Toy(shape), noise(4, *(5 if size == "length" else size for size in shape))
    y = toy.op("MatMul", toy.x, toy.random(8, 8))
    quantize(toy.save(path, toy.op("Tanh", y), y), data, out)
    assert float_sqnr(path, out, data[0]) > 60
