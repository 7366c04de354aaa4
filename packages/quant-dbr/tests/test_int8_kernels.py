"""Every kernel against sums in float64, on the values that make a careless one saturate."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from eager_nets import DEVICES
from quant_dbr._int8 import onednn
from quant_dbr._int8.epilogue import Epilogue
from quant_dbr._int8.grid import Grid
from quant_dbr._int8.kernels import Form, InFloat, IntMm
from quant_dbr._int8.weight import Int8Weight
from quant_observers import QuantSpec, get_qconfig, quantize

seeds, zero_points = st.integers(0, 2**31), st.sampled_from([0, 1, 77, 128, 255])
needs_onednn = pytest.mark.skipif(onednn.support() == "none", reason="needs x86")


def extreme(shape, low, high):
    return torch.randint(low - 100, high + 100, shape).clamp(low, high)


def filters_for(target, shape):
    weight, quantizer = extreme(shape, -100, 100).float(), get_qconfig(target).weight()
    quantizer(weight)
    return quantize(weight, quantizer.calculate_qparams()[0], quantizer.spec).to(torch.int8)


def sums(kernel, q, zero_point, channels):
    ones = torch.ones(channels, device=q.device)
    grid = Grid(1.0, zero_point, 0, 255, False, False)
    return kernel(q.to(torch.uint8), grid, Epilogue(ones), None).double().cpu()


@given(seeds, zero_points, st.sampled_from(["x86", "x86_vnni"]), st.data())
def test_convolutions_are_exact(seed, zero_point, target, data):
    torch.manual_seed(seed)
    dims, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2, 5]))
    inputs, outputs = (data.draw(st.sampled_from([1, 2, 3, 4, 16])) for _ in range(2))
    sizes, stride, dilation, padding = (
        data.draw(st.tuples(*[st.integers(*ends)] * dims))
        for ends in ((1, 3), (1, 2), (1, 2), (0, 2))
    )
    filters = filters_for(target, (outputs * groups, inputs, *sizes))
    q = extreme((2, inputs * groups, *[6] * dims), 0, 255)
    form = Form("conv", groups, stride, padding, dilation)
    kernel = Int8Weight(filters, torch.ones(len(filters))).kernel(form)
    convolve = getattr(functional, f"conv{dims}d")
    options = (None, stride, padding, dilation, groups)
    expected = convolve((q - zero_point).double(), filters.double(), *options)
    assert torch.equal(sums(kernel, q, zero_point, len(filters)), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [None, IntMm, InFloat], ids=["chosen", "IntMm", "InFloat"])
@given(seeds, zero_points, st.tuples(*[st.integers(1, 70)] * 3))
def test_products_are_exact(device, kind, seed, zero_point, sizes):
    if kind is IntMm and device == "cpu" and onednn.support() != "exact":
        pytest.skip("torch._int_mm is for CUDA, and may saturate on this CPU")
    torch.manual_seed(seed)
    filters, q = filters_for("x86_vnni", sizes[1:]), extreme(sizes[::2], 0, 255)
    weight = Int8Weight(filters, torch.ones(len(filters))).to(device)
    kernel = kind(weight.values, Form()) if kind else weight.kernel(Form())
    expected = (q - zero_point).double() @ filters.double().T
    assert torch.equal(sums(kernel, q.to(device), zero_point, len(filters)), expected)


@needs_onednn
def test_the_x86_preset_needs_only_one_pass_on_any_cpu():
    torch.manual_seed(0)
    assert onednn.has_headroom(filters_for("x86", (8, 16, 3, 3)), 1)
    assert not onednn.has_headroom(filters_for("x86_vnni", (8, 16, 3, 3)), 1)


@needs_onednn
def test_all_of_that_holds_without_vnni():
    check = "from quant_dbr._int8.onednn import support; assert support() == 'saturates'"
    script = f"{check}; import pytest; exit(pytest.main([{__file__!r}, '-qk', 'are_exact']))"
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()


@pytest.mark.parametrize("device", DEVICES)
@given(st.floats(1e-4, 100), zero_points, st.booleans())
def test_inputs_are_rounded_as_the_simulation_rounds_them(device, scale, zero_point, half_away):
    scale = float(torch.tensor(scale))
    x = torch.cat([torch.arange(-600, 600) / 2 * scale, torch.tensor([1e30, -1e30, torch.inf])])
    rounding = "half_away" if half_away else "half_even"
    spec = QuantSpec(symmetric=False, signed=False, rounding=rounding)
    actual = Grid(scale, zero_point, 0, 255, half_away, False).integers(x.to(device))[0]
    assert actual.tolist() == quantize(x, scale, spec, zero_point).tolist()


@given(seeds)
def test_each_token_uses_the_whole_grid_whatever_its_size(seed):
    torch.manual_seed(seed)
    x = torch.randn(6, 9) * torch.tensor([0, 1e-20, 1e-3, 1, 1e4, 1e30])[:, None]
    grid = Grid(1.0, 128, 1, 255, False, True)
    q, scales = grid.integers(x)
    assert (q.int() - 128).abs().amax(1).tolist() == [0, *[127] * 5]
    assert torch.equal((q.int() - 128) * scales, grid.rounded(x))
