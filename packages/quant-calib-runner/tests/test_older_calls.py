"""What users of NVIDIA's calibration helpers write."""

import pytest
import torch

from nets import Net, batches
from quant_calib_runner import CalibrationError, calibrate, collect_stats, compute_amax


class Logger(list):
    def log_metric(self, name, value):
        self.append((name, value))


def methods(ranges):
    return {x.method for x in ranges.values()} - {"PairSumObserver"}


def test_calibrate_takes_a_logger_a_count_and_a_percentile():
    report = calibrate(Net(), batches(), logger := Logger(), calib_iter=2, percentile=99.99)
    assert (report.batches, methods(report.ranges)) == (2, {"percentile"})
    assert [name for name, _ in logger] == [
        "calib.total_ips",
        "calib.data_time",
        "calib.compute_latency",
    ] * 2
    assert sum(x for name, x in logger if "latency" in name) == pytest.approx(
        report.compute_seconds
    )
    by_position = calibrate(Net(), batches(), None, 2, 90.0).ranges
    by_name = calibrate(Net(), batches(), num_batches=2, method="percentile", percentile=90).ranges
    assert all(torch.equal(x.scale, by_name[name].scale) for name, x in by_position.items())


def test_their_count_is_a_limit_and_is_one_by_default():
    assert calibrate(Net(), batches(), None).batches == 1
    for data in (batches(), iter(batches())):
        assert collect_stats(Net(), data, None, 999).batches == len(batches())
    assert collect_stats(Net(), iter(batches()), None, 2).batches == 2
    assert collect_stats(Net(), batches(), logger=Logger(), num_batches=2).batches == 2


def test_entropy_is_kl_and_a_bare_percentile_is_that_method():
    collect_stats(model := Net(), batches())
    assert methods(compute_amax(model)) == {"mse"}
    assert methods(compute_amax(model, method="entropy")) == {"kl"}
    assert methods(compute_amax(model, percentile=99.99)) == {"percentile"}


def test_what_is_neither_theirs_nor_ours_is_named():
    with pytest.raises(CalibrationError, match="logger=16"):
        calibrate(Net(), batches(), 16)
    with pytest.raises(CalibrationError, match="only count"):
        calibrate(Net(), batches(), calib_iter=1, num_batches=2)
    with pytest.raises(TypeError, match="num_batchs"):
        calibrate(Net(), batches(), num_batchs=2)
