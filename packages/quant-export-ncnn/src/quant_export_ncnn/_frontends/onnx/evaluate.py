"""Computes one ONNX node on constant inputs."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ..._ncnn.graph import Array


def evaluate(node: ir.Node, opset: int, inputs: Sequence[Array | None]) -> list[Array]:
    """The node's outputs, as `opset` defines the op. None stands for an input that is left out."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, and many models do without.

    proto = ir.to_proto(node)
    proto.input[:] = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    proto.output[:] = [f"out{i}" for i in range(len(node.outputs))]
    feed = {name: x for name, x in zip(proto.input, inputs, strict=True) if x is not None}
    # In a graph, since the evaluator takes a bare node to be of the newest opset.
    given, made = ([onnx.ValueInfoProto(name=x) for x in names] for names in (feed, proto.output))
    graph = onnx.helper.make_graph([proto], "node", given, made)
    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)))
