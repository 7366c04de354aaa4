"""Every figure is of the user's own model, and each part of each output is checked."""

import json
import platform
import struct
from dataclasses import replace

import ncnn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toys
from quant_export_ncnn import QuantizeError, compare, run
from quant_export_ncnn._frontends.onnx import frontend
from quant_export_ncnn._frontends.onnx.lower.op import RULES
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph
from quant_export_ncnn._ncnn.param import format_param, parse_param
from quant_export_ncnn._report.text import readable_time, summarize
from toys import Toy, in_ncnn, noise, quantize, sqnr


def detector(path, join):
    """Boxes of 0..640 and scores of 0..1, in one output."""
    toy = Toy()
    y = toy.op("Relu", toy.conv(toy.x, 3, 8))
    if join == "channels":
        sizes = np.array([640.0] * 4 + [1] * 5).reshape(1, 9, 1, 1)
        return toy.save(path, toy.op("Mul", toy.op("Sigmoid", toy.conv(y, 8, 9, 1)), sizes))
    boxes = toy.op("Mul", toy.op("Sigmoid", toy.conv(y, 8, 4, 1)), 640.0)
    y = toy.op("Concat", boxes, toy.op("Sigmoid", toy.conv(y, 8, 5, 1)), axis=1)
    if join == "reshaped":
        y = toy.op("Transpose", toy.op("Reshape", y, [1, 9, -1]), perm=[0, 2, 1])
    return toy.save(path, y)


@pytest.mark.parametrize(
    ("join", "part"),
    [("concat", r"\[4:9\]"), ("reshaped", r"\[:, 4:9\]"), ("channels", r"\[4:9\]")],
)
def test_wrong_scores_do_not_hide_behind_large_boxes(join, part, path, samples, out, monkeypatch):
    assert quantize(detector(path, join), samples, out)["float_check"]["worst_sqnr_db"] > 100
    optimize = frontend.optimize

    def spoil(layer):
        if layer.type != "Convolution" or layer.integer("num_output") not in (5, 9):
            return layer
        bias = np.zeros(layer.integer("num_output"), np.float32)
        bias[-5:] += 0.3  # The whole output stays above 70 dB.
        return layer.with_arrays(bias=layer.arrays.get("bias", 0) + bias).with_params(bias_term=1)

    def spoiled(model, *others, **options):
        return optimize(replace(model, graph=Graph(map(spoil, model.graph))), *others, **options)

    monkeypatch.setattr(frontend, "optimize", spoiled)
    with pytest.raises(QuantizeError, match=rf"in its part {part}, has an SQNR of only [12]\d"):
        quantize(path, samples, out)


def test_a_small_error_is_refused_unless_the_model_is_as_unstable(path, samples, out, monkeypatch):
    toy = Toy()
    y = toy.op("Sin", toy.op("Mul", toy.conv(toy.x, 3, 8), 2e4))
    assert (
        40
        < quantize(toy.save(path, y), samples, out, keep_float="*")["float_check"]["worst_sqnr_db"]
        < 60
    )
    gemm = RULES["Gemm"]
    monkeypatch.setitem(RULES, "Gemm", lambda op: gemm(op) * 1.005)
    with pytest.raises(QuantizeError, match=r"SQNR of only [45]\d\.\d dB against ONNX Runtime"):
        quantize(toys.classifier(path), samples, out)


def save(folder, lines, *arrays):
    """Each array is written as it is, so a tag must be one too."""
    blobs = sum(int(line.split()[3]) for line in lines)
    (folder / "net.param").write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    (folder / "net.bin").write_bytes(b"".join(x.tobytes() for x in arrays))
    return folder / "net.param"


INPUT, TAG = "Input in0 0 1 in0 0=8 1=8 2=3", np.zeros(1, np.float32)
FIRST, SECOND, DATA = noise(8, 3), noise(4, 8), noise(12, 3, 8, 8)


@pytest.mark.parametrize(
    "middle",
    [
        ["Convolution a 1 1 in0 1 0=8 1=1 6=24", "Split s 1 2 1 out0 2", "ReLU r 1 1 2 3"],
        ["Convolution a 1 1 in0 out0 0=8 1=1 6=24", "ReLU r 1 1 out0 3"],
    ],
    ids=["split", "read again"],
)
def test_features_beside_their_head_are_an_output_too(middle, tmp_path, out):
    lines = [INPUT, *middle, "Convolution b 1 1 3 out1 0=4 1=1 6=32"]
    report = quantize(save(tmp_path, lines, TAG, FIRST, TAG, SECOND), DATA, out, effort="default")
    assert [x["ncnn_name"] for x in report["outputs"]] == ["out0", "out1"]
    features = np.einsum("oc,chw->ohw", FIRST, DATA[0])
    assert sqnr(features, in_ncnn(out / "model.param", DATA[0], "out0")) > 30


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_blob_that_keeps_its_name_keeps_its_values(effort, tmp_path, out):
    lines = [
        *(INPUT, "Convolution a 1 1 in0 embedding 0=8 1=1 6=24 9=1"),
        *("Split s 1 2 embedding left right", "Convolution b 1 1 left l 0=4 1=1 6=32"),
        *("Convolution c 1 1 right r 0=4 1=1 6=32", "BinaryOp sum 2 1 l r total"),
        *("Split t 1 2 total p q", "Convolution d 1 1 p u 0=8 1=1 6=32"),
        *("Convolution e 1 1 q v 0=8 1=1 6=32", "BinaryOp end 2 1 u v out0"),
    ]
    sizes = np.geomspace(0.05, 1, 8, dtype=np.float32)
    others = (TAG, SECOND / sizes, TAG, SECOND[::-1] / sizes, TAG, SECOND, TAG, SECOND[::-1])
    param = save(tmp_path, lines, TAG, FIRST * sizes[:, None], *others)
    quantize(param, DATA, out, effort=effort)
    kept = read_graph(out / "model.param").producer.keys() & read_graph(param).producer.keys()
    assert {"in0", "out0"} <= kept
    assert "embedding" not in kept
    for blob in kept:
        expected, actual = (in_ncnn(x, DATA[0], blob) for x in (param, out / "model.param"))
        assert sqnr(expected, actual) > 12, blob


@pytest.mark.parametrize("limits", ["10=-1.0,1", "10=-1,1", "-23310=2,-1,1", "10=-1.0,1.0,"])
def test_an_array_means_what_it_does_to_ncnn(limits, tmp_path, out):
    param = save(
        tmp_path, [INPUT, f"Convolution a 1 1 in0 out0 0=8 1=1 6=24 9=3 {limits}"], TAG, FIRST
    )
    report = quantize(param, DATA, out)
    expected = np.einsum("oc,nchw->nohw", FIRST, DATA).clip(-1, 1)
    figure = sqnr(expected, [in_ncnn(out / "model.param", x) for x in DATA])
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(figure, abs=0.1)
    assert figure > 30


@pytest.mark.parametrize(
    ("limits", "message"), [("10=-1,1.0", r"write -1\.0"), ("-23310=2,-1.0,1", "decimal point")]
)
def test_an_array_that_ncnn_misreads_is_refused(limits, message, tmp_path, out):
    param = save(
        tmp_path, [INPUT, f"Convolution a 1 1 in0 out0 0=8 1=1 6=24 9=3 {limits}"], TAG, FIRST
    )
    with pytest.raises(QuantizeError, match=message):
        quantize(param, DATA, out)


spellings = st.integers(-9, 9).flatmap(lambda x: st.sampled_from([f"{x}", f"{x}.0", f"{x}e-1"]))


@given(spellings, spellings, st.sampled_from(["1={},{}", "-23301=2,{},{}"]))
def test_ncnn_computes_the_same_from_a_param_as_from_our_copy(first, second, form):
    def result(text):
        with ncnn.Net() as net:
            assert net.load_param_mem(text) == 0
            net.load_model(ncnn.DataReaderFromEmpty())
            with net.create_extractor() as extractor:
                for blob, value in {"a": 1, "b": 100}.items():
                    extractor.input(blob, ncnn.Mat(np.float32([value])).clone())
                return np.array(extractor.extract("c")[1]).tobytes()

    text = "7767517\n3 3\nInput a 0 1 a\nInput b 0 1 b\nEltwise e 2 1 a b c 0=1 "
    text += form.format(first, second) + "\n"
    if form.startswith("1") and first.lstrip("-").isdigit() and not second.lstrip("-").isdigit():
        with pytest.raises(ValueError, match="for whole numbers"):
            parse_param(text)
    else:
        assert result(format_param(parse_param(text))) == result(text)


def test_a_fault_in_our_reading_of_a_param_is_caught(tmp_path, out, monkeypatch):
    param = save(
        tmp_path, [INPUT, "Convolution a 1 1 in0 out0 0=8 1=1 6=24 9=2 10=0.5,"], TAG, FIRST
    )
    quantize(param, DATA, out)
    misread = lambda x: 0.25 if x == "0.5" else int(x)  # noqa: E731
    monkeypatch.setattr("quant_export_ncnn._ncnn.param._parse_number", misread)
    for call in (lambda: quantize(param, DATA, out), lambda: compare(param, param, DATA, tmp_path)):
        with pytest.raises(QuantizeError, match="otherwise than ncnn does"):
            call()


def test_bfloat16_weights_and_an_input_that_states_only_its_channels(tmp_path, out):
    halves = (FIRST.view(np.uint32) >> 16).astype("<u2")
    tag = np.frombuffer(struct.pack("<I", 0x01348B83), "u1")
    lines = ["Input in0 0 1 in0 0=0 1=0 2=3", "Convolution a 1 1 in0 out0 0=8 1=1 6=24"]
    report = quantize(param := save(tmp_path, lines, tag, halves), [*DATA, noise(3, 5, 9)], out)
    assert report["inputs"][0]["shape"] == [1, 3, None, None]
    assert sqnr(in_ncnn(param, DATA[0]), in_ncnn(out / "model.param", DATA[0])) > 30


def recurrent(path, kind, hidden):
    toy, gates = Toy((1, 6, 8)), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    weights = [toy.random(2 * gates * hidden, n).reshape(2, -1, n) for n in (8, hidden)]
    states = [toy.random(2, 1, hidden) for _ in range(1 + (kind == "LSTM"))]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    x, bias = toy.op("Transpose", toy.x, perm=[1, 0, 2]), toy.random(2, 2 * gates * hidden)
    options |= {"hidden_size": hidden, "direction": "bidirectional"}
    y = toy.op(kind, x, *weights, bias, "", *states, **options)
    return toy.save(path, toy.op("Reshape", toy.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]))


@pytest.mark.parametrize(("kind", "hidden"), [("LSTM", 50), ("GRU", 30), ("RNN", 7)])
def test_both_directions_get_their_own_state(kind, hidden, path, out):
    data = noise(5, 6, 8)
    report = quantize(recurrent(path, kind, hidden), data[:4], out)
    assert report["float_check"]["worst_sqnr_db"] > 100
    assert toys.shipped_sqnr(path, out, data[4]) > 28


def with_state_in_channels(graph):
    """As pnnx writes it: a channel for each direction, with a gap between the two."""
    [gru] = (x for x in graph if x.type == "GRU")
    state = graph.producer[gru.inputs[1]]
    assert state.type == "MemoryData"
    return graph.with_replaced({state.name: [state.with_params(w=30, h=1, c=2)]})


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_read_of_uninitialised_memory_shows(path, out, monkeypatch):
    """With a state of almost zero, which clean memory would imitate."""
    monkeypatch.setattr(
        Toy, "random", lambda _, *shape: noise(*shape) / (1e9 if shape == (2, 1, 30) else 4)
    )
    optimize = frontend.optimize

    def spoiled(model, *others, **options):
        return optimize(
            replace(model, graph=with_state_in_channels(model.graph)), *others, **options
        )

    monkeypatch.setattr(frontend, "optimize", spoiled)
    with pytest.raises(QuantizeError, match=r"against ONNX Runtime|NaN or infinity"):
        quantize(recurrent(path, "GRU", 30), noise(4, 6, 8), out)


def test_a_param_with_such_a_state_is_refused(path, tmp_path, out):
    quantize(recurrent(path, "GRU", 30), noise(4, 6, 8), out)
    graph = with_state_in_channels(read_graph(out / "float.param"))
    with pytest.raises(QuantizeError, match=r"uninitialised gap .* write 0=30 1=2"):
        quantize(write_graph(graph, tmp_path / "net.param"), noise(4, 6, 8), out)


@pytest.mark.parametrize("end", ["GlobalAveragePool", "LpNormalization", "embedding"])
def test_an_embedding_is_judged_by_its_angle(end, path, samples, out):
    toy = Toy()
    y = toy.op("Flatten", toy.op("GlobalAveragePool", toy.conv(toy.x, 3, 16)))
    if end == "embedding":
        y = toy.linear(y, 16, 8, name=end)
    elif end == "LpNormalization":
        y = toy.linear(y, 16, 8)
        y = toy.op("Div", y, toy.op("ReduceL2", y, axes=[1]))
    report = quantize(toy.save(path, y), samples, out)
    pairs = ((toys.in_onnx(path, x[None])[0][0], in_ncnn(out / "model.param", x)) for x in samples)
    cosine = np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])
    assert report["outputs"][0]["cosine"] == pytest.approx(cosine, abs=1e-5)
    for text in (str(summarize(report)), (out / "report.html").read_text(encoding="utf-8")):
        assert ("cosine similarity" in text.lower(), "top-1" in text.lower()) == (True, False)


def test_times_are_readable():
    times = [0.00001, 0.0123, 12.34, 999.7, 1270, 250_000]
    assert [*map(readable_time, times)] == [
        "0 ms",
        "0.0123 ms",
        "12.3 ms",
        "1 s",
        "1.27 s",
        "250 s",
    ]


def test_run_needs_no_key_that_it_does_not_use(baseline, samples, out):
    report = json.loads((baseline / "report.json").read_text())
    out.mkdir()
    for name in ("model.param", "model.bin"):
        (out / name).write_bytes((baseline / name).read_bytes())
    kept = {key: report[key] for key in ("format", "version", "inputs", "outputs")}
    (out / "report.json").write_text(json.dumps(kept | {"from a later release": 1}))
    assert np.array_equal(run(out, samples)[0]["head:0"], run(baseline, samples)[0]["head:0"])
