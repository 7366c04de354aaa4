"""Makes one graph of a merged decoder, whose `If` has a branch for the prompt and one for a step.

The step's branch serves for both, once it has a causal mask and computes the caches of the
encoder's output as the other does. The float check then holds it to both branches.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...._data.decoder import BRANCH, is_cross_cache, present_of

_MASKED = np.float32(-1e9)


def is_merged(graph: ir.Graph) -> bool:
    return _choice(graph) is not None


def _choice(graph: ir.Graph) -> ir.Node | None:
    readers = (node for x in graph.inputs if x.name == BRANCH for node in x.consumers())
    return next((x for x in readers if x.op_type == "If" and x.graph is graph), None)


def unmerge(model: ir.Model) -> None:
    """Change the model in place, if it is a merged decoder. It keeps all its inputs."""
    graph = model.graph
    if not (choice := _choice(graph)):
        return
    names = [value.name or "" for value in choice.outputs]
    step, prompt = (_moved_out(choice, f"{x}_branch") for x in ("then", "else"))
    caches = {x: names.index(y) for x in graph.inputs if (y := present_of(x.name or "", names))}
    for past, index in caches.items():
        if is_cross_cache(past.name or ""):
            step[index] = prompt[index]
            past.replace_all_uses_with(prompt[index])
        else:
            for softmax in _softmaxes_after(past):
                _mask_the_future(softmax)
    for old, new in zip(choice.outputs, step, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(choice, safe=True)
    for tidy in (
        passes.TopologicalSortPass(),
        passes.RemoveUnusedNodesPass(),
        passes.NameFixPass(),
    ):
        tidy(model)


def _moved_out(choice: ir.Node, attribute: str) -> list[ir.Value]:
    """Put the nodes of a branch in front of the `If`, and return the branch's outputs."""
    graph, branch = choice.graph, choice.attributes[attribute].as_graph()
    assert graph is not None
    outputs, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    graph.insert_before(choice, nodes)
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.name = f"{name} of {attribute}" if name in graph.initializers else name
        graph.register_initializer(value)
    return outputs


def _reached(values: Iterable[ir.Value], *ends: str) -> Iterator[ir.Node]:
    """The first nodes of these types that the values reach."""
    left, seen = list(values), set[ir.Node]()
    while left:
        for node in (x for x in left.pop().consumers() if x not in seen and x.op_type != "Shape"):
            seen.add(node)
            if node.op_type in ends:
                yield node
            else:
                left += node.outputs


def _softmaxes_after(past: ir.Value) -> list[ir.Node]:
    scores = (node.outputs[0] for node in _reached([past], "MatMul"))
    return [x for x in _reached(scores, "MatMul", "Gemm", "Softmax") if x.op_type == "Softmax"]


def _mask_the_future(softmax: ir.Node) -> None:
    """A step of one token has no future, so its branch may lack this mask."""
    graph, scores = softmax.graph, softmax.inputs[0]
    assert graph is not None

    def op(kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        given = [x if isinstance(x, ir.Value) else constant(x) for x in inputs]
        node = ir.node(kind, given, attributes, name=f"{softmax.name}/causal/{kind}")
        graph.insert_before(softmax, node)
        return node.outputs[0]

    def constant(value: Any) -> ir.Value:
        return op("Constant", value=ir.tensor(np.asarray(value)))

    rows, columns = (op("Gather", op("Shape", scores), axis) for axis in (-2, -1))
    own = op("Reshape", op("Range", op("Sub", columns, rows), columns, 1), [-1, 1])
    is_future = op("Cast", op("Greater", op("Range", 0, columns, 1), own), to=ir.DataType.FLOAT)
    softmax.replace_input_with(0, op("Add", scores, op("Mul", is_future, _MASKED)))
