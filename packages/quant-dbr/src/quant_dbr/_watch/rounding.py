"""Rounding the operands of a call that has no weight. Both kinds of model do it alike."""

from typing import Any

import torch
from torch import Tensor

from .ops import Call, Op, writes_in_place


def input_names(op: Op, has_weight: bool) -> list[str]:
    """A site has the quantizer of each in ``<name>_quantizer``."""
    if has_weight:
        return [] if op.kind == "table" else ["input"]
    return ["output"] if op.kind == "cat" else ["left", "right"]


def run_rounded(call: Call, site: Any) -> Any:
    if call.op.kind == "cat":  # The number of its inputs may vary, and they must share a scale.
        return _sparing_masks(site.output_quantizer, call.run())
    left, right = call.operands()
    if call.op.kind == "matmul":  # The tokens of the right operand are its columns.
        return call.run(site.left_quantizer(left), site.right_quantizer(right.mT).mT)
    rounded = _sparing_masks(site.left_quantizer, left)
    right = _sparing_masks(site.right_quantizer, right)
    if writes_in_place(call.func) and rounded is not left:
        return left.copy_(getattr(torch, call.op.name)(rounded, right, **_options(call)))
    return call.run(rounded, right)


def _options(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.kwargs.items() if name != "other"}


def _sparing_masks(quantizer: Any, x: Tensor) -> Tensor:
    """An attention mask that was clipped to the range would stop masking."""
    rounded: Tensor = quantizer(x)
    return x if rounded is x else rounded.where(x > torch.finfo(x.dtype).min / 2, x)
