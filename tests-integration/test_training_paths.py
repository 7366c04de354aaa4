"""Build, calibrate, train, convert and export to ONNX, on each device. No step needs ncnn."""

import copy
from importlib.util import find_spec

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from quant_dbr import convert
from quant_observers import SqnrMeter
from shipping import DEVICES, WAYS, simulated, stripes, trained


def agree(expected, actual, least_db):
    meter = SqnrMeter()
    meter.update(expected, actual)
    return meter.db >= least_db


@pytest.mark.filterwarnings("ignore:int8 is emulated")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", WAYS)
def test_a_trained_model_computes_the_same_wherever_it_goes(way, device, tmp_path):
    model, (images, labels) = trained(way, device), stripes(64, 2)
    expected = simulated(model, images)
    assert (expected.argmax(1) == labels).float().mean() > 0.9
    assert agree(expected, simulated(copy.deepcopy(model).cpu(), images), 45)
    if way == "dbr":
        assert agree(expected, simulated(convert(model), images), 45)

    path = str(tmp_path / "model.onnx")
    options = {"dynamo": find_spec("onnxscript") is not None, "opset_version": 20, "verbose": False}
    torch.onnx.export(model, (images[:4].to(device),), path, input_names=["x"], **options)
    onnx.checker.check_model(path, full_check=True)
    assert sum(node.op_type == "DequantizeLinear" for node in onnx.load(path).graph.node) >= 10
    [actual] = ReferenceEvaluator(path).run(None, {"x": images[:4].numpy()})
    assert agree(expected[:4], torch.from_numpy(actual), 45)
