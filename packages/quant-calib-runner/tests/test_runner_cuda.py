"""Calibration on CUDA."""

import math

import pytest
import torch

from nets import Net, batches
from quant_calib_runner import CalibrationError, calibrate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_the_forward_pass_never_waits_and_the_scales_are_the_cpus():
    def never_waiting(model, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return model(batch["x"])
        finally:
            torch.cuda.set_sync_debug_mode("default")

    ranges = calibrate(Net().cuda(), [{"x": x} for x in batches()], forward=never_waiting).ranges
    for name, expected in calibrate(Net(), batches()).ranges.items():
        torch.testing.assert_close(ranges[name].scale, expected.scale, rtol=0.02, atol=0)


def test_nan_still_names_the_layer_and_the_sample():
    data = batches()
    data[2][5, 1] = math.nan
    with pytest.raises(CalibrationError, match=r"'first.input_q'.*sample 5 of batch 2"):
        calibrate(Net().cuda(), data)
