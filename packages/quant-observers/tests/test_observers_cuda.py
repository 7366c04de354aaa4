"""CUDA gives the CPU's results, without waiting for the device."""

import math

import pytest
import torch

from feeding import draw, fed, qparams, state
from quant_observers import FakeQuantize, HistogramObserver, NonFiniteError, get_qconfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture
def never_waiting():
    def run(module, *batches):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return [module(batch) for batch in batches]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_histogram_equals_the_cpus(never_waiting, dtype):
    batches = [draw("relu", 1 << 20).to(dtype), torch.tensor([-math.inf, -99], dtype=dtype)]
    observer, expected = HistogramObserver().cuda(), fed(HistogramObserver(), *batches)
    never_waiting(observer, *(batch.cuda() for batch in batches))
    assert state(observer) == state(expected)
    assert qparams(observer)[0] == pytest.approx(qparams(expected)[0])


def test_nan_is_raised_when_the_scale_is_asked_for(never_waiting):
    observer = HistogramObserver().cuda()
    never_waiting(observer, torch.tensor([1.0, math.nan]).cuda())
    with pytest.raises(NonFiniteError):
        observer.calculate_qparams()


@pytest.mark.parametrize(
    "make", [FakeQuantize, get_qconfig("ncnn").weight], ids=["input", "weight"]
)
def test_fake_quantization_is_within_a_step_of_the_cpus(never_waiting, make):
    x, quantizer = draw("gaussian", 4096).view(8, -1), make().cuda()
    (y,) = never_waiting(quantizer, x.cuda())
    difference = (y.cpu() - make()(x)).abs()
    assert difference.max() < 1.01 * quantizer.scale.max().item()
    assert (difference > 1e-5).sum() < 4  # A value within an ulp of a half may round either way.
