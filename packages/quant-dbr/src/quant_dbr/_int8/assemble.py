"""Building a converted model out of a float one. `convert` and `load` both end here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._watch.handler import outside_of
from .._watch.keys import Key, View
from .fused import FoldedNorm, speed_up
from .grid import Rounding
from .handler import Converted
from .layers import CONVERTED
from .manifest import Manifest
from .pending import Fusion
from .stand_in import Source
from .weight import Int8Weight


def assemble(
    model: nn.Module,
    manifest: Manifest,
    weights: Sequence[Int8Weight],
    corrections: Mapping[str, Tensor] | None = None,
) -> None:
    """Put the int8 ops in place. Without `corrections`, make room for them to be loaded."""
    handler = Converted(model, manifest)
    for entry in manifest.replaced:
        parameter = model.get_parameter(entry.names[0])
        parts = [(weights[number], View.parse(view)) for number, view in entry.parts]
        shape = tuple(parameter.shape)
        if any(view.of(parameter).shape != weight.values.shape for weight, view in parts):
            raise LookupError(f"{entry.names[0]!r} has the wrong shape, {shape}.")
        handler.sources.append(Source(entry.names, entry.replaced, parts, shape, parameter.dtype))
    for unit in manifest.units:
        if unit.is_layer:
            module = model.get_submodule(unit.name)
            module.__class__ = CONVERTED[type(module)]
        elif key := Key.parse(unit.name):
            module = handler.by_key[key] = nn.Module()
            handler.add_module(unit.name, module)
        for name, grid in unit.inputs.items():
            module.add_module(f"{name}_quantizer", Rounding(grid))
        for name, number in unit.weights.items():
            module.add_module(f"{name}_int8", weights[number])
        if unit.name in manifest.corrected:
            zeros = torch.zeros_like(weights[unit.weights["weight"]].scale)
            _correct_bias(module, unit.is_layer, (corrections or {}).get(unit.name, zeros))
        fusion = None if unit.fused is None else Fusion(len(unit.fused), unit.hands_on)
        vars(module)["fusion"] = fusion
    handler.place_stand_ins()
    with torch.no_grad():
        for path in manifest.norms:
            FoldedNorm.take_over(model.get_submodule(path))
    if any(unit.fused for unit in manifest.units):
        for path, module in outside_of(model, manifest.closed):
            if path not in manifest.closed:
                speed_up(module)
    layers = {unit.name for unit in manifest.units if unit.is_layer} | set(manifest.float_layers)
    handler.install(layers, manifest.closed, eager=True)
    model.eval().requires_grad_(False)


def _correct_bias(module: Any, is_layer: bool, correction: Tensor) -> None:
    if is_layer:
        bias = correction if module.bias is None else module.bias + correction
        module.bias = nn.Parameter(bias.detach().to(module.weight.dtype))
    else:  # The bias belongs to the model's own code.
        module.register_buffer("bias_correction", correction)
