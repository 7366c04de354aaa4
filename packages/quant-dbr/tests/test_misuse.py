"""What would otherwise go wrong without a word, or with a puzzling one."""

import math

import pytest
import torch
from torch import nn

from eager_nets import X86, Mixed, both, images, mixed
from quant_dbr import DbrError, convert
from quant_dbr._int8 import onednn
from quant_dbr._int8.epilogue import Epilogue
from quant_dbr._int8.grid import Grid
from quant_dbr._int8.kernels import Form
from quant_observers import get_qconfig


@pytest.mark.parametrize("config", [X86, get_qconfig("ncnn")], ids=["x86", "ncnn"])
def test_nan_does_not_become_a_plausible_number(config):
    int8, x = both(nn.Conv2d(3, 4, 1), images(), config=config)[1], images()
    x[1, 2, 3, 4] = math.inf
    assert int8(x).isfinite().all()  # It saturates, as in the simulation.
    x[1, 2, 3, 4] = math.nan
    with pytest.raises(DbrError, match="NaN"):
        int8(x)


def test_nan_stays_in_its_token():
    int8, x = both(nn.Linear(6, 4), images())[1], images()[0, 0]
    x[2, 0] = math.nan
    assert int8(x).isnan().all(1).tolist() == [False, False, True, False, False, False]


TRACERS = {
    "strict": lambda model, x: torch.export.export(model, (x,), strict=True),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False),
    "onnx": lambda model, x: torch.onnx.export(model, (x,), verbose=False),
    "older onnx": lambda model, x: torch.onnx.export(model, (x,), "unused.onnx", dynamo=False),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_tracing_a_converted_model_points_to_the_prepared_one(tracer):
    pytest.importorskip("onnxscript")
    int8 = both(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()), images())[1]
    with pytest.raises(Exception, match="Export the prepared model"):
        TRACERS[tracer](int8, images())


def test_a_layer_that_was_replaced_after_prepare_is_named():
    prepared = mixed()
    prepared.head = Mixed().head
    with pytest.raises(DbrError, match="'head' was replaced"):
        convert(prepared)


@pytest.mark.skipif(onednn.support() == "none", reason="needs oneDNN")
def test_each_shape_gets_the_weights_as_they_are_packed_for_it(monkeypatch):
    """With AVX-512, the layout for 137 rows makes a call with one row 300 times as slow."""
    real, filters, given = onednn._OPS, torch.ones(64, 64, dtype=torch.int8), {}

    class Ops:
        @staticmethod
        def qlinear_prepack(filters, shape):  # Two layouts, on any CPU.
            return real.qlinear_prepack(filters if shape[0] > 16 else filters[:32], shape)

        class qlinear_pointwise:
            @staticmethod
            def default(q, scale, zero_point, packed, *rest):
                given[len(q)] = packed

    monkeypatch.setattr(onednn, "_OPS", Ops)
    kernel, grid = onednn.OneDnnLinear(filters, Form()), Grid(1.0, 0, 0, 255, False, False)
    for rows in (137, 1, 138, 1):
        kernel(torch.ones(rows, 64, dtype=torch.uint8), grid, Epilogue(torch.ones(64)), None)
    assert given[1].shape != given[137].shape
    assert given[138] is given[137]
