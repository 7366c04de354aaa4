"""`convert`: from a model that simulates int8 to one that computes with it."""

from itertools import zip_longest
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize
from quant_observers.algorithms import tap_scales

from ._computed import fold
from ._errors import DbrError, listed, warn
from ._int8.assemble import assemble
from ._int8.grid import Grid
from ._int8.manifest import Manifest, Replaced, Unit
from ._int8.weight import Int8Weight
from ._modules import become, copied, is_within, unwrapped
from ._prepared.dataflow import Chain
from ._prepared.handler import Prepared
from ._prepared.quantizers import PerTokenQuantize, quantizers_of
from ._prepared.survey import SWITCHED_OFF, UNREACHED, UNUSED, Candidate, Survey
from ._watch.handler import handler_of
from ._watch.keys import View
from ._watch.ops import BY_NAME

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert(
    model: ModuleT, inplace: bool = False, *, unreached: Literal["error", "float"] = "error"
) -> ModuleT:
    """Return the prepared model with int8 weights and integer kernels, for inference.

    Args:
        model: What `prepare` returned, calibrated or trained. It may be in DDP or compiled.
        inplace: Change `model` itself, and not a copy.
        unreached: Whether an op or weight that no data has reached is an error, or stays float.
    """
    if unreached not in ("error", "float"):
        raise DbrError(f"unreached={unreached!r} must be 'error' or 'float'")
    if not isinstance(handler_of(model, "convert"), Prepared):
        raise DbrError("This model is converted already.")
    # Outside inference mode, whose tensors could not be loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        root = unwrapped(model) if inplace else copied(unwrapped(model))
        handler: Any = handler_of(root, "convert")
        survey = Survey(handler)
        _check(survey, unreached)
        for path in (computed := survey.computed):
            fold(root.get_submodule(path))
        if computed:
            survey = Survey(handler)
        manifest, weights = _plan(handler, survey)
        manifest.computed = computed
        manifest.closed = [x for x in manifest.closed if not any(is_within(x, y) for y in computed)]
        manifest.corrected = [*(corrections := _corrections(survey, manifest, weights))]
        handler.uninstall()
        for path in (path for path, why in handler.layers.items() if not why):
            layer: Any = root.get_submodule(path)
            become(layer, layer.to_float())
        root.zero_grad()
        assemble(root, manifest, weights, corrections)
    return root  # type: ignore[return-value]


def _check(survey: Survey, unreached: str) -> None:
    if unreached == "error" and (names := survey.with_reason(UNREACHED, UNUSED)):
        raise DbrError(
            f"Calibration never reached {listed(names)}. Calibrate with data that does, or leave "
            "them in float with convert(..., unreached='float')."
        )
    if names := survey.with_reason(SWITCHED_OFF):
        warn(f"{listed(names)} stay float, since their quantizers are switched off.")


def _plan(handler: Prepared, survey: Survey) -> tuple[Manifest, list[Int8Weight]]:
    """Plan the conversion without changing the model's result, so that an error loses nothing."""
    manifest = Manifest(
        requested=sorted(handler.requested),
        output_dtypes=[str(dtype).removeprefix("torch.") for dtype in handler.output_dtypes],
        float_layers=survey.float_layers,
        closed=list(handler.closed),
        floats={str(key): why for key, why in survey.floats.items()},
        float_weights=survey.float_weights,
    )
    weights, ready = _Weights(handler.root), {op.name for op in survey.int8}
    for op in survey.int8:
        unit = Unit(op.name, op.key is None, {}, {})
        for name, quantizer in quantizers_of(op.module).items():
            what = f"The {name} of {op.label!r}"
            if name in op.weights:
                unit.weights[name] = weights.add(op, name, quantizer, what)
            else:
                unit.inputs[name] = _grid(quantizer, what)
        rounds = not any(grid.is_float for grid in unit.inputs.values())
        if handler.chains is not None and _is_convolution(op) and rounds:
            chain = handler.chains.get(op.name, Chain())
            unit.fused, unit.hands_on = list(chain.steps), chain.consumer in ready
            if chain.norm is not None and _can_fold(handler, chain.norm, manifest.norms):
                manifest.norms.append(chain.norm)
        manifest.units.append(unit)
    for names, replaced in survey.replaced:
        parts = weights.parts[id(handler.root.get_parameter(names[0]))]
        parts = [part for part in parts if not part[1].window][:1] or parts
        manifest.replaced.append(Replaced(names, replaced, [(n, str(view)) for n, view in parts]))
    manifest.weights = [list(weight.values.shape) for weight in weights.made]
    scaled = ((number, weight.channel_scale) for number, weight in enumerate(weights.made))
    manifest.equalized = [(number, len(x)) for number, x in scaled if x is not None]
    manifest.shifted = [n for n, x in enumerate(weights.made) if x.channel_shift is not None]
    return manifest, weights.made


def _corrections(
    survey: Survey, manifest: Manifest, weights: list[Int8Weight]
) -> dict[str, Tensor]:
    """What each op adds to its bias, by its name."""
    found: dict[str, Tensor] = {}
    for op, unit in zip(survey.int8, manifest.units, strict=True):
        if not getattr(op.module, "corrects_bias", False):
            continue
        quantizers, weight = quantizers_of(op.module), weights[unit.weights["weight"]]
        if (correction := quantizers["weight"].bias_correction) is not None:
            found[op.name] = correction
        if (steps := quantizers["input"].channel_zero_point) is not None:
            groups, taps = len(steps) // weight.values.shape[1], weight.values[0].numel()
            sums = weight.values.view(groups, -1, taps) * tap_scales(steps, groups, taps)
            shift = sums.sum(2).flatten() * weight.scale * quantizers["input"].scale
            found[op.name] = found.get(op.name, 0) - shift
    return found


def _is_convolution(op: Candidate) -> bool:
    if op.key:
        return BY_NAME[op.key.op].kind == "conv"
    return isinstance(op.module, nn.Conv1d | nn.Conv2d | nn.Conv3d)


def _can_fold(handler: Prepared, path: str, folded: list[str]) -> bool:
    """Otherwise the BatchNorm keeps its tensors, and is folded anew in each call."""
    return path not in folded and f"{path}.weight" not in handler.usage.read


def _grid(quantizer: FakeQuantize, what: str) -> Grid:
    if quantizer.spec.axis is not None:
        raise DbrError(
            f"{what} has a scale per channel, which no integer kernel can use. Give the config's "
            "activation() axis=None."
        )
    return Grid.of(quantizer, isinstance(quantizer, PerTokenQuantize))


class _Weights:
    """The int8 weights, each stored once however many ops share it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.made: list[Int8Weight] = []
        self.parts: dict[int, list[tuple[int, View]]] = {}

    def add(self, op: Candidate, name: str, quantizer: FakeQuantize, what: str) -> int:
        full_name, view = op.weights[name]
        parameter = self._model.get_parameter(full_name)
        filters = view.of(parameter.detach())
        if (limit := getattr(op.module, "max_norm", None)) is not None and not op.key:
            filters = filters.renorm(op.module.norm_type, 0, limit)  # type: ignore[arg-type]
        new = _int8(filters, quantizer, _channel_scale(op, name, what), what)
        source: Any = quantizers_of(op.module).get("input")
        if source is not None and source.channel_zero_point is not None:
            steps = source.channel_zero_point + (
                0 if source.rounding_offset is None else source.rounding_offset
            )
            new.channel_shift = (steps * source.scale).flatten()
        parts = self.parts.setdefault(id(parameter), [])
        # Learned scales may be equal now, and differ in a state dict that is loaded later.
        for number, known in parts if quantizer.log2_gain is None else ():
            pairs = zip_longest(new.buffers(), self.made[number].buffers(), fillvalue=new.scale[:0])
            if known == view and all(torch.equal(*pair) for pair in pairs):
                return number
        parts.append((len(self.made), view))
        self.made.append(new)
        return len(self.made) - 1


def _channel_scale(op: Candidate, name: str, what: str) -> Tensor | None:
    """The channel scale of the input that the weight multiplies."""
    inputs = {
        k: q.channel_scale for k, q in quantizers_of(op.module).items() if k not in op.weights
    }
    if name.endswith("_proj_weight") and name != "in_proj_weight":
        inputs = {k: x for k, x in inputs.items() if k[0] == name[0]}
    first, *others = [None if x is None else x.flatten() for x in inputs.values()] or [None]
    if not all(x is first or (None not in (x, first) and torch.equal(x, first)) for x in others):  # type: ignore[arg-type]
        raise DbrError(f"{what} meets inputs with different channel scales. Calibrate again.")
    return first


def _int8(
    filters: Tensor, quantizer: FakeQuantize, channel_scale: Tensor | None, what: str
) -> Int8Weight:
    if not filters.isfinite().all():
        raise DbrError(f"{what} has NaN or infinity. Check the model's checkpoint.")
    quantizer.follow(filters)
    scale, zero_point = quantizer.calculate_qparams()
    per_filter = (-1, *[1] * (filters.ndim - 1))
    values = quantizer.integers(filters) - zero_point.view(per_filter)
    if values.min() < -128 or values.max() > 127:
        raise DbrError(
            f"{what} has a zero point, which no integer kernel can use. Give the config's weight() "
            "a symmetric spec."
        )
    scale = scale.expand(len(filters)).clone()
    if channel_scale is not None or quantizer.channel_scale is not None:
        # The kernel takes the input with its channel scales, so the weight must undo just those.
        left = torch.ones_like(filters, dtype=torch.float32)
        left = left if quantizer.channel_scale is None else left * quantizer.channel_scale
        if channel_scale is not None:
            groups, taps = len(channel_scale) // filters.shape[1], filters[0].numel()
            left = left.reshape(groups, -1, taps) * tap_scales(channel_scale, groups, taps)
        left = left.reshape(len(filters), -1)
        if not torch.allclose(left, left[:, :1], rtol=1e-4, atol=0):
            raise DbrError(
                f"{what} was equalized for other channel scales than its input has now. Call "
                "calibrate() again, and leave the observers off afterwards."
            )
        scale /= left[:, 0]
    return Int8Weight(values.to(torch.int8).contiguous(), scale, channel_scale)
