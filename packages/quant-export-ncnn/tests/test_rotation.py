"""Linear bottlenecks in another basis, which `--effort best` tries."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import toys
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._search import mirror
from quant_export_ncnn._search.basis import Reader, Writer, best_basis
from quant_export_ncnn._search.streams import find_streams, with_basis
from toys import Toy, noise, unseen_sqnr
from toys import searched as quantize

pytestmark = pytest.mark.filterwarnings("error::quant_export_ncnn.QuantizeWarning")
STEP = "rotated bottlenecks"


def conv(name, source, size=1, relu=False, bias=True, seed=0):
    arrays = {"weight": noise(16 * size * size, seed=seed)}
    arrays |= {"bias": noise(4, seed=seed + 1)} if bias else {}
    params = {0: 4, 1: size, 4: size // 2, 5: int(bias), 6: 16 * size * size, 9: int(relu)}
    return Layer("Convolution", name, (source,), (name,), params, arrays)


def residual(size=1, bias=True):
    return [
        Layer("Input", "in0", (), ("in0",)),
        conv("project", "in0", 3, bias=bias),
        Layer("Split", "split", ("project",), ("skip", "branch")),
        conv("expand", "branch", size, relu=True, bias=bias, seed=2),
        conv("again", "expand", seed=4),
        Layer("BinaryOp", "sum", ("skip", "again"), ("sum",)),
        conv("out0", "sum", size, relu=True, seed=6),
    ]


def streams_of(layers, **shapes):
    graph = Graph(layers)
    return find_streams(graph, dict.fromkeys(graph.producer, (1, 4, 5, 5)) | shapes)


@given(seed=st.integers(0, 999), size=st.sampled_from([1, 3]), bias=st.booleans())
@settings(max_examples=20)
def test_any_basis_computes_the_same_in_ncnn(tmp_path_factory, seed, size, bias):
    graph, folder = Graph(residual(size, bias)), tmp_path_factory.mktemp("basis")
    [stream] = streams_of(graph.layers)
    assert stream.may_shift == (size == 1)
    matrix = np.linalg.qr(noise(4, 4, seed=seed)).Q * np.exp(noise(4, seed=seed + 1))
    shifts = {
        blob: noise(4, seed=seed + index) * stream.may_shift
        for index, blob in enumerate(("project", "again"))
    }
    params = [
        write_graph(x, folder / f"{index}.param")
        for index, x in enumerate((graph, with_basis(graph, stream, matrix, shifts)))
    ]
    sample = noise(4, 5, 5, seed=seed)
    assert toys.sqnr(*(toys.in_ncnn(x, sample) for x in params)) > 80
    before, after = (toys.in_ncnn(x, sample, "sum").reshape(4, -1) for x in params)
    assert toys.sqnr(matrix @ (before - sum(shifts.values())[:, None]), after) > 80


@pytest.mark.parametrize(
    ("index", "layer"),
    [
        (1, conv("project", "in0", relu=True)),
        (1, Layer("Noop", "project", ("in0",), ("project",))),
        (3, Layer("ReLU", "expand", ("branch",), ("expand",))),
        (3, conv("expand", "branch", 3, relu=True).with_params(pad_value=1.0)),
        (5, Layer("BinaryOp", "sum", ("skip", "again"), ("sum",), {0: 2})),
        (6, Layer("Split", "out0", ("sum",), ("out0",))),
    ],
)
def test_a_stream_that_anything_else_touches_is_left_alone(index, layer):
    layers = residual()
    layers[index] = layer
    assert streams_of(layers) == []


def test_a_sum_that_broadcasts_is_left_alone():
    assert streams_of(residual(), again=(1, 1, 5, 5)) == []


@pytest.mark.parametrize("fault", [0, torch.inf, torch.nan])
def test_moments_that_say_nothing_give_no_basis(fault):
    sizes = torch.tensor([100, 1, 1, 1]).double().diag()
    plain = torch.eye(4).double()
    writer = Writer(plain, plain, torch.tensor(1.0))

    def reader(moment):
        return Reader(plain[:, None], plain, torch.ones(4), moment, moment)

    assert best_basis([writer], [reader(sizes)]) is not None
    assert best_basis([writer], [reader(sizes * fault)]) is None


def bottlenecks(path):
    """The stream holds one large direction that is no channel, and that the output ignores."""
    toy = Toy((1, 8, 8, 8))
    turn = np.linalg.qr(toy.random(8, 8)).Q
    stretch = turn * np.array([30, 1, 1, 1, 1, 1, 1, 1])

    def read(x):
        weight = toy.random(32, 8) @ np.linalg.inv(stretch)
        return toy.op("Relu", toy.conv(x, 8, 32, 1, weight=weight[..., None, None]))

    def write(x, count):
        return toy.conv(x, count, 8, 1, weight=(stretch @ toy.random(8, count))[..., None, None])

    first = write(toy.x, 8)
    return toy.save(path, read(toy.op("Add", first, write(read(first), 32))))


def steps(report):
    return {step["step"]: step["kept"] for step in report["calibration"]["steps"]}


DATA, UNSEEN = noise(48, 8, 8, 8), noise(16, 8, 8, 8, seed=5)


def test_best_rotates_a_bottleneck_and_ships_the_given_float_model(path, tmp_path):
    model, outs = bottlenecks(path), [tmp_path / name for name in ("default", "best", "one")]
    assert STEP not in steps(quantize(model, DATA, outs[0]))
    report = quantize(model, DATA, outs[1], effort="best", jobs=2)
    assert steps(report)[STEP]
    default, best = (unseen_sqnr(model, out, UNSEEN) for out in outs[:2])
    assert best > default + 6
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(best, abs=1.5)
    assert {layer["precision"] for layer in report["layers"]} == {"int8"}
    for name in ("float.param", "float.bin", "model.table"):
        assert (outs[0] / name).read_bytes() == (outs[1] / name).read_bytes()
    quantize(model, DATA[::-1], outs[2], effort="best", jobs=1)
    assert toys.contents(outs[1]) == toys.contents(outs[2])


@pytest.mark.parametrize("options", [{"keep_float": ["Conv0"]}, {"min_sqnr": 45}])
def test_a_float_layer_fits_into_a_rotated_stream(options, path, tmp_path):
    report = quantize(bottlenecks(path), DATA, tmp_path, effort="best", **options)
    assert steps(report)[STEP]
    assert any(layer["precision"] != "int8" for layer in report["layers"])
    assert unseen_sqnr(path, tmp_path, UNSEEN) > 30


def test_without_gradients_nothing_is_rotated(path, tmp_path, monkeypatch):
    monkeypatch.delitem(mirror._RULES, "BinaryOp")
    quantize(bottlenecks(path), DATA, tmp_path, effort="best")
    assert STEP not in steps(json.loads((tmp_path / "report.json").read_text()))
