"""A plan from the scales that a Q/DQ model brings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._frontends.onnx.qdq import QdqParams, Request
from .._frontends.onnx.rounding import QMAX, Rounding
from .._int8.nearest import round_to_nearest
from .._int8.plan import Plan
from .._int8.qparams import symmetric
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._report.schema import ScalesFrom
from .source import Asked, Scales


@dataclass(frozen=True)
class QdqScales:
    params: QdqParams
    name: ClassVar[ScalesFrom] = "qdq"
    fits_samples = allows_search = False

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        model, left, plan = conversion.model, dict(self.params.nodes), start
        roundings, differences = {}, {}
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
                scales, weight_note = _weight_scales(layer, request.amax)
                qparams = symmetric(1 / request.input.nearest_scale)
                plan = plan.with_int8(layer, round_to_nearest(layer, qparams, scales=scales))
                if notes := [x for x in (_input_note(request.input), weight_note) if x]:
                    differences[name] = "; ".join(notes)
        lost = [request.node for request in left.values() if request.input]
        asked = Asked(roundings, differences, lost, self.params.elsewhere)
        return Scales(plan=plan, conversion=conversion, asked=asked)


def departures(
    asked: Asked, model: FloatModel, plan: Plan, strict: bool, warn: Callable[[str], None]
) -> dict[str, str]:
    """By layer, how the finished `plan` departs from what was asked. If `strict`, refuse any."""
    floats = {k: why for k, why in plan.float_reasons.items() if k in asked.roundings}
    differences = {**asked.differences, **{k: f"it stays float, since {floats[k]}" for k in floats}}
    layers = {layer.name: layer for layer in model.graph}
    faults = [f"{model.describe(layers[k])}: {x}" for k, x in differences.items()]
    faults += [f"{node!r}: pnnx made it part of a layer that stays float" for node in asked.lost]
    unrounded = [f"{name!r}: ncnn does not round there" for name in asked.elsewhere]
    if strict and (faults := faults + unrounded):
        more = f" ({len(faults) - 1} more differ too)" * (len(faults) > 1)
        raise QuantizeError(
            f"ncnn cannot compute what the model simulates at {faults[0]}{more}. Use "
            "get_qconfig('ncnn'), or keep that layer float."
        )
    if faults or unrounded:
        warn(
            f"The model asks for what ncnn cannot do in {len(faults)} layers and "
            f"{len(unrounded)} other places, such as {(faults + unrounded)[0]}. Each has the "
            "nearest thing; the report gives the measured differences."
        )
    return differences


def _input_note(rounding: Rounding) -> str:
    if len(rounding.scale) > 1:
        return "its input has one scale, not one per channel"
    if rounding.fits:
        return "its input stops at -127, not -128" * bool(rounding.low[0] < -QMAX)
    coarser = rounding.nearest_scale / float(rounding.scale[0])
    return f"its input has a symmetric grid, with steps {coarser:.2f} times as wide"


def _weight_scales(layer: Layer, amax: Array) -> tuple[torch.Tensor, str]:
    """From the weights themselves, into which pnnx may have folded a BatchNorm."""
    # A transposed convolution has several filters for each of the file's channels.
    greatest = np.abs(w.filters(layer)).reshape(len(amax), -1).max(1)
    fits = amax <= QMAX + 1
    scales = np.where(greatest > 0, greatest / np.where(fits, np.maximum(amax, 1), QMAX), 1)
    note = "its weights stop at 127 steps, not 128" * bool((amax > QMAX).any())
    if not fits.all():
        note = "its weights are rounded again, to a symmetric grid per output channel"
    repeated = scales.repeat(w.outputs(layer) // len(amax)).astype(np.float32)
    return torch.from_numpy(repeated), note
