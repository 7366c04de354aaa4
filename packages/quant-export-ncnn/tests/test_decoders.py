"""Decoders with a cache: one graph for the prompt and the steps, and what they are judged by."""

import functools
import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toy_decoders as toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, quantize, run, verify
from quant_export_ncnn._data import decoder as limits
from quant_export_ncnn._data.fitting import Sample
from quant_export_ncnn._report.text import summarize
from quant_export_ncnn._tasks.generate import Generate
from toys import Toy, in_onnx, noise, param_lines, sqnr

MAKERS = {
    "gpt2": functools.partial(toys.decoder, toys.Gpt2),
    "llama": functools.partial(toys.decoder, toys.Llama),
    "t5": toys.merged,
}
EXAMPLE = Path(__file__).parents[3] / "examples/stepping.py"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(kind, **options):
        folder = tmp_path_factory.mktemp(kind)
        model, data = MAKERS[kind](folder / "decoder.onnx"), toys.sequences(32, kind == "t5")
        return model, folder / "out", quantize(model, data, folder / "out", jobs=1, **options)

    return write


def assert_right(model, out, stops, padding=0):
    feeds, expected = zip(*toys.steps(model, stops, padding), strict=True)
    for wanted, found in zip(expected, run(out, feeds, use_float=True), strict=True):
        for name, values in wanted.items():
            assert found[name].shape == values.shape
            assert sqnr(values, found[name]) > 70, name


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("padding", [0, 2])
def test_prompts_and_steps_are_right_at_any_length(written, kind, padding):
    model, out, report = written(kind)
    assert report["warnings"] == []
    assert_right(model, out, [999, 1000], padding)
    assert_right(model, out, [1, 2, 3] if kind == "t5" else [1, 2, 8, 16, 17, 300], padding)


@pytest.mark.parametrize("kind", MAKERS)
def test_stock_ncnn_steps_with_its_own_cache(written, kind):
    model, out, _ = written(kind)
    lines = param_lines(out / "model.param")
    assert sum(x == "SDPA" and params.get("7") == "1" for x, params in lines) == toys.LAYERS
    decoder = runpy.run_path(str(EXAMPLE))["Decoder"](out / "model.param", 1)
    for feed, expected in toys.steps(model, [5, *range(6, 40)]):
        encoded = {name: x[0] for name, x in feed.items() if name.startswith("encoder")}
        found = decoder.step(feed["input_ids"][0], **encoded)
        assert sqnr(expected["logits"][0, -1], found) > 25


@pytest.mark.parametrize("release", [20250916, 20260114])
def test_an_older_ncnn_gets_a_form_that_it_has(written, release):
    model, out, report = written("llama", min_ncnn=release)
    assert report["needs_ncnn"]["release"] <= release
    assert_right(model, out, [3, 4, 9])


def test_a_decoder_that_takes_one_token_is_calibrated_on_sequences(tmp_path, out):
    model = toys.decoder(toys.Llama, tmp_path / "step.onnx", one_token=True)
    report = quantize(model, toys.sequences(6), out, jobs=1)
    assert report["calibration"]["samples"] > 30
    assert all(x["per_token"] for x in report["layers"] if x["type"] == "InnerProduct")
    assert_right(model, out, [1, 2, 3])


def test_the_inputs_may_come_in_any_order(tmp_path, out):
    model = onnx.load(path := toys.decoder(toys.Gpt2, tmp_path / "decoder.onnx"))
    model.graph.input.sort(key=lambda x: (x.name != "position_ids", x.name == "input_ids"))
    onnx.save(model, path)
    quantize(path, toys.sequences(8), out, jobs=1)
    assert_right(path, out, [3, 4, 9])


def test_it_is_judged_by_the_next_token_and_not_by_its_caches(written):
    _, out, report = written("llama")
    assert (report["task"]["name"], report["verdict"]) == ("generate", "good")
    assert [x["onnx_name"] for x in report["outputs"] if x["is_result"]] == ["logits"]
    names = [x["name"] for x in report["task"]["measures"]]
    assert {"divergence", "rise in perplexity", "free-running agreement"} <= {*names}
    assert "present.1" not in str(summarize(report))
    assert (
        json.loads((out / "report.json").read_text())["inputs"][3]["state_from"] == "present.0.key"
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.floats(0, 3), st.floats(-100, 100))
def test_the_measures_are_those_of_the_definitions(seed, size, shift):
    import torch

    random = np.random.default_rng(seed)
    ids, a = random.integers(0, 20, (1, 9)), random.standard_normal((1, 9, 20), np.float32) * 3
    b = a + size * random.standard_normal(a.shape, np.float32) + np.float32(shift)
    task = Generate("y", 0)
    record = task.record(Sample("", (ids,)), {"y": a}, {"y": b}, True)
    found = {x["name"]: x["value"] for x in task.measures([record], True)}
    p, q = (torch.tensor(x[0]).log_softmax(1) for x in (a, b))
    before, after = (torch.nn.functional.nll_loss(x[:-1], torch.tensor(ids[0, 1:])) for x in (p, q))
    assert found["divergence"] == pytest.approx(
        float((p.exp() * (p - q)).sum(1).mean()), 0.01, 1e-4
    )
    assert found["rise in perplexity"] == pytest.approx(
        100 * float((after - before).expm1()), 0.01, 0.01
    )


class WithOutliers(toys.Llama):
    """A few values in each token are far larger than the rest, and count for nothing."""

    def __init__(self):
        super().__init__()
        self.head.weight.data *= 10
        for block in self.blocks:
            block.up.weight.data[:6] *= 3000
            block.down.weight.data[:, :6] = 0


def test_a_layer_with_outliers_rounds_in_blocks(tmp_path, out):
    model = toys.decoder(WithOutliers, tmp_path / "outliers.onnx")
    report = quantize(model, toys.sequences(32), out, jobs=1, effort="fast")
    assert any(x["in_blocks"] for x in report["layers"])
    assert any(params.get("18") == "801" for _, params in param_lines(out / "model.param"))
    for feed, expected in toys.steps(model, [9, 10]):
        assert sqnr(expected["logits"], run(out, [feed])[0]["logits"]) > 20


def test_lengths_that_do_not_fit_are_explained(written):
    model, out, _ = written("gpt2")
    _, (step, _) = toys.steps(model, [4, 5])
    for wrong, message in [
        ({"attention_mask": np.ones((1, 4), int)}, "'attention_mask' has 4 .* which make 5"),
        ({"position_ids": np.ones((1, 2), int)}, "'position_ids' has 2 positions, but 'input_ids'"),
        ({"past_key_values.1.key": np.ones((1, 4, 3, 16))}, "1.key' has 3 positions, but .* has 4"),
        ({"position_ids": np.array([[toys.POSITIONS]])}, r"in2.max\(\) <= 1023.*'position_ids'"),
    ]:
        with pytest.raises(QuantizeError, match=message):
            run(out, [step | wrong])


def test_long_and_padded_sequences_are_cut_to_pieces(written, out, monkeypatch):
    monkeypatch.setattr(limits, "PIECE_TOKENS", 16)
    monkeypatch.setattr(limits, "MOST_TOKENS", 80)
    ids = np.random.default_rng(0).integers(0, toys.WORDS, (3, 50))
    data = [{"input_ids": ids, "attention_mask": np.arange(50) >= np.array([[10], [0], [0]])}]
    with pytest.warns(QuantizeWarning, match="first 88 tokens .* row 1, from token 48"):
        report = quantize(written("gpt2")[0], data, out, jobs=1)
    assert report["calibration"]["samples"] == 6
    assert report["inputs"][1]["range"] == [1, 1]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_far_positions_are_as_good_in_fp16(written, on_arm, kind):
    model, out, _ = written(kind)
    first, _, *steps = (feed for feed, _ in toys.steps(model, [3, 4, 2100, 2101]))
    found = verify(out, [first, steps[-1]], on_arm("armv8.2"))
    assert found["sqnr_db"] > found["here_sqnr_db"] - 3 > 25


def test_any_cache_may_be_empty(path, out):
    toy = Toy((1, 1, 16))
    past = toy.input("past", (1, "length", 16))
    place = toy.op("Gather", toy.random(64, 16), toy.op("Shape", past, start=1, end=2))
    new = toy.op("MatMul", toy.op("Add", toy.x, place), toy.random(16, 16))
    toy.save(path, toy.op("Concat", past, new, axis=1))
    data = [(noise(1, 1, 16, seed=n), noise(1, n, 16)) for n in (0, 3, 5, 40)]
    quantize(path, data[:3], out, effort="fast")
    for sample, found in zip(data, run(out, data, use_float=True), strict=True):
        assert sqnr(in_onnx(path, *sample)[0], *found.values()) > 70
