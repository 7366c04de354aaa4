"""Multiplies by a mask's huge factor in steps that fit fp16.

In one step the factor would be infinite there, and zero times that is NaN.
"""

import math

from .._ncnn.graph import Graph, chain, helper
from .._ncnn.layers import is_binary
from .._ncnn.schema import FP16_MAX
from .context import Context

_STEP = 2.0**15


def split_mask_factors(graph: Graph, _: Context) -> Graph:
    parts = {}
    for layer in (x for x in graph if is_binary(x, "mul") and x.integer("with_scalar")):
        if (factor := layer.number("b")) < -FP16_MAX:
            count = math.ceil(math.log(-factor / FP16_MAX, _STEP))
            steps = [
                helper(layer, "BinaryOp", f"grow{index}", op_type="mul", with_scalar=1, b=_STEP)
                for index in range(count)
            ]
            parts[layer.name] = chain(layer, [layer.with_params(b=factor / _STEP**count), *steps])
    return graph.with_replaced(parts)
