"""What would overflow where ncnn computes in fp16: on most phones, and with Vulkan."""

from .._int8.plan import Plan
from .._model.float_model import FloatModel
from .._ncnn.graph import Graph
from .._ncnn.schema import FP16_MAX
from .._ncnn.weighted import WEIGHTED

_TAKE_INFINITY = {"Softmax", "SDPA", "MultiHeadAttention", "Sigmoid", "TanH"}
_MASK = 1e8  # No trained layer gives this much, and masks have more.


def _weighed_or_returned(graph: Graph) -> set[str]:
    """The blobs that reach weights or an output, with nothing between that bounds them."""
    blobs = graph.producer.keys() - graph.consumer.keys()
    for layer in reversed(graph.layers):
        if layer.type not in _TAKE_INFINITY and (
            layer.type in WEIGHTED or blobs & {*layer.outputs}
        ):
            blobs.update(layer.inputs)
    return blobs


def fp16_warning(model: FloatModel, plan: Plan) -> str | None:
    graph, matter, faults = model.graph, _weighed_or_returned(model.graph), []
    for layer in graph:
        peak = max(model.peaks.get(blob, 0) * (blob in matter) for blob in layer.outputs)
        if FP16_MAX < peak < (_MASK if layer.type == "BinaryOp" else float("inf")):
            faults.append(f"{model.describe(layer)} gives values of {peak:.3g}")
        if chosen := plan.int8.get(layer.name):
            if (reach := max(map(abs, chosen.qparams.range))) > FP16_MAX:
                faults.append(f"{model.describe(layer)} takes values of {reach:.3g}")
            elif chosen.qparams.inv_scale > FP16_MAX:
                faults.append(
                    f"{model.describe(layer)} needs a scale of {chosen.qparams.inv_scale:.3g}"
                )
    if not faults:
        return None
    return (
        f"The layer {faults[0]}, and fp16 ends at {FP16_MAX:.0f}. So on ARM and Vulkan the result "
        "may be garbage, in float too. Bring the input nearer to 1, or turn off use_fp16_storage, "
        "use_fp16_packed and use_fp16_arithmetic in net.opt."
    )
