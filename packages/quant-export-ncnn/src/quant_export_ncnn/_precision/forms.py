"""The forms that a layer with weights can take, and the plan for a choice among them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from .._int8.nearest import in_blocks
from .._int8.plan import Int8Layer, Plan
from .._int8.qspec import INT8
from .._ncnn import weighted as w
from .._ncnn.files import TABLE_SIZE, storable_roles, with_half_weights
from .._ncnn.graph import Array, Layer

_LEAST_HALF_DB = 60  # fp16 gives 73 dB, unless the weights are too small for it.


class Form(Enum):
    """How a layer computes, and how its weights are stored."""

    INT8 = auto()
    SYMMETRIC = auto()  # int8 without the input's zero point, which may take a layer to add.
    BLOCKS = auto()  # int8 with a scale for each block of a token and of a filter.
    TABLE = auto()
    FP16 = auto()
    FLOAT32 = auto()

    @property
    def is_int8(self) -> bool:
        return self in (Form.INT8, Form.SYMMETRIC, Form.BLOCKS)


Choice = Mapping[str, Form]  # By the layer's name.


@dataclass(frozen=True)
class Forms:
    """Each layer in all the forms that it has.

    Attributes:
        widest: The plan with each layer in int8 that may be.
        tables: As `Plan.tables`, for each layer that may have one.
        may_change: Whether anything but the given integers and float32 may ship.
        has_variants: Whether int8 layers may go without their zero points.
        has_blocks: Whether those that round each token by its own range may round by block.
    """

    layers: Mapping[str, Layer]
    widest: Plan
    tables: Mapping[str, Mapping[str, Array]]
    may_change: bool
    has_variants: bool = False
    has_blocks: bool = False

    @cached_property
    def blocks(self) -> dict[str, Int8Layer]:
        return {
            name: in_blocks(self.layers[name], chosen.qparams)
            for name, chosen in self.widest.int8.items()
            if self.has_blocks and chosen.qparams.per_row
        }

    @cached_property
    def symmetric(self) -> dict[str, Int8Layer]:
        shifted = {k: x for k, x in self.widest.int8.items() if x.qparams.zero_point}
        return {
            name: _symmetric(chosen)
            for name, chosen in shifted.items()
            if self.has_variants and not self.layers[name].over_rows
        }

    @cached_property
    def _halves(self) -> set[str]:
        return {
            name for name, layer in self.layers.items() if self.may_change and _suits_fp16(layer)
        }

    def of(self, name: str) -> list[Form]:
        """The layer's forms. The last is the most accurate that the planner may choose."""
        has = {
            Form.INT8: name in self.widest.int8 or name in self.widest.dynamic,
            Form.SYMMETRIC: name in self.symmetric,
            Form.BLOCKS: name in self.blocks,
            Form.TABLE: name in self.tables,
        }
        is_half = name in self._halves
        return [*filter(has.__getitem__, has), Form.FP16 if is_half else Form.FLOAT32]

    def size(self, name: str, form: Form) -> int:
        """The bytes of the layer's weights and scales."""
        layer = self.layers[name]
        count = w.weight_count(layer)
        if form is Form.BLOCKS:
            return count + self.blocks[name].inv_scales.nbytes
        if form.is_int8:
            return count + (4 * w.outputs(layer) if layer.type in w.STATIC_INT8 else 0)
        if form is Form.TABLE:
            return count + 4 * TABLE_SIZE * len(self.tables[name])
        return count * (2 if form is Form.FP16 else 4)

    def plan(self, choice: Choice, reason: str = "") -> Plan:
        """`reason` is for the layers that could be int8 and are not."""

        def having(form: Form) -> list[str]:
            return [name for name in choice if choice[name] is form]

        plan = self.widest
        plan = plan.with_float(reason, *(x for x in plan.names if not choice[x].is_int8))
        # Without a zero point the integers of the input span the same steps, so the proof holds.
        int8 = {**plan.int8, **{name: self.symmetric[name] for name in having(Form.SYMMETRIC)}}
        int8 |= {name: self.blocks[name] for name in having(Form.BLOCKS)}
        tables = {name: self.tables[name] for name in having(Form.TABLE)}
        return replace(plan, int8=int8, tables=tables, halves=frozenset(having(Form.FP16)))


def _symmetric(chosen: Int8Layer) -> Int8Layer:
    """The same integer weights, for an input whose grid reaches as far on both sides of zero."""
    old = chosen.qparams
    inv_scale = float(np.float32(old.inv_scale * INT8.qmax / (INT8.qmax + old.zero_point)))
    return replace(chosen, qparams=replace(old, inv_scale=inv_scale, zero_point=0))


def _suits_fp16(layer: Layer) -> bool:
    halves = with_half_weights(layer).arrays
    pairs = [(layer.arrays[role], halves[role]) for role in storable_roles(layer)]
    return bool(pairs) and all(
        half.dtype == np.float16
        and np.linalg.norm(half - exact) <= np.linalg.norm(exact) * 10 ** (-_LEAST_HALF_DB / 20)
        for exact, half in pairs
    )
