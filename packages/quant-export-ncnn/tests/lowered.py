"""Holds the rules and the float passes to ONNX Runtime, without the rest of the pipeline."""

import os

import numpy as np
import onnx_ir as ir
import onnxruntime
from hypothesis import HealthCheck, settings
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from quant_export_ncnn._data.conditions import first_unmet, simplify
from quant_export_ncnn._frontends.onnx.lower.builder import Forms
from quant_export_ncnn._frontends.onnx.lower.lowering import Lowering
from quant_export_ncnn._frontends.onnx.read.normalize import normalize
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import tidy
from quant_export_ncnn._ncnn.ports import make_feed
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._passes.order import run_passes
from quant_export_ncnn._passes.rows import in_fast_forms
from quant_export_ncnn._targets.target import TARGETS
from toys import noise

# RANDOM_GRAPHS=5000 tries that many, in place of the few that keep the tests quick.
MANY = int(os.environ.get("RANDOM_GRAPHS", 0))
SETTINGS = settings(
    max_examples=MANY or 120,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
REFUSALS = errors.Fail, errors.InvalidArgument, errors.RuntimeException


class NotLoweredError(AssertionError):
    """A node was refused."""


class Comparison:
    """Asserts that ncnn computes what ONNX Runtime does, and gives the types of the layers.

    The model is lowered on `arrays`, with its named axes dynamic. Of the `later` samples, each that
    both ONNX Runtime and the `conditions` take must be right too. `refused` has the shapes of those
    that only the conditions rule out.
    """

    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        self.options = onnxruntime.SessionOptions()
        self.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.options.intra_op_num_threads, self.options.log_severity_level = 1, 4

    def __call__(
        self, toy, *outputs, opset=19, arrays=None, later=(), target="cpu", batch_axis=None
    ):
        path = toy.save(self.folder / "toy.onnx", *outputs, opset=opset)
        self.session, model = onnxruntime.InferenceSession(path, self.options), ir.load(path)
        normalize(model)
        arrays = arrays or [noise(*x.shape, seed=i) for i, x in enumerate(model.graph.inputs)]
        expected, named = self.expected(arrays), {}
        for index, value in enumerate(model.graph.inputs):
            for axis, size in enumerate(value.shape):
                if not isinstance(size, int):
                    named.setdefault(size.value, []).append((index, axis))
        shapes, axes = [x.shape for x in arrays], [batch_axis] * len(arrays)
        forms = Forms(sdpa=target == "x86")
        lowering = Lowering(model, shapes, axes, {}, dynamic=list(named.values()), forms=forms)
        if lowering.walk.obstacles:
            raise NotLoweredError(lowering.walk.obstacles[0])
        made = self.made = lowering.up_to(list(model.graph.outputs))
        blobs = [port.blob for port in made.outputs]
        context = Context(
            outputs=blobs,
            shapes={blob: (1, *shape) for blob, shape in made.shapes.items()},
            dynamic_axes=made.dynamic_axes,
            target=TARGETS[target],
        )
        graph = self.graph = run_passes(tidy(made.graph, blobs), context)
        self.engine.clear()
        param = write_graph(in_fast_forms(graph), self.folder / "toy.param")
        self.net = self.engine.load_ncnn(param, "toy", exact=True)
        self.conditions, self.refused = simplify(made.conditions), []
        assert first_unmet(self.conditions, arrays) is None
        self.compare(arrays, expected)
        for sample in later:
            self.compare_later(sample)
        return [layer.type for layer in graph if layer.type not in ("Input", "Split")]

    def is_valid(self, toy, value, arrays):
        """Whether ONNX Runtime computes this value, and it is neither empty nor huge."""
        path = toy.save(self.folder / "toy.onnx", value, opset=19)
        try:
            self.session = onnxruntime.InferenceSession(path, self.options)
            return all(x.size and np.abs(x).max() < 1e30 for x in self.expected(arrays))
        except REFUSALS:
            return False

    def expected(self, arrays):
        names = (value.name for value in self.session.get_inputs())
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def compare_later(self, arrays):
        is_unmet = bool(first_unmet(self.conditions, arrays))
        assert is_unmet == bool(first_unmet(self.made.conditions, arrays))
        try:
            expected = self.expected(arrays)
        except REFUSALS:
            return
        if not is_unmet:
            self.compare(arrays, expected)
        elif all(x.size for x in expected):
            self.refused.append(arrays[0].shape)

    def compare(self, arrays, expected):
        made, name = self.made, str([x.shape for x in arrays])
        blobs = self.graph.in_order(port.blob for port in made.outputs)
        found = self.net.run(make_feed(made.inputs, arrays), blobs, name, dirty=True)
        for port, shape, wanted in zip(made.outputs, made.output_shapes, expected, strict=True):
            got, is_number = port.from_ncnn(found[port.blob], shape), np.abs(wanted) < 1e30
            assert got.shape == wanted.shape, name
            tolerance = 2e-4 * max(np.abs(wanted[is_number]).max(initial=0), 1)
            np.testing.assert_allclose(
                got[is_number], wanted[is_number], 0, tolerance, err_msg=name
            )
            assert (np.sign(got) == np.sign(wanted))[np.isinf(wanted)].all()
