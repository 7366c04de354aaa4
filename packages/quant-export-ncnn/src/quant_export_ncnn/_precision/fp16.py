"""Finds the layers that must compute in float32, where ncnn would use fp16: on ARM and on GPUs.

fp16 ends at 65,504, loses digits below 0.00006, and holds whole numbers only up to 2,048.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from .._int8.plan import Plan
from .._model.peaks import INFINITE, peak_of
from .._ncnn import weighted as w
from .._ncnn.graph import MOVING, Graph, Layer
from .._ncnn.layers import is_binary
from .._ncnn.schema import FP16_MAX
from .._passes.patterns import source_of

_LEAST_NORMAL = 2.0**-14
_MOST = FP16_MAX / 8  # With headroom for the samples that we have not seen.
_LEAST = _LEAST_NORMAL * 16  # Most values of a blob are well below its peak.
_MOST_ANGLE = 32.0  # Beyond it, fp16's steps are 0.03 radians.
_WINOGRAD_GAIN = 32  # Of its transform of the input, on usual data.
_BOUNDING = {"Softmax", "SDPA", "MultiHeadAttention", "Sigmoid", "TanH", "HardSigmoid"}
_LINEAR = MOVING | {
    "Concat",
    "Tile",
    "Padding",
    "Pooling",
    "Reduction",
    "MatMul",
    "Clip",
    "Eltwise",
}
_ANGULAR, _ROUNDING = ("sin", "cos", "tan"), ("floor", "ceil", "round", "trunc")

LARGE, SMALL = "values would overflow in fp16", "values would underflow in fp16"
EXACT = "fp16 would lose whole numbers or angles"
COARSE = "fp16 would hold the sums too coarsely"


def float32_layers(
    graph: Graph, peaks: Mapping[str, float], plan: Plan, cancelling: Collection[str]
) -> dict[str, str]:
    """The reason for each such layer, by name.

    `peaks` are the blobs' greatest magnitudes, and `cancelling` names layers that need more digits.
    """
    masks = _masks(graph)
    blobs = {
        **dict.fromkeys(_exact_blobs(graph, peaks), EXACT),
        **dict.fromkeys(_small_blobs(graph, peaks), SMALL),
        **dict.fromkeys(_large_blobs(graph, peaks, masks), LARGE),
    }
    found = {}
    for layer in (x for x in graph if x.inputs and x.type != "Split"):
        reasons = [blobs[x] for x in (*layer.data_inputs, *layer.outputs) if x in blobs]
        if layer.outputs[0] not in masks:
            reasons += _inner_reasons(layer, peaks[layer.inputs[0]], plan)
        if reasons:
            found[layer.name] = reasons[0]
    for layer in (x for x in graph if x.name in cancelling):
        found.setdefault(layer.name, COARSE)
        # So is the activation before it, which would round what it is given.
        before = graph.producer[source_of(graph, layer.inputs[0])]
        if len(before.inputs) == 1 and before.type not in w.WEIGHTED:
            found.setdefault(before.name, COARSE)
    return found


def _is_unary(layer: Layer, *kinds: str) -> bool:
    return layer.type == "UnaryOp" and layer.choice("op_type") in kinds


def _number(layer: Layer) -> float:
    """The constant that a layer applies to each value, or 0."""
    if layer.type == "BinaryOp" and layer.integer("with_scalar"):
        return layer.number("b")
    if layer.type == "Clip" and layer.number("min") > -INFINITE:
        return layer.number("min")
    return layer.number("value") if layer.type == "Padding" else 0


def _inner_reasons(layer: Layer, given: float, plan: Plan) -> Iterator[str]:
    """What goes wrong within a layer whose blobs fit. `given` is the peak of its input."""
    sizes, gain = [abs(_number(layer))] if is_binary(layer, "mul", "div", "rdiv") else [], 1
    if chosen := plan.int8.get(layer.name):
        sizes += [chosen.qparams.least_step * 4, max(map(abs, chosen.qparams.range))]
    elif layer.type in w.WEIGHTED and layer.type != "Embed":
        sizes += [peak_of(x) for role, x in layer.arrays.items() if role.startswith("weight")]
        if layer.type == "Convolution" and w.may_use_winograd(layer):
            gain = _WINOGRAD_GAIN if w.input_channels(layer) > 8 else 1
    elif layer.type == "Pooling" and layer.choice("pooling_type") == "mean":
        gain = math.prod(w.kernel(layer))  # It sums before it divides.
    if given * gain > FP16_MAX or any(FP16_MAX < size < INFINITE for size in sizes):
        yield LARGE
    if any(0 < size < _LEAST_NORMAL for size in sizes):
        yield SMALL


def _upstream(graph: Graph, blobs: Iterable[str], keeps: Callable[[str], bool]) -> set[str]:
    """These blobs and all that they are made of, as far as `keeps` holds without a break."""
    found, left = set[str](), list(blobs)
    while left:
        if (blob := left.pop()) not in found and keeps(blob):
            found.add(blob)
            left += graph.producer[blob].data_inputs
    return found


def _masks(graph: Graph) -> set[str]:
    """The blobs that a huge negative constant went into, and that may as well be infinite."""

    def is_bounding(layer: Layer) -> bool:
        is_clip = layer.type == "Clip" and max(-layer.number("min"), layer.number("max")) < _MOST
        return is_clip or layer.type in _BOUNDING

    ends = [x for blob, x in graph.producer.items() if blob not in graph.consumer]
    ends = [x for x in (*ends, *(x for x in graph if x.type in w.WEIGHTED)) if not is_bounding(x)]
    starts = (
        blob for x in ends for blob in x.outputs if x.type != "Split" or blob not in graph.consumer
    )
    harmful = _upstream(graph, starts, lambda blob: not is_bounding(graph.producer[blob]))
    masked: set[str] = set()
    for layer in graph:
        least = layer.arrays["data"].min() if layer.type == "MemoryData" and layer.arrays else 0
        is_huge = min(least, _number(layer)) < -_MOST
        if is_huge or (not is_bounding(layer) and masked.intersection(layer.data_inputs)):
            masked.update(layer.outputs)
    return masked - harmful


def _large_blobs(graph: Graph, peaks: Mapping[str, float], masks: set[str]) -> set[str]:
    large: set[str] = set()
    for layer in graph:
        # Scores that are large by themselves stay so once they are masked.
        counts = not large.isdisjoint(layer.data_inputs)
        large.update(x for x in layer.outputs if peaks[x] > _MOST and (counts or x not in masks))
    return large


def _small_blobs(graph: Graph, peaks: Mapping[str, float]) -> set[str]:
    """The blobs that are small throughout, and those whose smallest values a later layer enlarges.

    Squares, probabilities and sums with an epsilon come near zero, which matters to a logarithm, a
    root or a divisor. No sample need show that: it takes only a silence or a flat patch.
    """
    small = {x for x, peak in peaks.items() if 0 < peak < _LEAST and x in graph.consumer}
    constants, near_zero, enlarged = set[str](), set[str](), list[str]()
    for layer in graph:
        given = [blob for blob in layer.data_inputs if blob not in constants]
        if not given and layer.type != "Input":
            constants.update(layer.outputs)
        has_epsilon = not small.isdisjoint(constants.intersection(layer.inputs))
        if (
            has_epsilon
            or _nears_zero(graph, layer)
            or (given and near_zero.issuperset(given) and _keeps_near_zero(layer))
        ):
            near_zero.update(layer.outputs)
        if is_binary(layer, "div") and len(layer.inputs) == 2:
            enlarged.append(layer.inputs[1])
        elif (
            is_binary(layer, "rdiv", "pow")
            or layer.type == "Log"
            or _is_unary(layer, "log", "log10", "sqrt", "rsqrt", "reciprocal")
        ):
            enlarged.append(layer.inputs[0])
    return small | _upstream(graph, enlarged, near_zero.__contains__)


def _nears_zero(graph: Graph, layer: Layer) -> bool:
    if is_binary(layer, "mul") and len(layer.inputs) == 2:
        return len({source_of(graph, blob) for blob in layer.inputs}) == 1
    if layer.type == "Reduction":
        return layer.choice("operation") == "sum of squares"
    if layer.type == "Clip" or is_binary(layer, "add", "max"):
        return 0 < _number(layer) < _LEAST_NORMAL
    is_power = is_binary(layer, "pow") or _is_unary(layer, "square", "exp")
    return is_power or layer.type in ("Softmax", "Sigmoid", "Exp", "Spectrogram")


def _keeps_near_zero(layer: Layer) -> bool:
    if layer.type in w.STATIC_INT8:  # As a mel filter bank does.
        return not w.has_activation(layer)
    if layer.type == "Clip" or is_binary(layer, "add", "sub", "rsub", "max"):
        return abs(_number(layer)) < _LEAST
    return layer.type in {*_LINEAR, "BinaryOp"} or _is_unary(layer, "sqrt", "abs")


def _exact_blobs(graph: Graph, peaks: Mapping[str, float]) -> set[str]:
    """The blobs on the way to a rounding, a comparison, a lookup or a sine.

    Where no weights come before, they hold ids or positions, which later data may make far greater.
    """
    raw: set[str] = set()
    for layer in graph:
        if layer.type not in w.WEIGHTED and raw.issuperset(layer.data_inputs):
            raw.update(layer.outputs)
    angles = [x.inputs[0] for x in graph if _is_unary(x, *_ANGULAR)]
    whole = [x.inputs[0] for x in graph if _is_unary(x, *_ROUNDING)]
    whole += [x.inputs[1] for x in graph if x.type in ("GridSample", "ROIAlign")]
    exact = _upstream(graph, [*angles, *whole], raw.__contains__)
    return exact | _upstream(graph, angles, lambda blob: peaks[blob] > _MOST_ANGLE)
