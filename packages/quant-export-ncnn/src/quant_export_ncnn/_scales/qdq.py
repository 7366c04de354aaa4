"""A plan from the scales that a Q/DQ model brings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._frontends.onnx.qdq.rounding import Rounding
from .._frontends.onnx.qdq.strip import QdqParams, Request
from .._int8.nearest import round_to_nearest
from .._int8.plan import Plan
from .._int8.qparams import ActivationQParams, shifted, symmetric
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.schema import QMAX
from .._report.schema import ScalesFrom
from .source import Difference, RequestedScales, Scales

_NONE = Difference("", is_grave=False)
# A grid of 256 levels has one more than ncnn's. That is told, but is no reason to refuse.
_ONE_SHORT = Difference("its input has 255 of its 256 levels, and lacks the outermost", False)


@dataclass(frozen=True)
class QdqScales:
    """The scale source of a Q/DQ model.

    Attributes:
        pads_with_values: As for the `Target`. If not, a shifted input is padded in float.
    """

    params: QdqParams
    pads_with_values: bool = True
    name: ClassVar[ScalesFrom] = "qdq"
    fits_samples = allows_search = False

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        model, left, plan = conversion.model, dict(self.params.nodes), start
        roundings, differences = {}, {}
        shapes, shared = _input_shapes(conversion, samples), dict[object, ActivationQParams]()
        for layer in model.weighted:
            name = layer.name
            found = [left.pop(o.output) for o in model.origins[name] if o.output in left]
            request = found[0] if found else Request("", None, None)
            if request.input is not None:
                roundings[name] = request.input
            if not plan.is_open(layer):
                pass
            elif found and layer.type not in w.STATIC_INT8:
                plan = plan.with_float(f"ncnn's int8 {layer.type} takes no given scales", name)
            elif request.input is None or request.amax is None:
                what = "it" if not found else "its weights" if request.input else "its input"
                plan = plan.with_float(f"the model leaves {what} float", name)
            else:
                qparams, input_note = _qparams(layer, request, request.input, shapes[name])
                if qparams.zero_point and w.is_padded(layer) and not self.pads_with_values:
                    qparams = _padded_in_float(layer, qparams)
                # Readers that agree must share one object for it to be folded into their source.
                qparams = shared.setdefault(_key(qparams), qparams)
                scales, weight_note = _weight_scales(layer, request.amax, qparams)
                plan = plan.with_int8(layer, round_to_nearest(layer, qparams, scales=scales))
                if notes := [x for x in (input_note.text, weight_note) if x]:
                    is_grave = input_note.is_grave or bool(weight_note)
                    differences[name] = Difference("; ".join(notes), is_grave)
        lost = [request.node for request in left.values() if request.input]
        requested = RequestedScales(roundings, differences, lost, self.params.elsewhere)
        return Scales(plan=plan, conversion=conversion, requested=requested)


def departures(
    requested: RequestedScales,
    model: FloatModel,
    plan: Plan,
    strict: bool,
    warn: Callable[[str], None],
) -> dict[str, str]:
    """How the finished `plan` departs from the request, by layer. `strict` refuses any."""
    floats = {k: why for k, why in plan.float_reasons.items() if k in requested.roundings}
    differences = dict(requested.differences)
    differences |= {name: Difference(f"it stays float, since {x}") for name, x in floats.items()}
    layers = {layer.name: layer for layer in model.graph}
    places = {model.describe(layers[name]): x for name, x in differences.items()}
    places |= {repr(node): Difference("it became no layer of its own") for node in requested.lost}
    faults = [f"{place}: {x.text}" for place, x in places.items()]
    unrounded = [f"{name!r}: ncnn does not round there" for name in requested.elsewhere]
    grave = [f"{place}: {x.text}" for place, x in places.items() if x.is_grave] + unrounded
    if strict and grave:
        more = f" ({len(grave) - 1} more differ too)" if len(grave) > 1 else ""
        raise QuantizeError(
            f"ncnn cannot compute what the model simulates at {grave[0]}{more}. Use "
            "get_qconfig('ncnn'), or keep that layer float."
        )
    if faults or unrounded:
        warn(
            f"The model asks for what ncnn cannot do in {len(faults)} layers and "
            f"{len(unrounded)} other places, such as {(faults + unrounded)[0]}. Each has the "
            "nearest thing; the report gives the measured differences."
        )
    return {name: x.text for name, x in differences.items()}


def _input_shapes(conversion: Conversion, samples: Iterable[Sample]) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's input. It tells where the channels are."""
    model = conversion.model
    layers = [layer for layer in model.weighted if layer.type in w.STATIC_INT8]
    states = model.states(conversion.net, next(iter(samples)), [x.inputs for x in layers])
    return {x.name: blobs[x.inputs[0]].shape for x, blobs in zip(layers, states, strict=True)}


def _qparams(
    layer: Layer, request: Request, rounding: Rounding, shape: tuple[int, ...]
) -> tuple[ActivationQParams, Difference]:
    """The qparams for an input of this `shape`, and how they depart from the model's."""
    over_rows = (
        layer.type == "InnerProduct" and len(shape) == 3 and shape[2] == w.input_channels(layer)
    )
    channels, count = shape[-1 if over_rows else 1], len(rounding.scale)
    # Scales per channel cost the weights nothing if those were rounded with them, or are depthwise.
    is_free = request.equalized or (
        w.is_depthwise(layer) and request.reads_directly and rounding.axis == 1
    )
    by_channel = count > 1 and is_free and count == channels
    if by_channel and np.ptp(rounding.low):  # Each channel has its own zero point.
        is_spatial = layer.type != "InnerProduct" and min(w.pads(layer)) >= 0
        if is_spatial and (most := (rounding.high - rounding.low).max()) <= 2 * QMAX + 1:
            scale = float(rounding.scale.max())
            plain = shifted(1 / scale, scale / rounding.scale, 0, over_rows)
            zero_points = (-QMAX - rounding.low).astype(np.float32)
            return replace(plain, zero_points=zero_points), _ONE_SHORT if most > 2 * QMAX else _NONE
        by_channel = False
    scale, zero_point = rounding.nearest(by_channel)
    factors = scale / rounding.scale if by_channel else np.ones(channels)
    qparams = symmetric(1 / scale)
    if zero_point or by_channel:
        qparams = shifted(1 / scale, factors, zero_point, over_rows)
    if count > 1 and not by_channel:
        return qparams, Difference("its input has one scale, not one per channel")
    if (coarser := scale / float(rounding.scale.max())) > 1:
        return qparams, Difference(f"its input has 8 bits, with steps {coarser:.2f} times as wide")
    lacks = rounding.low.min() + zero_point < -QMAX or rounding.high.max() + zero_point > QMAX
    return qparams, _ONE_SHORT if lacks else _NONE


def _padded_in_float(layer: Layer, qparams: ActivationQParams) -> ActivationQParams:
    if min(w.pads(layer)) < 0:  # A rule such as SAME_UPPER, which only the layer itself can apply.
        return qparams
    zero_points = np.full(w.input_channels(layer), qparams.zero_point, np.float32)
    return replace(qparams, zero_point=0, zero_points=zero_points)


def _key(qparams: ActivationQParams) -> tuple[object, ...]:
    arrays = (
        None if x is None else x.tobytes() for x in (qparams.channel_scale, qparams.zero_points)
    )
    return qparams.inv_scale, qparams.zero_point, qparams.over_rows, *arrays


def _weight_scales(
    layer: Layer, amax: Array, qparams: ActivationQParams
) -> tuple[torch.Tensor, str]:
    """The scales that the weights themselves show, since a BatchNorm may have been folded in."""
    # A transposed convolution has several filters for each of the file's channels.
    filters = np.abs(w.filters(layer) / qparams.tap_scales(layer)).reshape(len(amax), -1)
    greatest = filters.max(1)
    fits = amax <= QMAX + 1
    steps = filters * (np.nan_to_num(amax) / np.where(greatest > 0, greatest, 1))[:, None]
    is_tiny = greatest < 1e-30  # Too near the end of float32 to tell, or to matter.
    fits &= (np.abs(steps - np.rint(steps)).max(1) < 0.25) | is_tiny
    scales = np.where(greatest > 0, greatest / np.where(fits, np.maximum(amax, 1), QMAX), 1)
    note = "its weights stop at 127 steps, not 128" if (amax > QMAX).any() else ""
    if not fits.all():
        note = "its weights are rounded again, to a symmetric grid per output channel"
    repeated = scales.repeat(w.outputs(layer) // len(amax)).astype(np.float32)
    return torch.from_numpy(repeated), note
