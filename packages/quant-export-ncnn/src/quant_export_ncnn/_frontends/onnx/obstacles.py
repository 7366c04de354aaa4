"""What to tell the user about a node that does not convert, and where to cut it off."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from .lower.functions import has_definition
from .lower.lowering import fits_ncnn
from .lower.op import RULES
from .lower.tensor import Tensor
from .lower.walk import POST_PROCESSING, Walk, reads
from .read.cutting import Cut, as_option
from .read.source import OnnxSource

_START, _END = "start", "end"
_OF_SIZES, _FILLING = ("Shape", "Size"), ("ConstantOfShape", "Range")
_SCOPE = re.compile(r"/?([^/.]+)[/.]")
_LARGE = 0.05  # Of the weights.


@dataclass(frozen=True)
class Remedy:
    """A cut before the nodes that do not convert.

    Attributes:
        outputs: Tensors that were all built, and from which the rest of the model can be computed.
        share: Of the weights, those that come before them.
    """

    outputs: list[str]
    share: float

    def __str__(self) -> str:
        lost = (
            f" That leaves {1 - self.share:.0%} of the weights out." if self.share < 0.995 else ""
        )
        return (
            f"The model converts up to there: add {as_option(self.outputs)}, and compute the rest "
            f"in the application.{lost}"
        )


@dataclass(frozen=True)
class Part:
    """Layers that lie behind a node which does not convert, and the share of weights in them."""

    name: str
    cut: Cut
    share: float


def never_converts(node: ir.Node) -> bool:
    assert node.graph is not None
    kind, opset = node.op_type, node.graph.opset_imports[""]
    if kind in (*RULES, *_OF_SIZES, "If", "Loop", "Constant", "ConstantOfShape", "Range"):
        return False
    return kind in POST_PROCESSING or not has_definition(kind, opset)


def _narrowest(
    edges: Iterable[tuple[object, object]],
    values: Mapping[ir.Value, bool],
) -> list[str] | None:
    """The names of the fewest values that part the start from the end, and the latest such.

    An edge leads to the pair of a value and "made". `values` tells which of them may be cut.
    """
    import networkx as nx  # Slow to import, and only a refused model needs it.

    flows = nx.DiGraph(edges)
    flows.add_nodes_from((_START, _END))
    for value, may_be_cut in values.items():  # An edge without a capacity cannot be cut.
        flows.add_edge((value, "made"), value, **({"capacity": 1} if may_be_cut else {}))
    try:
        _, (before, after) = nx.minimum_cut(flows, _START, _END)
    except nx.NetworkXUnbounded:
        return None
    return [x.name or "" for x in values if (x, "made") in before and x in after]


def find_remedy(source: OnnxSource, graph: ir.Graph, walk: Walk) -> Remedy | None:
    """The fewest tensors that part the built layers with weights from all that was not built."""
    weighted = {x.output: x.size for x in source.origins}
    built = {
        value: fits_ncnn(x.shape)
        for value, x in walk.values.items()
        if isinstance(x, Tensor) and value.graph is graph
    }
    edges: list[tuple[object, object]] = [(x, _END) for x in graph.outputs if x in built]
    edges += [(_START, (x, "made")) for x in built if weighted.get(x.name or "")]
    for node in graph:
        for value, output in itertools.product(reads(node), node.outputs):
            if value in built and (output in built or output not in walk.values):
                edges.append((value, (output, "made") if output in built else _END))
    if not (names := _narrowest(edges, built)):
        return None
    return Remedy(names, sum(weighted.get(x.name or "", 0) for x in built) / sum(weighted.values()))


def later_parts(source: OnnxSource, graph: ir.Graph, walk: Walk) -> Iterator[Part]:
    """The large parts behind the obstacles, which may convert by themselves. The largest is first.

    Layers belong together if the same obstacles come before them, and their names begin alike.
    """
    weights = {x.output: x.size for x in source.origins}
    blocked = {x.node for x in walk.obstacles} | set(filter(never_converts, graph))
    behind: dict[ir.Value, frozenset[ir.Node]] = dict.fromkeys(graph.inputs, frozenset())
    groups: dict[tuple[object, str], list[ir.Node]] = {}
    for node in graph:  # Constants get no entry.
        if (given := [behind[x] for x in reads(node) if x in behind]) or node in blocked:
            found = frozenset().union(*given, blocked.intersection([node]))
            behind |= dict.fromkeys(node.outputs, found)
            if weights.get(node.outputs[0].name or ""):
                start = _SCOPE.match(node.name or "")
                groups.setdefault((found, start[1] if start else ""), []).append(node)

    def share(nodes: list[ir.Node]) -> float:
        return sum(weights[x.outputs[0].name or ""] for x in nodes) / sum(weights.values())

    for (obstacles, scope), nodes in sorted(groups.items(), key=lambda x: -share(x[1])):
        others = blocked.union(*groups.values()).difference(nodes)
        if obstacles and share(nodes) >= _LARGE and (cut := _around(graph, nodes, others, behind)):
            yield Part(repr(scope or nodes[0].name), cut, share(nodes))


def _around(
    graph: ir.Graph, nodes: list[ir.Node], others: set[ir.Node], computed: Collection[ir.Value]
) -> Cut | None:
    """The cut that keeps these nodes, and none of the `others`."""
    sizes: set[ir.Value] = set()
    for node in graph:
        given = [x for x in reads(node) if x in computed]
        is_size = node.op_type in _OF_SIZES or (sizes.issuperset(given) and node not in others)
        sizes.update(node.outputs if is_size and node.op_type not in _FILLING else ())
    values = {x: x not in sizes for x in computed}
    links: list[tuple[object, object]] = [
        (x, (y, "made")) for node in graph for x in reads(node) if x in values for y in node.outputs
    ]
    inside = _between(graph, nodes)
    earlier = [(_START, (y, "made")) for x in others - inside for y in x.outputs]
    read = [
        (y, _END) for x in inside for y in reads(x) if y in values and y.producer() not in inside
    ]
    inputs = _narrowest([*links, *earlier, *read], values)
    known = {x for node in inside for x in (*reads(node), *node.outputs)}
    for node in (x for x in graph if x not in others and x.op_type not in _OF_SIZES):
        given = [x for x in reads(node) if x in values]
        if known.issuperset(given) and any(x.producer() in inside for x in given):
            inside.add(node)  # Such as the last activation.
            known.update(node.outputs)
    outputs = [
        value.name or ""
        for node in filter(inside.__contains__, graph)
        for value in node.outputs
        if value.is_graph_output()
        or any(x not in inside and x.op_type not in _OF_SIZES for x in value.consumers())
    ]
    return Cut(inputs, outputs) if inputs and outputs else None


def _between(graph: ir.Graph, nodes: Collection[ir.Node]) -> set[ir.Node]:
    """These nodes, and all that lie on a way from one to another."""
    after, before = set(nodes), set(nodes)
    for node in graph:
        after |= {node} if any(x.producer() in after for x in reads(node)) else set()
    for node in filter(before.__contains__, reversed(graph)):
        before.update(filter(None, (x.producer() for x in reads(node))))
    return after & before
