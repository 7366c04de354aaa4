"""The reported accuracy comes from samples that chose nothing, or says that it does not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toys
from quant_export_ncnn import QuantizeWarning
from quant_export_ncnn._data.fitting import Sample
from quant_export_ncnn._data.reservoir import Holdout, SampleReservoir
from quant_export_ncnn._data.store import SampleStore
from quant_export_ncnn._pipeline import choose
from quant_export_ncnn._report.text import summarize
from quant_export_ncnn._scales.calibrate import Calibration
from toys import noise
from toys import searched as quantize


def by_checksum(data):
    return sorted(data, key=lambda x: Sample("", (x,)).checksum)


def figure(model, out, data):
    expected = [toys.in_onnx(model, x[None])[0] for x in data]
    return toys.sqnr(expected, [toys.in_ncnn(out / "model.param", x) for x in data])


@pytest.mark.parametrize("options", [{"effort": "fast"}, {}, {"min_sqnr": 20}])
def test_the_model_does_not_depend_on_the_test_samples(options, classifier, tmp_path):
    data = by_checksum(noise(40, 3, 16, 16))
    louder = by_checksum(noise(400, 3, 16, 16, seed=2) * 1.5)[:8]
    assert Sample("", (louder[-1],)).checksum < Sample("", (data[8],)).checksum
    for name, test in {"a": data[:8], "b": louder}.items():
        report = quantize(classifier, [*data[8:], *test], tmp_path / name, **options)
        checked = report["verification"]
        assert (checked["samples"], checked["used_for"]) == (8, [])
        assert (checked["used_in_calibration"], report["calibration"]["samples"]) == (False, 32)
        expected = figure(classifier, tmp_path / name, test)
        assert report["outputs"][0]["sqnr_db"] == pytest.approx(expected, abs=0.3)
    assert toys.contents(tmp_path / "a") == toys.contents(tmp_path / "b")


def test_with_too_few_samples_the_summary_says_so(classifier, out):
    lines = dict(summarize(report := quantize(classifier, noise(12, 3, 16, 16), out)))
    assert report["verification"]["used_for"] == ["the scales", "the search steps"]
    assert "too few to hold any out" in str(summarize(report))
    assert lines["Verdict"].startswith("fair")
    assert "--eval-data" in (out / "report.html").read_text(encoding="utf-8")


def test_a_budget_leaves_some_of_the_evaluation_data_for_the_test(classifier, samples, out):
    unseen = by_checksum(noise(32, 3, 16, 16, seed=3))
    louder = by_checksum(noise(400, 3, 16, 16, seed=2) * 4)[:8]
    with pytest.warns(QuantizeWarning, match="--min-sqnr 30 is not met: .* on the test samples"):
        report = quantize(classifier, samples, out, eval_data=unseen[8:] + louder, min_sqnr=30)
    [goal] = report["budget"]
    assert (goal["samples"], report["verification"]["samples"]) == (24, 8)
    assert goal["on_test"] == pytest.approx(figure(classifier, out, louder), abs=0.1)
    few = quantize(classifier, samples, out, eval_data=unseen[:6], min_sqnr=20)
    assert few["verification"]["used_for"] == ["the float layers"]


@given(st.lists(st.integers(0, 99), min_size=1, max_size=150), st.randoms(), st.integers(0, 999))
def test_the_draws_lose_nothing_and_ignore_the_order(tmp_path_factory, values, random, allowance):
    def draw(order):
        shelf = SampleStore(tmp_path_factory.getbasetemp(), allowance)
        holdout, reservoir = Holdout(shelf), SampleReservoir(shelf, 30, 400)
        stream = (Sample(str(x), (np.full(1 + x % 9, x, np.float32),)) for x in order)
        passed = sorted(int(x.name) for x in reservoir.watching(holdout.withholding(stream)))
        return passed, *(
            [int(x.arrays[0][0]) for x in some] for some in (holdout.held, reservoir.kept)
        )

    passed, held, kept = draw(values)
    assert passed == sorted(x for x in values if x not in held)
    assert len(held) == (max(len(set(values)) // 8, 8) if len(set(values)) >= 32 else 0)
    assert len(kept) >= min(len(set(passed)), 16)
    assert draw(random.sample(values, len(values))) == (passed, held, kept)


@given(st.lists(st.integers(0, 60), max_size=80), st.integers(16, 40))
def test_withheld_samples_never_pass_and_all_others_do(tmp_path_factory, values, most):
    samples = [Sample(name="", arrays=(np.float32([x]),)) for x in values]
    reservoir = SampleReservoir(SampleStore(tmp_path_factory.mktemp("store"), 2**20), most, 2**20)
    passed = [x.checksum for x in reservoir.withholding(samples, lambda rank: rank % 4 == 3)]
    withheld = {x.checksum for x in reservoir.kept[3::4]}
    assert sorted(passed) == sorted(x.checksum for x in samples if x.checksum not in withheld)


def test_the_first_ranges_have_not_seen_the_validation_samples(classifier, out, monkeypatch):
    calibrated, validated = set(), set()
    scales, search = Calibration.scales, choose.search_plan

    def watching_scales(self, conversion, start, samples):
        samples = list(samples)
        calibrated.update(x.checksum for x in samples)
        return scales(self, conversion, start, samples)

    def watching_search(plan, source, judge, splits, *others):
        validated.update(x.checksum for x in splits.validation)
        return search(plan, source, judge, splits, *others)

    monkeypatch.setattr(Calibration, "scales", watching_scales)
    monkeypatch.setattr(choose, "search_plan", watching_search)
    report = quantize(classifier, noise(16, 3, 16, 16), out, effort="default")
    assert (len(calibrated), len(validated), calibrated & validated) == (12, 4, set())
    assert report["calibration"]["samples"] == 16
