"""Fake quantizers survive what PyTorch does to models."""

import copy
import math

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from feeding import fed, state
from quant_observers import FakeQuantize, NotObservedError, QuantSpec, get_qconfig


class Layer(nn.Linear):
    def __init__(self, target="ncnn", **options):
        torch.manual_seed(0)
        super().__init__(6, 6)
        qconfig = get_qconfig(target, **{"method": "moving_average", **options})
        self.for_input, self.for_weight = qconfig.activation(), qconfig.weight()

    def forward(self, x):
        return nn.functional.linear(self.for_input(x), self.for_weight(self.weight), self.bias)


def batch(seed, size=8):
    return torch.randn(size, 6, generator=torch.Generator().manual_seed(seed)) * (seed + 1)


def gradients(model, run, x):
    model.zero_grad()
    run(x := x.clone().requires_grad_()).square().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


learnable_or_not = pytest.mark.parametrize("learnable", [False, True])


@learnable_or_not
def test_calibration_in_inference_mode_is_followed_by_training(learnable):
    model, plain = Layer(learnable=learnable), fed(Layer(learnable=learnable), batch(0))
    with torch.inference_mode():
        model(batch(0))
    torch.testing.assert_close(gradients(model, model, batch(1)), gradients(plain, plain, batch(1)))
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@learnable_or_not
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_even_for_a_layer_called_twice(reentrant, learnable):
    model, plain = Layer(learnable=learnable), Layer(learnable=learnable)

    def checkpointed(x):
        return checkpoint(model, x, use_reentrant=reentrant)

    for x in (batch(0), batch(5)):
        actual = gradients(model, lambda x: checkpointed(9 * checkpointed(x)), x)
        torch.testing.assert_close(actual, gradients(plain, lambda x: plain(9 * plain(x)), x))
        assert state(model.for_input) == state(plain.for_input)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_steps_are_still_found_in_float32(dtype):
    quantizer, x = FakeQuantize(learnable=True), batch(0).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        y = quantizer(x)
    y.sum().backward()
    assert torch.equal(y, FakeQuantize()(x.float()).to(dtype))
    assert (x.grad.dtype, quantizer.log2_gain.grad.dtype) == (dtype, torch.float32)


def test_a_model_cast_to_half_keeps_a_tiny_scale():
    model = fed(Layer(learnable=True), batch(0) * 1e-9)
    assert state(copy.deepcopy(model).half().for_input) == state(model.for_input)


@pytest.mark.parametrize(
    ("backend", "fullgraph", "options"),
    [
        ("inductor", True, {}),
        ("aot_eager_decomp_partition", True, {"target": "x86"}),  # It recomputes in backward.
        ("aot_eager", True, {"target": "x86", "learnable": True}),
        ("aot_eager", False, {"method": "mse"}),  # The search of a histogram runs eagerly.
    ],
)
def test_compiled_training_matches_eager_from_the_first_batch(backend, fullgraph, options):
    torch.compiler.reset()
    model, plain = Layer(**options), Layer(**options)
    if fullgraph:  # Sizing a per-channel quantizer breaks the graph once.
        for layer in (model, plain):
            layer.for_weight(layer.weight)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    for x in map(batch, range(3)):
        torch.testing.assert_close(
            gradients(model, compiled, x), gradients(plain, plain, x), rtol=1e-4, atol=1e-4
        )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@learnable_or_not
def test_training_never_reads_a_value_back_from_a_device(learnable):
    with torch.device("meta"):
        model = Layer("x86", learnable=learnable)
    for _ in range(2):
        assert gradients(model, model, torch.empty(8, 6, device="meta"))[0].is_meta


def test_nan_that_could_not_be_raised_at_once_gives_nan_and_no_scale():
    torch.compiler.reset()
    quantizer = FakeQuantize()
    compiled = torch.compile(quantizer, backend="eager", fullgraph=True)
    assert compiled(torch.tensor([1.0, math.nan])).isnan().all()
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantizer.calculate_qparams()


def exported(model, path, dynamo):
    if dynamo:
        options = {"dynamic_shapes": ({0: "n"},)}
    else:
        options = {"dynamic_axes": {"x": {0: "n"}}, "input_names": ["x"]}
    torch.onnx.export(model.eval(), (batch(9),), path, dynamo=dynamo, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, settings)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("options", [{}, {"target": "x86", "learnable": True}])
def test_a_layer_exports_as_q_dq_and_is_left_unchanged(tmp_path, options, dynamo):
    model = fed(Layer(**options), batch(0))
    for name, parameter in model.named_parameters():
        parameter.data -= 0.3 * name.endswith("gain")
    before = state(model)
    run = exported(model, tmp_path / "model.onnx", dynamo)
    assert state(model) == before
    graph = onnx.load(tmp_path / "model.onnx").graph
    pairs = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(pairs) == 2
    if dynamo:
        stored = {tensor.name for tensor in graph.initializer}
        assert {name for node in pairs for name in node.input[1:]} <= stored
    model.for_input.enable_observer(False)
    torch.testing.assert_close(run(batch(2, 50)), model(batch(2, 50)))


@pytest.mark.parametrize(
    "spec",
    [
        QuantSpec(signed=False, power_of_two=True),
        QuantSpec(bits=3, symmetric=False, axis=-1),
        QuantSpec(bits=7, symmetric=False, signed=False),
    ],
)
def test_onnx_runtime_clips_where_the_grid_ends(tmp_path, spec):
    quantizer = fed(FakeQuantize(spec=spec, learnable=True), batch(0))
    run = exported(quantizer, tmp_path / "model.onnx", dynamo=True)
    assert torch.equal(run(batch(3, 200)), quantizer(batch(3, 200)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_fixed_scales(strict):
    model = fed(Layer(), batch(0))
    program = torch.export.export(model, (batch(1),), strict=strict).module()
    actual = program(batch(9))
    model.for_input.enable_observer(False)
    assert torch.equal(actual, model(batch(9)))


def test_the_example_input_of_an_export_is_no_calibration():
    with pytest.raises(NotObservedError, match="no scale to export"):
        torch.export.export(Layer(), (batch(0),))
