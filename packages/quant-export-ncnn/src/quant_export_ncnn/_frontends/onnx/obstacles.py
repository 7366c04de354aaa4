"""What to tell the user about a node that does not convert, and where to cut it off."""

from dataclasses import dataclass

import onnx_ir as ir

from .lower.lowering import fits_ncnn
from .lower.tensor import Tensor
from .lower.walk import Walk, reads
from .read.cutting import as_option
from .read.source import OnnxSource

_START, _END = "start", "end"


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


def find_remedy(source: OnnxSource, graph: ir.Graph, walk: Walk) -> Remedy | None:
    """The fewest tensors that part the built layers with weights from all that was not built."""
    import networkx as nx  # Slow to import, and only a refused model needs it.

    flows, weighted = nx.DiGraph(), {x.output: x.size for x in source.origins}
    flows.add_nodes_from((_START, _END))
    built = 0
    for value, x in walk.values.items():
        if isinstance(x, Tensor) and value.graph is graph:
            # An edge without a capacity cannot be cut.
            flows.add_edge(
                (value, "made"), value, **({"capacity": 1} if fits_ncnn(x.shape) else {})
            )
            if size := weighted.get(value.name or "", 0):
                flows.add_edge(_START, (value, "made"))
                built += size
    for node in graph:
        for value in filter(flows.has_node, reads(node)):
            for output in node.outputs:
                if output not in walk.values or flows.has_node(output):
                    flows.add_edge(value, (output, "made") if output in walk.values else _END)
    flows.add_edges_from((value, _END) for value in graph.outputs if flows.has_node(value))
    try:
        _, (before, after) = nx.minimum_cut(flows, _START, _END)
    except nx.NetworkXUnbounded:
        return None
    cut = [x for x in walk.values if (x, "made") in before and x in after]
    names = [value.name or "" for value in cut]
    return Remedy(names, built / sum(weighted.values())) if names else None
