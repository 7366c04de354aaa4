"""Which layers stay float before any data is seen, and why."""

import difflib
from dataclasses import replace

from .._errors import QuantizeError
from .._model.float_model import FloatModel
from .._ncnn.graph import Layer
from .._ncnn.int8 import DYNAMIC_INT8
from .._ncnn.weighted import STATIC_INT8, outputs
from .._options import Options
from .._report.migration import matches
from .._targets.releases import INT8, first_release
from .._targets.target import TARGETS
from .plan import Plan

_RENAMED = (
    " Layers bear the names of their ONNX nodes. For a name such as conv_157 from an earlier "
    "release, give that layer's onnx_nodes from the report.json of that run."
)


def empty_plan(model: FloatModel, options: Options) -> Plan:
    """A plan with a reason for each weighted layer that stays float, and nothing for the others."""
    names = {
        layer: [layer, *(name for o in origins for name in (o.node, o.weight, o.output))]
        for layer, origins in model.origins.items()
    }
    ratio = TARGETS[options.target].max_scale_ratio(options.prefer == "speed")
    plan = replace(Plan.for_graph(model.graph), max_scale_ratio=ratio)
    has_gemm = options.has(first_release("Gemm"))
    plan = replace(plan, qconfig=options.qconfig or plan.qconfig, float_gemm=has_gemm)
    for pattern in options.keep_float:
        matched = [x for x, aliases in names.items() if any(matches(y, pattern) for y in aliases)]
        if not matched:
            known = {alias for aliases in names.values() for alias in aliases}
            raise QuantizeError(
                f"--keep-float {pattern!r} matches no layer with weights. The nearest names are "
                f"{difflib.get_close_matches(pattern, known, cutoff=0)}; * and ? are wildcards."
                + (_RENAMED if any(model.origins.values()) else "")
            )
        plan = plan.with_float(f"it matches --keep-float {pattern}", *matched)
        plan = replace(plan, kept_float=plan.kept_float.union(matched))
    for layer in model.graph:
        if layer.type == "SDPA" and model.decoder and plan.is_open(layer):
            plan = plan.with_float("int8 would round its whole cache at each step", layer.name)
        elif layer.name in names and (reason := _obstacle(layer)):
            plan = plan.with_float(reason, layer.name)
        elif layer.name in names and not options.has(since := first_release(layer.type, INT8)):
            plan = plan.with_float(f"ncnn has an int8 {layer.type} only from {since}", layer.name)
    return plan


def _obstacle(layer: Layer) -> str | None:
    if layer.type == "Embed" and outputs(layer) == 1:
        return "it gives one number for each index, which may be the index itself"
    if layer.type in DYNAMIC_INT8:
        return None
    if layer.type.startswith("Deconvolution") and "3D" not in layer.type:
        return "ncnn has no int8 Deconvolution, and as a convolution this one would not pay"
    if layer.type not in STATIC_INT8:
        return f"ncnn has no int8 {layer.type}"
    if "weight" not in layer.arrays:
        return "its weights are computed at run time"
    return None
