"""A plan from the scales that a Q/DQ model brings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from .._errors import QuantizeError
from .._frontends.onnx.qdq import Request, Requests
from .._frontends.onnx.rounding import QMAX, Rounding
from .._int8.flow import never_negative
from .._int8.plan import Plan, round_filters
from .._int8.qparams import InputGrid
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer


@dataclass
class Adoption:
    """Attributes:
    roundings: By layer, the file's grid for its input.
    differences: By layer, how ncnn departs from the file.
    lost: The nodes that the file rounds, and that became no layer of their own.
    """

    plan: Plan
    roundings: dict[str, Rounding] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)

    def account_for(
        self, model: FloatModel, requests: Requests, strict: bool, warn: Callable[[str], None]
    ) -> None:
        """Tell how the finished plan departs from the file. If `strict`, refuse that."""
        for name, reason in self.plan.float_reasons.items():
            if name in self.roundings:
                self.differences[name] = f"it stays float, since {reason}"
        layers = {layer.name: layer for layer in model.graph}
        faults = [f"{model.describe(layers[k])}: {x}" for k, x in self.differences.items()]
        faults += [f"{node!r}: pnnx made it part of a layer that stays float" for node in self.lost]
        unrounded = [f"{name!r}: ncnn does not round there" for name in requests.elsewhere]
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


def adopt(model: FloatModel, requests: Requests, reasons: Mapping[str, str]) -> Adoption:
    result = Adoption(Plan(float_reasons=dict(reasons)))
    left, unsigned = dict(requests.nodes), never_negative(model.graph)
    for layer in (x for x in model.graph if x.name in model.origins):
        found = [left.pop(o.output) for o in model.origins[layer.name] if o.output in left]
        request = found[0] if found else Request("", None, None)
        if request.input is not None:
            result.roundings[layer.name] = request.input
        if layer.name in reasons:
            pass
        elif found and layer.type not in w.STATIC_INT8:
            result.plan.keep_float(layer.name, f"ncnn's int8 {layer.type} takes no given scales")
        elif request.input is None or request.peaks is None:
            what = "it" if not found else "its weights" if request.input else "its input"
            result.plan.keep_float(layer.name, f"the model leaves {what} float")
        else:
            steps, weight_note = _weight_steps(layer, request.peaks)
            is_unsigned = layer.inputs[0] in unsigned
            grid = InputGrid(float(np.float32(1 / request.input.nearest_step)))
            result.plan.add(layer, round_filters(layer, grid, is_unsigned, steps), is_unsigned)
            if notes := [x for x in (_input_note(request.input), weight_note) if x]:
                result.differences[layer.name] = "; ".join(notes)
    result.lost = [request.node for request in left.values() if request.input]
    return result


def _input_note(rounding: Rounding) -> str:
    if len(rounding.step) > 1:
        return "its input has one scale, not one per channel"
    if rounding.fits:
        return "its input stops at -127, not -128" * bool(rounding.low[0] < -QMAX)
    coarser = rounding.nearest_step / float(rounding.step[0])
    return f"its input has a symmetric grid, with steps {coarser:.2f} times as wide"


def _weight_steps(layer: Layer, peaks: Array) -> tuple[torch.Tensor, str]:
    """From the weights themselves, into which pnnx may have folded a BatchNorm."""
    # A transposed convolution has several filters for each of the file's channels.
    greatest = np.abs(w.filters(layer)).reshape(len(peaks), -1).max(1)
    fits = peaks <= QMAX + 1
    steps = np.where(greatest > 0, greatest / np.where(fits, np.maximum(peaks, 1), QMAX), 1)
    note = "its weights stop at 127 steps, not 128" * bool((peaks > QMAX).any())
    if not fits.all():
        note = "its weights are rounded again, to a symmetric grid per output channel"
    repeated = steps.repeat(layer.integer(0) // len(peaks)).astype(np.float32)
    return torch.from_numpy(repeated), note
