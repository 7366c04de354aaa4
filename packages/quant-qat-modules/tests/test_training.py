"""The layers under what training does to a model."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import quant_qat_modules as qat
import training_job
from comparing import behaviour, off, quantizers, switched
from quant_observers import SqnrMeter
from training_job import Everything, images

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def decibels(reference, actual):
    meter = SqnrMeter()
    meter.update(reference.cpu(), actual.cpu())
    return meter.db


@devices
@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_trains_float32_parameters_and_scales(device, frozen):
    model, x = Everything(learnable=True).to(device), images(0).to(device)
    if frozen:
        qat.freeze_bn_stats(model)
    expected = copy.deepcopy(model).cpu()(x.cpu())
    with torch.autocast(device, torch.bfloat16):
        y = model(x)
    y.float().square().mean().backward()
    assert y.dtype == torch.bfloat16
    assert decibels(expected, y) > 25  # bfloat16 has 8 bits too, and flips roundings.
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters()
    )


def test_a_model_cast_to_bfloat16_runs():
    model = Everything(recurrent=False)
    halved = copy.deepcopy(model).bfloat16()
    for training in (True, False):
        expected, y = model.train(training)(images(0)), halved.train(training)(images(0).bfloat16())
        assert decibels(expected, y) > 25


@pytest.mark.parametrize(("recurrent", "learnable"), [(False, False), (True, True)])
def test_compiled_training_matches_eager(recurrent, learnable):
    torch.compiler.reset()
    model, eager = (Everything(recurrent, learnable=learnable) for _ in range(2))
    # This backend recomputes in the backward pass as inductor does. As for the float layers, a
    # recurrent one breaks the graph.
    compiled = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=not recurrent)
    for x in map(images, range(2)):
        assert_close(behaviour(compiled, x), behaviour(eager, x), atol=1e-3, rtol=1e-3)
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("learnable", [False, True])
def test_checkpointing_gives_the_same_gradients(learnable):
    model, plain = (Everything(learnable=learnable) for _ in range(2))
    checkpoint(model, images(1), use_reentrant=False).square().sum().backward()
    plain(images(1)).square().sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_training_follows_a_pass_in_inference_mode():
    model = Everything(learnable=True)
    with torch.inference_mode():
        model(images(0))
        model.eval()(images(0))
    model.train()(images(1)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_sync_batch_norm_can_take_the_place_of_the_folded_one():
    model = Everything().eval()
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    assert type(converted.down.bn) is torch.nn.SyncBatchNorm
    assert torch.equal(converted(images(0)), model(images(0)))


def test_scales_stay_equal_in_two_processes(in_two_processes):
    first, second = in_two_processes(training_job.__file__)
    for mode, steps in first.items():
        # Uncalibrated, each process has only its own batch to go by in the first step.
        assert steps[1:] == second[mode][1:]
        assert steps[1]["module.up.input_quantizer"] != steps[3]["module.up.input_quantizer"]


def test_an_export_right_after_training_is_what_eval_mode_computes(tmp_path):
    model = Everything(recurrent=False)
    model(images(0)).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    torch.onnx.export(model.eval(), (images(1),), path := tmp_path / "m.onnx", verbose=False)
    operators = [node.op_type for node in onnx.load(path).graph.node]
    # Query, key and value are one tensor, so the exporter merges their three quantizers.
    assert operators.count("DequantizeLinear") == len(quantizers(model)) - 2
    assert "BatchNormalization" not in operators
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (actual,) = onnxruntime.InferenceSession(path, settings).run(None, {"x": images(0).numpy()})
    for quantizer in quantizers(model).values():
        quantizer.enable_observer(quantizer.for_weight)
    expected = model(images(0))
    assert_close(torch.from_numpy(actual), expected)
    assert decibels(off(model)(images(0)), switched(model)(images(0))) < 50
