"""report.html, and `compare`."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, compare
from quant_export_ncnn._cli.main import main
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from toys import searched as quantize


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_escapes_the_models_names(path, out, tmp_path):
    names = ('<script>alert("x")</script>', '"><img src=x>&amp;', "{{ 7 * 7 }} été")
    photos = toys.photo_folder(tmp_path / "&lt;b&gt;photos")
    report = quantize(toys.classifier(path, names=names), photos, out, mean=128, std=64)
    page = Page(out)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    assert all(x["src"].startswith("data:image/jpeg") for tag, x in page.tags if tag == "img")
    assert all(x["href"].startswith("#") for _, x in page.tags if "href" in x)
    lines = [line for language in report["ncnn_usage"].values() for line in language]
    assert all(text in page.text for text in (*names, *lines, "&lt;b&gt;photos"))
    assert f"{report['outputs'][0]['sqnr_db']:.1f} dB" in page.text
    assert page.text.index("The int8 model") < page.text.index("What to try next")
    assert [tag for tag, _ in page.tags].count("path") == 3


def test_each_layer_has_its_figures(baseline, samples):
    report = json.loads((baseline / "report.json").read_text())
    first, *_, last = layers = report["layers"]
    assert first["accumulated_sqnr_db"] == first["own_sqnr_db"]
    assert last["effect_sqnr_db"] == last["own_sqnr_db"] != last["accumulated_sqnr_db"]
    assert layers[1]["own_sqnr_db"] > layers[1]["accumulated_sqnr_db"]
    count = report["verification"]["layer_samples"]
    assert sum(first["histogram"]["counts"]) == count * samples[0].size
    assert first["input_range"] == pytest.approx(
        [-127 / first["input_scale"], 127 / first["input_scale"]]
    )
    assert [(x["weights"], x["products"]) for x in layers] == [
        (216, 216 * 256),
        (1152, 1152 * 64),
        (160, 160),
    ]
    assert all(x["float_ms"] > 0 < x["int8_ms"] for x in report["timing"]["layers"])


def test_the_page_says_when_and_where_int8_is_slower(classifier, samples, out, monkeypatch):
    def time(self, nets, feed, outputs, rounds=0):
        return [2, 9 if next(iter(feed.values())).shape[1] == 8 else 3]

    monkeypatch.setattr("quant_export_ncnn._runtime.engine.WorkerPool.time", time)
    quantize(classifier, samples, out, effort="fast")
    assert re.search(
        r"no faster on this CPU: it slows 3 layers, most of all \w+ \(body", Page(out).text
    )


def test_compare_finds_what_quantize_reported(classifier, samples, tmp_path, out):
    ours = quantize(classifier, samples[:2], tmp_path, effort="fast")
    report = compare(tmp_path / "float.param", tmp_path / "model.param", samples[:2], out)
    assert report["outputs"][0]["sqnr_db"] == ours["outputs"][0]["sqnr_db"]
    for key in ("own_sqnr_db", "effect_sqnr_db", "accumulated_sqnr_db", "input_scale"):
        assert [x[key] for x in report["layers"]] == [x[key] for x in ours["layers"]]
    assert sorted(path.name for path in out.iterdir()) == ["report.html", "report.json"]


def test_compare_finds_the_layer_that_another_tool_gave_a_bad_scale(
    baseline, out, tmp_path, capsys
):
    graph = read_graph(baseline / "model.param")
    [head] = [layer for layer in graph if layer.type == "InnerProduct"]
    head.arrays["input_inv_scale"][:] *= 50
    theirs, photos = (
        write_graph(graph, tmp_path / "theirs.param"),
        toys.photo_folder(tmp_path / "photos"),
    )
    options = ["--data", photos, "--out", out, "--crop", "16", "--mean", "128", "--std", "64"]
    with pytest.raises(SystemExit, match="3"):
        main(list(map(str, ["compare", baseline / "float.param", theirs, *options])))
    assert re.search(f"Worst layers +[-0-9.]+ dB +{head.name}", capsys.readouterr().out)
    assert f"{head.name} (InnerProduct) costs the most" in Page(out).text


def test_compare_gives_no_figures_for_layers_that_were_rebuilt(classifier, samples, out, tmp_path):
    ours = quantize(classifier, samples, tmp_path / "ours")
    with pytest.warns(QuantizeWarning, match="not the float ones rounded"):
        report = compare(tmp_path / "ours/float.param", tmp_path / "ours/model.param", samples, out)
    assert report["outputs"][0]["sqnr_db"] > ours["outputs"][0]["sqnr_db"] - 6
    assert {x["accumulated_sqnr_db"] for x in report["layers"]} == {None}


def test_compare_refuses_what_is_no_pair(baseline, samples, out, tmp_path):
    floats, ints = baseline / "float.param", baseline / "model.param"
    shutil.copy(ints, tmp_path / "cut.param")
    (tmp_path / "cut.bin").write_bytes(ints.with_suffix(".bin").read_bytes()[:-40])
    for arguments, message in (
        ((ints, floats, samples, out), "Give the float model first"),
        ((floats, tmp_path / "absent.param", samples, out), "no file .*absent.param"),
        ((floats, tmp_path / "cut.param", samples, out), "cut.param.*ends within"),
        ((floats, ints, np.zeros((2, 5, 4, 4)), out), "has the shape"),
        ((floats, ints, samples, baseline), "has the report of a written model"),
    ):
        with pytest.raises(QuantizeError, match=message):
            compare(*arguments)
    assert not out.exists()
