"""Turns fp16 and Vulkan off for the layers that hand on an input of int32.

They would take the integers for floats, and round them.
"""

from .._ncnn import weighted as w
from .._ncnn.graph import MOVING, Graph
from .._ncnn.schema import NARROW_FLOATS, VULKAN
from .context import Context


def keep_indices_exact(graph: Graph, _: Context) -> Graph:
    names = {layer.name for layer in graph if layer.type == "Dequantize"}
    for blob in (x.inputs[0] for x in graph if x.type in ("Embed", "Dequantize")):
        while (layer := graph.producer[blob]).type in {*MOVING, "Noop"}:
            names.add(layer.name)
            blob = layer.inputs[0]
    return Graph(w.without(x, NARROW_FLOATS | VULKAN) if x.name in names else x for x in graph)
