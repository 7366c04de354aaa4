"""Lets a blob keep its height of 1 from one former 1-D convolution to the next."""

from dataclasses import replace

from .._ncnn.graph import Graph
from .context import Context
from .conv1d_as_conv2d import HEIGHT


def drop_squeeze_pairs(graph: Graph, _: Context) -> Graph:
    for squeeze in [x for x in graph if x.type == "Squeeze" and x.numbers("axes") == HEIGHT]:
        expand = graph.consumer.get(squeeze.outputs[0])
        if not expand or expand.type != "ExpandDims" or expand.numbers("axes") != HEIGHT:
            continue
        reader = graph.consumer.get(expand.outputs[0])
        if reader and len(reader.inputs) == 1:
            joined = [replace(reader, inputs=squeeze.inputs)]
            graph = graph.with_replaced({squeeze.name: [], expand.name: [], reader.name: joined})
    return graph
