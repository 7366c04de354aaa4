"""`quantize(qconfig=)`: the user's observers choose the scales."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from quant_export_ncnn import QuantizeError
from quant_observers import MinMaxObserver, PerChannelMinMaxObserver, QuantSpec, get_qconfig
from toys import contents, quantize, shipped_sqnr, table_rows


class Eight:
    """An observer of the user's own, which always answers with the range 8."""

    def __call__(self, x):
        return x

    def calculate_qparams(self):
        return torch.tensor([8 / 127]), torch.tensor([0])


def config(activation=MinMaxObserver, weight=PerChannelMinMaxObserver):
    return SimpleNamespace(activation=activation, weight=weight)


def test_a_preset_gives_what_its_method_does(classifier, samples, tmp_path):
    quantize(classifier, samples, tmp_path / "a", qconfig=get_qconfig("ncnn", method="kl"))
    quantize(classifier, samples, tmp_path / "b", method="kl")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_its_observers_set_the_ranges_and_the_search_keeps_them(classifier, samples, out, effort):
    report = quantize(classifier, samples, out, qconfig=config(Eight), effort=effort)
    assert report["layers"][0]["input_range"][1] == pytest.approx(8)
    assert not [x for x in report["calibration"]["steps"][1:] if "range" in x["step"]]
    assert shipped_sqnr(classifier, out, samples[0]) > 15


def test_a_weight_observer_with_one_scale_gives_it_to_each_filter(classifier, samples, out):
    quantize(classifier, samples, out, qconfig=config(weight=MinMaxObserver))
    assert np.ptp(table_rows(out)["head_param_0"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qconfig": "ncnn"}, r"needs activation\(\) and weight\(\)"),
        ({"qconfig": get_qconfig("x86")}, "no fixed scale"),
        ({"qconfig": get_qconfig("x86", per_token=False)}, r"activation\(\) has .*symmetric grid"),
        ({"qconfig": get_qconfig("ncnn", weight_bits=4)}, r"weight\(\) has .*bits=4"),
        ({"qconfig": config(lambda: MinMaxObserver(QuantSpec(bits=7)))}, "bits=7"),
        ({"qconfig": config(lambda: 3)}, r"activation\(\) is no use"),
        ({"qconfig": config(), "method": "kl"}, "cannot come from --method and qconfig"),
    ],
)
def test_what_ncnn_cannot_use_is_refused(classifier, samples, out, options, message):
    with pytest.raises(QuantizeError, match=message):
        quantize(classifier, samples, out, **options)
    assert not out.exists()
