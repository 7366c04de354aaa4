"""A part of a graph: as `--inputs` and `--outputs` name it, and the largest one that converts."""

import difflib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from ...._errors import QuantizeError, listed


@dataclass(frozen=True)
class Cut:
    """The tensors at which the model starts and ends. With none, it does so at its own.

    Attributes:
        is_turned: Whether to keep what computes the inputs of that part, in its place.
        types: By name, the dtype and the sizes that a run showed each of the `inputs` to have.
    """

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    is_turned: bool = False
    types: Mapping[str, tuple[str, Sequence[int | str]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


def as_option(names: Sequence[str], option: str = "--outputs") -> str:
    return " ".join(f"{option} {shlex.quote(name)}" for name in names)


def cut_model(model: ir.Model, cut: Cut) -> None:
    """Cut the model at these tensors.

    Of the model's own inputs, those stay that the part still needs.
    """
    graph = model.graph
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    starts, ends = _find(graph, "--inputs", cut.inputs), _find(graph, "--outputs", cut.outputs)
    if cut.is_turned:
        needed = _needed(graph, ends or graph.outputs, starts)
        starts, ends = [], [*starts, *(x for x in graph.inputs if x in needed and x not in starts)]
    if ends:
        graph.outputs.clear()
        graph.outputs.extend(ends)
    for index, value in enumerate(starts):
        if value.producer():
            dtype, sizes = cut.types.get(value.name or "", ("float32", None))
            kind = value.type or ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
            shape = value.shape if sizes is None else ir.Shape(sizes)
            starts[index] = ir.Value(name=value.name, type=kind, shape=shape)
            value.name = f"{value.name} before the cut"
            value.replace_all_uses_with(starts[index], replace_graph_outputs=True)
    others = [value for value in graph.inputs if value not in starts]
    graph.inputs.clear()
    graph.inputs.extend([*starts, *others])
    _detach_dead_branches(graph)
    RemoveUnusedNodesPass()(model)
    for value in [x for x in graph.inputs if not x.uses() and x not in ends]:
        if value in starts:
            raise QuantizeError(f"No output depends on --inputs {value.name!r}. Leave it out.")
        graph.inputs.remove(value)
    if not graph.inputs:
        raise QuantizeError(f"{as_option(cut.outputs)} depends on no input. Name a later tensor.")


def _needed(
    graph: ir.Graph, ends: Sequence[ir.Value], starts: Sequence[ir.Value] = ()
) -> set[ir.Value | None]:
    """The values that the `ends` are computed from, back to the `starts`."""
    needed: set[ir.Value | None] = {*ends}
    for node in reversed(graph):
        if any(x in needed and x not in starts for x in node.outputs):
            needed.update(x for each in _with_bodies(node) for x in each.inputs)
    return needed


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return list(ir.traversal.RecursiveGraphIterator([node]))  # type: ignore[arg-type]


def _detach_dead_branches(graph: ir.Graph) -> None:
    """The body of an unused `If` or `Loop` would go on using the tensors around it."""
    needed = _needed(graph, graph.outputs)
    for node in (x for x in graph if needed.isdisjoint(x.outputs)):
        for inner in _with_bodies(node)[1:]:
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)


def _find(graph: ir.Graph, option: str, given: Sequence[str]) -> list[ir.Value]:
    """Find a tensor by its name, or by that of its node, which a viewer shows first."""
    known = {node.name: [*node.outputs] for node in graph if node.name}
    known |= {
        x.name: [x] for x in (*graph.inputs, *(x for n in graph for x in n.outputs)) if x.name
    }
    names = [x for text in given for x in ([text] if text in known else text.split(","))]
    for name in (x.strip() for x in names if x not in known and x.strip() not in known):
        nearest = listed([*map(repr, difflib.get_close_matches(name, known, cutoff=0))])
        raise QuantizeError(
            f"{option} {name!r} is no tensor or node of the model. The nearest names are {nearest}."
        )
    return [*dict.fromkeys(x for name in names for x in known.get(name) or known[name.strip()])]
