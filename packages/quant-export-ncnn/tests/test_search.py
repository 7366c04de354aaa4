"""Effort, budgets, and the layers that find their own scales."""

import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning
from quant_export_ncnn._cli.main import main
from quant_export_ncnn._int8.lower import lower
from quant_export_ncnn._int8.nearest import round_to_nearest
from quant_export_ncnn._int8.plan import Plan
from quant_export_ncnn._int8.qparams import ActivationQParams
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._search import backend, mirror
from quant_export_ncnn._search.layers import patches
from toys import Toy, noise, unseen_sqnr
from toys import searched as quantize

pytestmark = pytest.mark.filterwarnings("error::quant_export_ncnn.QuantizeWarning")


def smooth(count, seed):
    """Neighbouring values are alike, as in photos."""
    coarse = torch.from_numpy(noise(count, 3, 4, 4, seed=seed))
    return torch.nn.functional.interpolate(coarse, size=16, mode="bilinear").numpy()


def kept(report):
    return [step["step"] for step in report["calibration"]["steps"] if step["kept"]]


def uneven(path):
    """Channels of very different sizes, before a depthwise and a dense layer."""
    toy, sizes = Toy(), np.geomspace(0.02, 1, 16).reshape(16, 1, 1, 1)
    y = toy.op("Relu", toy.conv(toy.x, 3, 16, weight=toy.random(16, 3, 3, 3) * sizes, bias=None))
    y = toy.op("Relu", toy.conv(y, 16, 16, group=16, weight=toy.random(16, 1, 3, 3) / sizes))
    return toy.save(path, toy.conv(toy.op("Relu", toy.conv(y, 16, 16)), 16, 4, 1))


def test_more_effort_is_more_accurate_on_other_samples(path, tmp_path):
    model, figures, reports = uneven(path), {}, {}
    for effort in ("fast", "default", "best"):
        reports[effort] = quantize(
            model, smooth(40, 0), tmp_path / effort, effort=effort, eval_data=smooth(8, 1)
        )
        figures[effort] = unseen_sqnr(model, tmp_path / effort, smooth(8, 1))
    assert figures["default"] > figures["fast"] + 8
    assert figures["best"] == pytest.approx(figures["default"], abs=1)  # It has no bottleneck.
    assert {"asymmetric activations", "cross-layer equalization"} <= set(kept(reports["default"]))
    way = [x["sqnr_db"] for x in reports["best"]["calibration"]["steps"] if x["kept"]]
    assert way[-1] > max(way) - 1  # The headroom of its ranges may cost that.
    assert reports["best"]["outputs"][0]["sqnr_db"] == pytest.approx(figures["best"], abs=0.1)
    # A table has the plain calibration, which a search makes without its validation samples.
    tables = [(tmp_path / effort / "model.table").read_text() for effort in ("fast", "best")]
    for plain, searched in zip(*map(str.splitlines, tables), strict=True):
        assert plain == searched or "_param_" not in plain
        assert float(plain.split()[1]) == pytest.approx(float(searched.split()[1]), rel=0.3)
    assert all("--effort fast" in x["table_difference"] for x in reports["best"]["layers"])


def test_any_order_gives_the_same_bytes_and_vulkan_gets_no_pad_values(path, tmp_path):
    model, samples = uneven(path), smooth(16, 0)
    for name, data, target in (
        ("a", samples, "cpu"),
        ("b", samples[::-1], "cpu"),
        ("v", samples, "vulkan"),
    ):
        quantize(model, data, tmp_path / name, target=target)
    assert toys.contents(tmp_path / "a") == toys.contents(tmp_path / "b")
    pads = [{x.get("18") for _, x in toys.param_lines(tmp_path / n / "model.param")} for n in "av"]
    assert pads == [{None, "1.27000000e+02"}, {None}]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_rare_large_value_that_carries_the_signal_is_not_clipped(
    has_gradients, path, tmp_path, monkeypatch
):
    if has_gradients:
        monkeypatch.delattr(backend, "rate_by_trials")
    else:
        monkeypatch.delitem(mirror._RULES, "Pooling")
    toy, samples = Toy((1, 1, 256, 256)), noise(20, 1, 256, 256)
    samples[:, 0, 9, 9] = np.linspace(40, 60, 20)
    samples *= np.where(np.abs(samples) < 30, 2, 1)
    peak = toy.op("GlobalMaxPool", toy.conv(toy.x, 1, 2, 1, weight=np.ones((2, 1, 1, 1))))
    figures = []
    for effort in ("fast", "default"):
        quantize(toy.save(path, peak), samples[:16], tmp_path, effort=effort)
        figures.append(unseen_sqnr(path, tmp_path, samples[5:15] * 1.01))
    assert figures[0] < 25
    assert figures[1] > 40


def test_photos_keep_their_own_levels(path, out):
    toy = Toy()
    toy.save(path, toy.conv(toy.x, 3, 8))
    pixels = np.random.default_rng(0).integers(0, 256, (12, 3, 16, 16))
    samples = (pixels - np.array([[[124]], [[116.3]], [[103.5]]])) / [[[58.4]], [[57]], [[57.4]]]
    assert "pixel-exact input" in kept(quantize(path, samples[:8], out))
    assert unseen_sqnr(path, out, samples[8:].astype(np.float32)) > 44


def test_too_few_samples_to_set_any_aside(classifier, samples, baseline, out):
    with pytest.warns(QuantizeWarning, match="none can be set aside"):
        assert quantize(classifier, samples[:3], out)["calibration"]["effort"] == "fast"


def one_bad_layer(path):
    """One channel of the input of `bad` is a thousand times the others, and is not used."""
    toy, sizes = Toy(), np.array([1000, *[1] * 7]).reshape(8, 1, 1, 1)
    y = toy.conv(toy.x, 3, 8, name="first")
    y = toy.conv(y, 8, 8, weight=toy.random(8, 8, 3, 3) * sizes, name="loud")
    y = toy.conv(y, 8, 8, weight=toy.random(8, 8, 3, 3) * (sizes == 1)[..., 0], name="bad")
    y = toy.op("Flatten", toy.op("GlobalMaxPool", toy.conv(y, 8, 8, name="after")))
    return toy.save(path, toy.linear(y, 8, 5, name="head"))


def floats(report):
    return [x["onnx_nodes"][0] for x in report["layers"] if x["precision"] == "float"]


@pytest.mark.filterwarnings("ignore::quant_export_ncnn.QuantizeWarning")
def test_the_layer_that_causes_the_loss_is_named_first(path, out, samples, tmp_path, capsys):
    np.save(tmp_path / "x.npy", samples)
    arguments = ["--data", str(tmp_path / "x.npy"), "--out", str(out), "--effort", "fast"]
    arguments += ["--prefer", "size"]
    with pytest.raises(SystemExit, match="3"):
        main(["quantize", str(one_bad_layer(path)), *arguments])
    [first] = [x for x in capsys.readouterr().out.splitlines() if x.startswith("Worst layers")]
    assert " bad (" in first
    name = first.split()[4]
    assert f"costs the most. Add --keep-float {name}" in (out / "report.html").read_text(
        encoding="utf-8"
    )


def closeness(expected, actual):
    return -max(
        np.abs(a["head:0"] - b["head:0"]).max() for a, b in zip(expected, actual, strict=True)
    )


@pytest.mark.parametrize(
    "budget", [{"min_sqnr": 28}, {"metric": closeness, "min_metric": -0.4}], ids=["sqnr", "metric"]
)
def test_a_budget_leaves_just_that_layer_float(budget, path, out, samples):
    unseen = noise(24, 3, 16, 16, seed=5)
    report = quantize(
        one_bad_layer(path), samples, out, effort="fast", eval_data=iter(unseen), **budget
    )
    assert floats(report) == ["bad"]
    [goal] = report["budget"]
    assert goal["reached"] >= goal["least"]
    assert goal["samples"] == report["verification"]["samples"] == 24
    assert unseen_sqnr(path, out, unseen) >= 28


def test_a_budget_that_is_met_already_changes_nothing(classifier, samples, baseline, out):
    report = quantize(classifier, samples, out, effort="fast", min_agreement=50)
    assert report["budget"][0]["reached"] == pytest.approx(
        report["task"]["measures"][1]["value"], abs=0.1
    )
    assert toys.contents(out) == toys.contents(baseline)


def test_a_budget_that_cannot_be_met_gives_the_best_figure(
    classifier, samples, out, tmp_path, capsys
):
    np.save(tmp_path / "x.npy", samples)
    arguments = ["--data", str(tmp_path / "x.npy"), "--out", str(out), "--min-sqnr", "110"]
    with pytest.raises(SystemExit, match="1"):
        main(["quantize", str(classifier), *arguments])
    assert 40 < float(capsys.readouterr().err.split("samples was ")[1].split()[0]) < 110
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "slow"}, "--effort must be one of fast, default, best"),
        ({"min_agreement": 101}, "is a percentage"),
        ({"min_sqnr": float("nan")}, "--min-sqnr needs a finite number"),
        ({"metric": closeness}, "go together"),
        ({"min_agreement": 90, "effort": "fast"}, "a vector of scores"),
    ],
)
def test_bad_wishes_are_refused(options, message, path, samples, out):
    with pytest.raises(QuantizeError, match=message):
        quantize(uneven(path), samples, out, **options)


@pytest.mark.parametrize(
    ("whole", "expected"),
    [
        ([2, 1], ["body"]),
        ([1, 2], []),
        ([1.01, 1], []),
        ([2.97, 2.97], ["stem", "body", "head"]),
    ],
)
def test_prefer_speed_goes_by_the_times(whole, expected, classifier, samples, out, monkeypatch):
    """`whole` has the times with all layers and with the faster ones in int8. Float takes 3."""
    left = [*whole]

    def time(self, nets, feed, outputs, rounds=0):
        if nets[-1].load_fields["param"].endswith("timed.param"):
            return [3, left.pop(0)]
        is_body = next(iter(feed.values())).shape[1] == 8
        return [2, 3 if is_body else 1][: len(nets)]

    monkeypatch.setattr("quant_export_ncnn._runtime.engine.WorkerPool.time", time)
    with warnings.catch_warnings(action="ignore"):  # That no layer became int8.
        report = quantize(classifier, samples, out, effort="fast", prefer="speed")
    assert floats(report) == expected


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_and_token_layers_are_int8(kind, path, out):
    toy, gates = Toy((1, 12, 16)), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    y = toy.op("Transpose", toy.op("MatMul", toy.x, toy.random(16, 12)), perm=[1, 0, 2])
    weights = [toy.random(2 * gates * 8, size).reshape(2, -1, size) / 2 for size in (12, 8)]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    y = toy.op(
        kind,
        y,
        *weights,
        toy.random(2, 16 * gates),
        hidden_size=8,
        direction="bidirectional",
        **options,
    )
    y = toy.op("Reshape", toy.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
    samples = noise(16, 12, 16) * np.geomspace(0.1, 1, 16, dtype=np.float32)
    report = quantize(toy.save(path, y), samples[:12], out)
    assert [(x["type"], x["precision"]) for x in report["layers"]] == [
        ("InnerProduct", "int8"),
        (kind, "int8"),
    ]
    assert unseen_sqnr(path, out, samples[12:]) > 30


def test_a_table_that_one_scale_would_ruin_stays_float(path, out):
    toy = Toy((1, 6), dtype=7)
    table = toy.random(20, 8)
    table[19] *= 1000
    y = toy.op("MatMul", toy.op("Gather", table, toy.x), toy.random(8, 8))
    report = quantize(toy.save(path, y), np.arange(48).reshape(8, 6) % 19, out, effort="fast")
    assert "alone would take the output to" in report["layers"][0]["float_reason"]


@st.composite
def convolutions(draw, name, blobs, inputs):
    groups = draw(st.sampled_from([1, 2, inputs]))
    size, activation = draw(st.integers(1, 3)), draw(st.sampled_from([0, 1, 2, 3, 4]))
    weight = noise(8, inputs // groups, size, size, seed=size)
    params = {0: 8, 1: size, 2: draw(st.integers(1, 2)), 3: draw(st.integers(1, 2))}
    params |= {4: draw(st.sampled_from([0, 1, -233, -234])), 6: weight.size, 7: groups}
    params |= {9: activation, 10: (0.1,) if activation == 2 else (0.0, 6.0)}
    kind = "Convolution" + "DepthWise" * (groups > 1)
    return Layer(kind, name, blobs[:1], blobs[1:], params, {"weight": weight.ravel()})


def through(folder, layers, x, plan=None):
    graph = Graph([Layer("Input", "in0", (), ("in0",)), *layers])
    return toys.in_ncnn(write_graph(lower(graph, plan or Plan()), folder / "m.param"), x)


@given(convolutions("a", ("in0", "out0"), 8))
def test_patches_are_what_ncnn_multiplies(tmp_path_factory, layer):
    layer, x = layer.with_params(activation_type=0), noise(1, 8, 9, 10)
    view = patches(layer, torch.from_numpy(x)).flatten(1, 3).flatten(2).numpy()
    products = layer.arrays["weight"].reshape(len(view), -1, view.shape[1]) @ view
    expected = through(tmp_path_factory.mktemp("patches"), [layer], x[0])
    assert toys.sqnr(expected, products) > 80


@given(convolutions("a", ("in0", "x"), 8), convolutions("b", ("x", "out0"), 8), st.data())
def test_any_gain_and_shift_keep_the_result_folded_or_not(tmp_path_factory, first, second, data):
    folder, x = tmp_path_factory.mktemp("gains"), noise(8, 24, 24)
    zero, sign = data.draw(st.sampled_from([(0, 1), (127, -1), (60, -1), (30, 1)]))
    gain = sign * np.geomspace(1, data.draw(st.sampled_from([1, 3])), 8, dtype=np.float32)
    grid, plan = ActivationQParams(data.draw(st.sampled_from([8.0, 50.0])), gain, zero), Plan()
    plan = plan.with_int8(second, round_to_nearest(second, grid))
    if data.draw(st.booleans()):
        plan = plan.with_int8(first, round_to_nearest(first, ActivationQParams(30.0)))
    between = through(folder, [replace(first, outputs=("out0",))], x, plan.with_float("", "b"))
    rounded = {"weight": plan.int8["b"].filters(second).ravel()}
    alone = replace(second, inputs=("in0",), arrays=rounded)
    expected = through(folder, [alone], grid.rounded(between[None])[0])
    assert toys.sqnr(expected, through(folder, [first, second], x, plan)) > 45


def test_a_scaled_input_may_be_the_callers_own_memory(classifier, out):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 3, 16, 16)).astype(np.float32)
    quantize(classifier, pixels + 300, out)
    assert "BatchNorm" in [kind for kind, _ in toys.param_lines(out / "model.param")[:3]]
    script = (
        "import ncnn, numpy as np; net = ncnn.Net(); x = np.full((3, 16, 16), 400, 'f4');"
        "net.load_param('model.param'); net.load_model('model.bin'); ex = net.create_extractor();"
        "ex.input('in0', ncnn.Mat(x)); print(ex.extract('out0')[0], x.min(), x.max())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=out, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "0 400.0 400.0\n")


def test_a_step_that_larger_errors_hid_is_tried_again(path, tmp_path, monkeypatch):
    monkeypatch.setattr("quant_observers.search._acceptance._LIKELY", 0)  # Or it stays at once.
    report = quantize(uneven(path), smooth(40, 3), tmp_path, eval_data=smooth(8, 1))
    steps = report["calibration"]["steps"]
    first, again = (x for x in steps if x["step"] == "GPTQ rounding")
    assert not first["kept"]
    assert again["sqnr_db"] > first["sqnr_db"] + 10
    assert len(kept(report)) == len(set(kept(report)))
