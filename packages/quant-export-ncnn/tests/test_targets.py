"""Targets, releases of ncnn, and the fast form of each layer."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layer_forms
from quant_export_ncnn import QuantizeError, QuantizeWarning, run
from quant_export_ncnn._frontends.onnx.lower.builder import Builder, Window
from quant_export_ncnn._int8.lower import lower
from quant_export_ncnn._int8.nearest import round_to_nearest
from quant_export_ncnn._int8.plan import Plan
from quant_export_ncnn._int8.qparams import symmetric
from quant_export_ncnn._model.float_model import FloatModel
from quant_export_ncnn._ncnn import weighted as w
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer, tidy
from quant_export_ncnn._options import release_of
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._passes.order import run_passes
from quant_export_ncnn._passes.rows import in_fast_forms
from quant_export_ncnn._precision.speed import least_work
from quant_export_ncnn._report.advice import next_steps
from quant_export_ncnn._report.text import summarize
from quant_export_ncnn._runtime.engine import WorkerPool
from quant_export_ncnn._targets.target import TARGETS, WITH_COSTS
from quant_export_ncnn._targets.work import by_layer, estimate
from toys import Toy, contents, in_ncnn, noise, param_lines, quantize, shipped_sqnr, sqnr

INPUT = Layer("Input", "in0", (), ("in0",))


def mobile(path):
    """A 3x3 convolution, and an inverted residual block."""
    toy = Toy((1, 32, 28, 28))
    y = toy.op("Clip", toy.conv(toy.x, 32, 64, name="dense"), 0.0, 6.0)
    y = toy.op("Clip", toy.conv(y, 64, 256, 1, name="expand"), 0.0, 6.0)
    y = toy.op("Clip", toy.conv(y, 256, 256, 5, group=256, name="depthwise"), 0.0, 6.0)
    return toy.save(path, toy.conv(y, 256, 96, 1, name="project")), noise(4, 32, 28, 28)


def int8_nodes(report):
    return [x["onnx_nodes"][0] for x in report["layers"] if x["precision"] == "int8"]


def test_a_named_target_chooses_by_its_costs_and_not_by_the_clock(path, out, tmp_path, monkeypatch):
    model, data = mobile(path)
    report = quantize(model, data, out, target="armv8.2", prefer="speed")
    assert "depthwise" not in int8_nodes(report)
    assert "project" in int8_nodes(report)
    work = report["estimates"]["armv8.2"]
    assert work["int8_work"] < 0.9 * work["float_work"]
    assert any("on armv8.2, as an estimate" in line for _, line in summarize(report))
    ticks = itertools.count(1)
    monkeypatch.setattr(WorkerPool, "time", lambda _, nets, *rest: [next(ticks) for _ in nets])
    quantize(model, data, tmp_path / "again", target="armv8.2", prefer="speed")
    assert contents(tmp_path / "again") == contents(out)


def test_a_model_that_is_slower_than_float_says_what_would_help(path, out, tmp_path):
    def advises(model, data):
        return ["--prefer", "balanced"] in [
            x.options for x in next_steps(quantize(model, data, out))
        ]

    toy = Toy((1, 256, 28, 28))
    assert not advises(
        toy.save(tmp_path / "wide.onnx", toy.conv(toy.x, 256, 256, 1)), noise(2, 256, 28, 28)
    )
    assert advises(*mobile(path))


@pytest.mark.parametrize(
    ("options", "narrowed", "winograd_off"),
    [
        ({}, False, True),
        ({"target": "armv8", "prefer": "speed"}, True, False),
        ({"target": "armv8.2"}, False, True),
    ],
)
def test_winograd_is_decided_for_the_cpu(path, out, options, narrowed, winograd_off, monkeypatch):
    toy = Toy((1, 192, 8, 8))
    toy.save(path, toy.conv(toy.x, 192, 192))
    monkeypatch.setattr("quant_export_ncnn._pipeline.choose.least_work", lambda _, plan, __: plan)
    [layer] = quantize(path, noise(2, 192, 8, 8), out, **options)["layers"]
    assert (layer["narrowed_filters"] > 0, layer["winograd_off"]) == (narrowed, winograd_off)
    assert shipped_sqnr(path, out, noise(192, 8, 8)) > 28


@settings(max_examples=25)
@given(
    st.sampled_from(WITH_COSTS),
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 3]), st.sampled_from([8, 30, 96]), st.booleans()),
        min_size=1,
        max_size=5,
    ),
)
def test_the_choice_is_near_the_best_of_all_and_never_above_float(target, blocks):
    net = Builder()
    x = net.input((32, 14, 14))
    for size, outputs, has_branch in blocks:
        count, side = x.shape[0], size or 3
        weight = noise(outputs, count, side, side) if size else noise(count, 1, 3, 3)
        window = Window(*([n, n] for n in (side, 1, 1, side // 2, side // 2)))
        y = net.activation("ReLU", net.convolve(x, weight, 1 if size else count, window, (14, 14)))
        x = net.concat([x, y], 0) if has_branch else y
    graph = run_passes(
        tidy(net.layers, [x.name]), Context(outputs=[x.name], shapes={}, dynamic_axes={"in0": [0]})
    )
    shapes = {blob: (1, *net.shapes[blob.split("_branch")[0]]) for blob in graph.producer}
    plan = Plan.for_graph(graph)
    for layer in (x for x in graph if x.type in w.STATIC_INT8):
        plan = plan.with_int8(layer, round_to_nearest(layer, symmetric(20)))

    def work(some):
        return estimate(lower(graph, some), by_layer(graph, shapes), target).total

    choices = (
        itertools.compress(plan.names, x) for x in itertools.product((0, 1), repeat=len(blocks))
    )
    model = FloatModel(graph, None, [], [], dict.fromkeys(plan.names, ()), shapes=shapes)
    chosen = work(least_work(model, plan, target))
    assert chosen <= work(Plan())
    assert chosen <= min(work(plan.with_float("", *x)) for x in choices) + 0.07 * work(Plan())


def test_the_costs_follow_the_instructions_of_each_cpu():
    assert [x.name for x in WITH_COSTS] == ["x86", "armv7", "armv8", "armv8.2", "armv8.6"]
    products = {x.name: x.costs["int8 im2col, products"] for x in WITH_COSTS}
    # An instruction does 4, 8, 16 and 32 products on them.
    assert products["armv7"] > products["armv8"] > products["armv8.2"] > products["armv8.6"] > 0
    assert all(len(x.costs) > 200 for x in WITH_COSTS)
    assert TARGETS["vulkan"].unit is None


@settings(max_examples=40)
@given(
    st.integers(2, 20),
    st.integers(1, 40),
    st.integers(1, 20),
    st.integers(0, 6),
    st.booleans(),
    st.booleans(),
)
def test_each_form_of_a_linear_layer_computes_the_same(
    tmp_path_factory, rows, inputs, outputs, activation, has_bias, has_dead_filter
):
    weight = (
        noise(outputs, inputs)
        * np.geomspace(1e-4 if has_dead_filter else 0.1, 1, outputs, dtype="f")[:, None]
    )
    weight[0] *= not (has_dead_filter and outputs > 1)
    params = {0: outputs, 2: weight.size}
    layer = Layer(
        "InnerProduct", "fc", ("in0",), ("out0",), params, {"weight": weight.ravel()}, True
    )
    layer = w.with_bias(layer, 1 + noise(outputs, seed=2) / 4) if has_bias else layer
    layer = w.with_activation(
        layer, activation, {2: [0.1], 3: [-1.0, 1.0], 6: [0.2, 0.5]}.get(activation, [])
    )
    graph, x = Graph([INPUT, layer]), noise(rows, inputs, seed=3)
    folder = tmp_path_factory.mktemp("rows")

    def result(made):
        return in_ncnn(write_graph(made, folder / "m.param"), x)

    # On the grid, and with one value at its end in each row, so that both roundings agree.
    x = np.rint(x * 30).clip(-127, 127) / 32
    x[:, 0] = 127 / 32
    chosen = round_to_nearest(layer, symmetric(32))
    expected = result(Graph([INPUT, layer.with_arrays(weight=chosen.filters(layer).ravel())]))
    np.testing.assert_allclose(result(in_fast_forms(graph)), result(graph), atol=0.02)
    for per_token, kind in ((False, "Convolution"), (True, "Gemm")):
        made = lower(graph, Plan({"fc": chosen}, per_token=per_token))
        assert kind in [layer.type for layer in made]
        np.testing.assert_allclose(result(made), expected, atol=0.02)


@pytest.mark.parametrize(
    ("options", "kind", "release"),
    [
        ({}, "Gemm", 20241226),
        ({"min_ncnn": "1.0.20240410"}, "Convolution", 20240102),
        ({"target": "vulkan"}, "Convolution", 20241226),
    ],
)
def test_a_linear_layer_over_tokens_takes_the_fastest_form_allowed(
    path, out, options, kind, release
):
    model, data = layer_forms.tokens(path)
    report = quantize(model, data, out, **options)
    kinds = {x: [kind for kind, _ in param_lines(out / f"{x}.param")] for x in ("float", "model")}
    assert (kinds["float"].count("Gemm"), kinds["model"].count(kind)) == (7, 7)
    assert report["needs_ncnn"]["release"] == release
    assert report["outputs"][0]["sqnr_db"] > 28
    if release == 20240102:
        reasons = {x["float_reason"] for x in report["layers"] if x["type"] == "Embed"}
        assert reasons == {"ncnn has an int8 Embed only from 20241226"}


def test_a_layer_that_the_release_lacks_is_named(path, out):
    toy = Toy((1, 3, 16, 200))
    toy.save(path, toy.op("Slice", toy.conv(toy.x, 3, 4), [-1], [-999], [3], [-1]))
    samples = noise(4, 3, 16, 200)
    needed = quantize(path, samples, out)["needs_ncnn"]
    assert (needed["release"], "type Flip" in needed["reason"]) == (20250916, True)
    with pytest.raises(
        QuantizeError, match=r"20240410: the layer '\w+' is of the type Flip.*20250916"
    ):
        quantize(path, samples, out, min_ncnn=20240410)


def test_the_advice_to_give_a_shape_for_an_old_release_works(path, out, samples):
    toy = Toy((1, 3, "h", "w"))
    y = toy.conv(toy.x, 3, 8)
    toy.save(path, toy.op("Reshape", toy.op("Transpose", y, perm=[0, 2, 3, 1]), [1, 0, -1, 4]))
    with pytest.raises(QuantizeError, match=r"computed sizes.*Give --shape"):
        quantize(path, samples, out, min_ncnn=20240410)
    with pytest.warns(QuantizeWarning, match=r"--min-ncnn.*right only for \[1, 3, 16, 16\]"):
        report = quantize(path, samples, out, min_ncnn=20240410, shape=(1, 3, 16, 16))
    assert report["needs_ncnn"]["release"] == 20240102


@pytest.mark.parametrize("release", ["2024", "latest", 20230816, 1.5])
def test_a_release_that_we_do_not_know_is_refused(classifier, samples, out, release):
    with pytest.raises(QuantizeError, match="--min-ncnn"):
        quantize(classifier, samples, out, min_ncnn=release)


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (1, 3, "h", "w")])
def test_a_last_global_pooling_needs_no_new_release(path, out, samples, shape):
    toy = Toy(shape)
    toy.save(path, toy.op("GlobalAveragePool", toy.conv(toy.x, 3, 16)))
    assert quantize(path, samples, out)["needs_ncnn"] == {"release": 20240102, "reason": None}
    assert run(out, samples[:1])[0].popitem()[1].shape == (1, 16, 1, 1)


@pytest.mark.parametrize("axis", range(-4, 4))
def test_a_softmax_on_four_axes_is_the_same_on_three(tmp_path, axis):
    graph = Graph([INPUT, Layer("Softmax", "s", ("in0",), ("out0",), {0: axis, 1: 1})])
    x = noise(8, 3, 4, 5)
    shapes = dict.fromkeys(("in0", "out0"), (1, *x.shape))
    graph = run_passes(graph, Context(outputs=["out0"], shapes=shapes, dynamic_axes={}))
    assert [layer.type for layer in graph][1:] == ["Reshape", "Softmax", "Reshape"]
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    np.testing.assert_allclose(in_ncnn(write_graph(graph, tmp_path / "m.param"), x), expected, 1e-2)


@given(st.floats(float(np.finfo("f").min), -65536, width=32))
def test_a_masks_factor_is_the_same_product_of_factors_that_fit_fp16(factor):
    product = Layer("BinaryOp", "m", ("in0",), ("out0",), {0: 2, 1: 1, 2: factor})
    graph = run_passes(
        Graph([INPUT, product]), Context(outputs=["out0"], shapes={}, dynamic_axes={"in0": [0]})
    )
    factors = np.float32([x.number("b") for x in graph.layers[1:]])
    assert (factors.prod(), np.abs(factors).max() <= 65504) == (factor, True)


def test_a_clip_that_the_next_rounding_does_is_dropped_at_the_least_effort(path, out, samples):
    toy = Toy()
    y = toy.op("Clip", toy.conv(toy.x, 3, 8, weight=toy.random(8, 3, 3, 3) * 4), 0.0, 6.0)
    y = toy.op("Clip", toy.conv(y, 8, 8, group=8, weight=toy.random(8, 1, 3, 3) * 3), 0.0, 6.0)
    quantize(toy.save(path, toy.conv(y, 8, 8, 1)), samples, out)
    assert [x.get("9") for _, x in param_lines(out / "model.param")[1:]] == ["1", "1", None]
    assert shipped_sqnr(path, out, samples[0]) > 28


def test_float_weights_are_stored_as_fp16_unless_that_costs_accuracy(path, out, samples):
    def written(weight):
        toy = Toy()
        y = toy.conv(toy.x, 3, 64, 1, weight=weight, bias=None, name="kept")
        toy.save(path, toy.conv(y, 64, 4, 1))
        report = quantize(path, samples, out, keep_float="kept")
        [stored] = (x.arrays["weight"] for x in read_graph(out / "model.param") if x.name == "kept")
        return report["size"]["half_floats"], sqnr(weight, stored)

    is_half, figure = written(noise(64, 3, 1, 1))
    assert (is_half, 60 < figure < 90) == (True, True)
    is_half, figure = written(noise(64, 3, 1, 1) * 1e-7)  # fp16 has only a few such values.
    assert (is_half, figure > 200) == (False, True)


def test_the_tag_of_a_release_stands_for_its_wheel():
    assert [release_of(x) for x in (20260113, "1.0.20260114", "2024-08-20")] == [20260114] * 2 + [
        20240820
    ]
