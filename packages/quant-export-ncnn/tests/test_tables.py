"""Calibration tables: read as people save them, and written so that ncnn2int8 cannot go wrong."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant_export_ncnn import QuantizeError, QuantizeWarning
from quant_export_ncnn._frontends.ncnn import NcnnFrontend
from quant_export_ncnn._int8.dynamic import as_dynamic
from quant_export_ncnn._int8.plan import Plan
from quant_export_ncnn._int8.table import make_table
from quant_export_ncnn._ncnn.files import read_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._ncnn.table import format_table, parse_table, safe_names
from quant_export_ncnn._runtime.engine import WorkerPool
from quant_export_ncnn._scales.table import read_table
from quant_observers import HistogramObserver
from toys import Toy, contents, noise, param_lines, quantize, shipped_sqnr, table_rows
from toys import classifier as make_classifier

scales = st.lists(st.floats(2.0**-100, 2.0**100, width=32), min_size=1, max_size=5)


def six_decimals(rows):
    """As ncnn2table and ppq print them."""
    return "".join(f"{k} {''.join(f'{x:f} ' for x in row)}\n" for k, row in rows.items())


@pytest.fixture(scope="module")
def read(baseline, tmp_path_factory):
    """From a table's bytes to the scales of each int8 layer, and the warnings."""
    folder = tmp_path_factory.mktemp("tables")
    with WorkerPool() as engine:
        model = NcnnFrontend(engine, baseline / "float.param", None, folder).given

    def call(data, **reasons):
        (folder / "t.table").write_bytes(data if isinstance(data, bytes) else data.encode())
        said = []
        plan = read_table(folder / "t.table", model, Plan(float_reasons=reasons), said.append)
        return {k: [x.qparams.inv_scale, *x.inv_scales] for k, x in plan.int8.items()}, said

    return call


@pytest.fixture(scope="module")
def text(baseline):
    return (baseline / "model.table").read_text()


@pytest.fixture(scope="module")
def names(baseline):
    return [key for key in table_rows(baseline) if "_param_" not in key]


@given(st.lists(st.tuples(st.text(max_size=300), scales), min_size=1, max_size=4))
def test_any_names_and_scales_come_back_exactly(pairs):
    keys = safe_names([name for name, _ in pairs])
    rows = {key: np.float32(row) for key, (_, row) in zip(keys, pairs, strict=True)}
    parsed = parse_table(format_table(rows), keys)
    assert not parsed.faults
    assert {k: x.tolist() for k, x in parsed.inv_scales.items()} == {
        k: x.tolist() for k, x in rows.items()
    }


@given(
    st.lists(st.text("ab _#\t") | st.sampled_from(["a_param_0", "a_param", "é" * 300]), max_size=6)
)
def test_safe_names_are_distinct_keys_that_stay_as_they_are(given_names):
    keys = safe_names(given_names)
    assert len(set(keys)) == len(given_names)
    assert safe_names(keys) == keys
    for key in keys:
        assert f"{key}_param_0".count("_param_") == 1
        assert key.split() == [key]
        assert len(key.encode()) < 240


@pytest.mark.parametrize(
    "save",
    [
        lambda t: t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\r"),
        lambda t: t.replace(" ", "\t"),
        lambda t: "\n" + t.replace("\n", " \n\n  "),
        lambda t: t.rstrip(),
        lambda t: "# Scales for the classifier\n" + t,
        lambda t: "\n".join(reversed(t.splitlines())),
        lambda t: t.encode("utf-8-sig"),
        lambda t: t.encode("utf-16"),
    ],
    ids=["crlf", "cr", "tabs", "blanks", "no end", "comment", "reversed", "bom", "utf-16"],
)
def test_a_table_is_read_however_it_was_saved(read, text, save):
    assert read(save(text)) == read(text)
    assert len(read(text)[0]) == 3


@pytest.mark.parametrize(
    ("pattern", "new", "message"),
    [
        (r"\A.*\n", "", "the row '{0}_param_0' is missing"),
        (r".*\n\Z", "", "the row '{2}' is missing"),
        (r"\Z", "other 1.0\nmore 2\n", "line 7, 'other', is for no layer.*line 8, 'more'"),
        (r"\A(.*) \S+", r"\1", "line 1, '{0}_param_0', has 7 scales and needs 8"),
        (r"\n\Z", " 1.0\n", "line 6, '{2}', has 2 scales and needs 1"),
        (r"\A(.*\n)", r"\1\1", "line 2, '{0}_param_0', repeats line 1"),
        (r"\S+\n\Z", "12,5\n", "line 6, '{2}', has '12,5', which is not a number"),
        (r"\S+\n\Z", "0.000000\n", "line 6, '{2}', has the scale 0"),
        (r"\S+\n\Z", "-nan\n", "has the scale nan"),
        (r"\A(\S+) \S+", r"\1 inf", "line 1, '{0}_param_0', has the scale inf"),
        (r"e\S+\n\Z", "", "it ends within the number"),
        (r"(?s).+", "\n", "it is empty"),
        (r"\A", "\0", "not a text file"),
    ],
)
def test_a_mismatch_is_an_error_that_lists_the_rows(read, text, names, pattern, new, message):
    with pytest.raises(QuantizeError, match=message.format(*names)):
        read(re.sub(pattern, new, text, count=1))


def test_layers_stay_float_by_a_comment_an_option_or_with_a_warning(read, text, names):
    assert read("#" + text) == ({k: read(text)[0][k] for k in names[1:]}, [])
    assert list(read(text.partition("\n")[2], **{names[0]: "asked"})[0]) == names[1:]
    int8, [warning] = read(re.sub(rf"(?m)^{names[2]}.*\n", "", text))
    assert list(int8) == names[:2]
    assert f"no rows for '{names[2]}'" in warning


def test_scales_for_other_weights_get_a_warning(read, baseline, names):
    rows = table_rows(baseline)
    rows[f"{names[1]}_param_0"] *= 50
    assert f"clip or erase the weights of '{names[1]}'" in read(six_decimals(rows))[1][0]


@given(st.data())
def test_a_damaged_table_is_read_or_refused(read, text, data):
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 20))
    try:
        found, _ = read(text[:start] + data.draw(st.text("e+-.019# \nx", max_size=4)) + text[end:])
    except QuantizeError:
        return
    assert all(0 < scale < np.inf for row in found.values() for scale in row)


@pytest.mark.parametrize("source", ["onnx", "param"])
def test_our_table_builds_the_same_bytes_without_data(command, classifier, baseline, out, source):
    model = classifier if source == "onnx" else baseline / "float.param"
    code, summary, _ = command("quantize", model, "--table", baseline / "model.table", "--out", out)
    assert (code, contents(out)) == (0, contents(baseline))
    assert "random inputs" in summary
    assert json.loads((out / "report.json").read_text())["scales_from"] == "table"


def test_a_table_may_be_keyed_by_any_node_names(baseline, tmp_path, out):
    nodes = ("/stem/Conv 1", "é_param_0", "é_param_0_")  # The last is the second's ncnn name.
    model = make_classifier(tmp_path / "m.onnx", names=nodes)
    rows = dict(
        zip([*(f"{x}_param_0" for x in nodes), *nodes], table_rows(baseline).values(), strict=True)
    )
    (tmp_path / "ppq.table").write_text(six_decimals(rows), encoding="utf-8")
    quantize(model, None, out, table=tmp_path / "ppq.table")
    for row, wanted in zip(table_rows(out).values(), rows.values(), strict=True):
        assert row == pytest.approx(wanted, rel=1e-6)


def test_another_tools_scales_are_made_safe(path, out, tmp_path):
    """A dead filter, a factor that we fold, one scale per group, and two for one blob."""
    toy = Toy((1, 8, 8, 8))
    weights = {
        "a": toy.random(8, 8, 1, 1),
        "b": toy.random(8, 4, 1, 1),
        "c": toy.random(8, 8, 1, 1),
    }
    weights["a"][3:5] *= np.float32([0, 1e-25])[:, None, None, None]
    y = toy.op("Mul", toy.conv(toy.x, 8, 8, 1, weight=weights["a"], name="a"), 6.0)
    b = toy.conv(y, 8, 8, 1, weight=weights["b"], group=2, name="b")
    toy.save(path, toy.op("Add", b, toy.conv(y, 8, 8, 1, weight=weights["c"], name="c")))
    with np.errstate(divide="ignore"):
        rows = {
            f"{k}_param_0": 127 / np.abs(x).reshape(2 if k == "b" else 8, -1).max(1)
            for k, x in weights.items()
        }
    rows["a_param_0"][4] = np.inf
    (tmp_path / "t").write_text(six_decimals(rows | {"a": [32], "b": [5], "c": [4]}))
    report = quantize(path, None, out, table=tmp_path / "t")
    assert shipped_sqnr(path, out, noise(8, 8, 8)) > 30
    layers = {x["onnx_nodes"][0]: x for x in report["layers"]}
    assert [layers[k]["input_scale"] for k in "abc"] == [32, 5, 4]
    assert [table_rows(out)[layers[k]["ncnn_name"]] for k in "bc"] == [4, 4]
    assert "another layer that reads the same blob" in layers["b"]["table_difference"]


def test_recurrent_layers_have_rows_that_build_them_again(path, out, tmp_path):
    toy = Toy((5, 1, 7))
    r = toy.random
    y = toy.op("LSTM", toy.x, r(1, 12, 7), r(1, 12, 3), r(1, 24), hidden_size=3)
    toy.save(path, toy.op("Squeeze", y, [1]))
    [layer] = quantize(path, [noise(5, 1, 7, seed=i) for i in range(4)], out)["layers"]
    assert (layer["precision"], layer["table_difference"]) == ("int8", None)
    assert [len(row) for row in table_rows(out).values()] == [12, 12]
    quantize(path, None, tmp_path / "again", table=out / "model.table")
    assert contents(tmp_path / "again") == contents(out)


def test_what_ncnn2int8_would_skip_force_or_break_is_said():
    def embed(name):
        params, arrays = {0: 2, 1: 2, 3: 4}, {"weight": np.float32([1, 2, 3, 4])}
        return Layer("Embed", name, ("x",), (name,), params, arrays)

    embeds = [embed(name) for name in "abc"]
    others = [Layer("Gemm", "g", ("a", "b"), ("g",)), Layer("SELU", "s", ("g",), ("s",), {0: 1.5})]
    plan = Plan(dynamic={x.name: as_dynamic(x) for x in embeds[::2]})
    table = make_table(Graph([*embeds, *others]), plan, plan)
    assert {key: row.tolist() for key, row in table.rows.items()} == {"a_param_0": [127 / 4]}
    assert "skips each Embed after the float b" in table.differences["c"]
    assert "every Gemm" in table.differences["g"]
    assert table.faults == ["ncnn2int8 drops the params of 's'"]


def test_a_table_that_would_overflow_winograd_turns_it_off(path, out, tmp_path):
    toy = Toy((1, 64, 6, 6))
    toy.save(path, toy.conv(toy.x, 64, 16, weight=np.ones((16, 64, 3, 3), "f"), name="c"))
    (tmp_path / "t").write_text(six_decimals({"c_param_0": [127] * 16, "c": [127]}))
    quantize(path, None, out, table=tmp_path / "t")
    assert param_lines(out / "model.param")[1][1]["31"] == "64"
    assert shipped_sqnr(path, out, np.ones((64, 6, 6), "f")) > 60
    assert read_graph(out / "model.param").layers[1].arrays["weight"].min() == 127


@pytest.mark.parametrize("method", ["kl", "percentile", "mse", "max"])
def test_the_method_sets_the_ranges_and_the_search_keeps_them(classifier, out, method):
    data = np.random.default_rng(0).laplace(size=(24, 3, 16, 16)).astype("f")
    observer = HistogramObserver(method=method)
    observer(torch.from_numpy(data))
    report = quantize(
        classifier, data, out, method=method, effort="default" if method == "kl" else "fast"
    )
    step = float(observer.calculate_qparams()[0])
    assert report["layers"][0]["input_scale"] == pytest.approx(1 / step, rel=1e-5)
    assert report["calibration"]["method"] == method
    assert not [x for x in report["calibration"]["steps"][1:] if "ranges" in x["step"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "t", "method": "kl"}, "cannot come from --table and --method"),
        ({"table": "t", "engine": "ppq"}, "cannot come from --table and --engine ppq"),
        ({"table": "no.table"}, "There is no table no.table"),
        ({"method": "aciq"}, "--method must be one of kl, percentile, mse, max"),
        ({"equalize": True}, "--equalize is for --engine ppq"),
    ],
)
def test_options_that_cannot_work(classifier, samples, out, options, message):
    with pytest.raises(QuantizeError, match=message):
        quantize(classifier, samples, out, **options)


def test_effort_cannot_improve_a_table(classifier, baseline, out):
    with pytest.warns(QuantizeWarning, match="--effort has no effect.*--table"):
        quantize(classifier, None, out, table=baseline / "model.table", effort="best")
