"""A plan from a table that ncnn2table, ppq or we wrote."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError, listed
from .._int8.dynamic import as_dynamic
from .._int8.nearest import with_inv_scales
from .._int8.plan import Plan
from .._int8.qspec import INT8
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.int8 import TABLE_ROLES
from .._ncnn.table import WEIGHT_MARK, Rows, parse_table, weight_key
from .._report.schema import ScalesFrom
from .._support.text import read_text
from .pairing import pair_rows, unseen_factors, weight_matrices
from .source import Scales

_LEAST_AMAX, _GREATEST_AMAX = 4, 4 * INT8.qmax  # ncnn2table's searches stay well within these.


@dataclass(frozen=True)
class TableScales:
    path: Path
    warn: Callable[[str], None]
    name: ClassVar[ScalesFrom] = "table"
    fits_samples = allows_search = False

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        plan = read_table(self.path, conversion.model, start, self.warn)
        return Scales(plan=plan, conversion=conversion)


class _Reading(NamedTuple):
    """A table as read with these `names`, which has each layer's name in the table."""

    rows: Rows
    names: Mapping[str, str]
    plan: Plan


def read_table(path: Path, model: FloatModel, start: Plan, warn: Callable[[str], None]) -> Plan:
    try:
        text = read_text(path)
    except ValueError as error:
        raise QuantizeError(f"Cannot read the table {path}: {error}. Give a .table.") from None
    readings = [_read_as(text, names, model, start) for names in _namings(model)]
    rows, names, plan = max(readings, key=lambda reading: len(reading.rows.lines))
    if rows.faults and not (paired := _read_by_scales(text, model, start)).rows.faults:
        rows, names, plan = paired
    if rows.faults or not rows.lines:
        raise QuantizeError(
            f"The table {path} does not fit the model: {listed(rows.faults, '; ') or 'it is empty'}"
            ". Give the very model that it was made for. To leave a layer float, put # before its "
            "rows or use --keep-float."
        )
    if left := [repr(x.name) for x in _without_rows(rows, names, model, start)]:
        warn(f"{path} has no rows for {listed(left)}, which therefore stay float.")
    if odd := [repr(x.name) for x in model.graph if _is_for_other_weights(x, plan)]:
        warn(
            f"The scales in {path} clip or erase the weights of {listed(odd)}. It was probably "
            "made for other weights."
        )
    return plan


def _namings(model: FloatModel) -> list[dict[str, str]]:
    """Our keys and ncnn2table's are the layers' names. ppq's are those of the ONNX nodes."""
    by_layer = {name: name for name in model.origins}
    by_node = {name: found[0].node for name, found in model.origins.items() if found}
    return [by_layer, by_layer | by_node]


def _read_as(text: str, names: Mapping[str, str], model: FloatModel, start: Plan) -> _Reading:
    rows = parse_table(text, _keys(model, names))
    return _Reading(rows, names, plan_from_rows(rows, names, model, start))


def _read_by_scales(text: str, model: FloatModel, start: Plan) -> _Reading:
    """Read a table whose keys are another converter's names for the layers."""
    # pnnx joins attention's four linear layers into one, whose rows have no input scales.
    for name in re.findall(rf"^\s*(\S+){weight_key('', 3)}\s", text, re.MULTILINE):
        if not any(layer.type == "MultiHeadAttention" for layer in model.graph):
            text = re.sub(rf"(?m)^\s*{re.escape(name)}{WEIGHT_MARK}\d\s.*", "", text)
    unstruck = re.sub(r"(?m)^\s*#+", "", text)
    keys = re.findall(rf"^\s*(\S+{weight_key('')})\s", unstruck, re.MULTILINE)
    rows = parse_table(unstruck, keys).inv_scales
    paired = pair_rows(model.graph, {k.removesuffix(weight_key("")): x for k, x in rows.items()})
    # A layer that has no row gets a name that no row can have.
    return _read_as(text, {x: paired.get(x, f"#{x}") for x in model.origins}, model, start)


def _matrices(layer: Layer, name: str) -> dict[str, Array]:
    """A matrix with a row for each scale, by the key of each of the layer's rows."""
    weights = {weight_key(name, i): x for i, x in enumerate(weight_matrices(layer))}
    has_input_row = weights and layer.type in w.STATIC_INT8
    return weights | ({name: np.ones((1, 1))} if has_input_row else {})


def _without_rows(
    rows: Rows, names: Mapping[str, str], model: FloatModel, start: Plan
) -> Iterator[Layer]:
    for layer in filter(start.is_open, model.weighted):
        keys = _matrices(layer, names[layer.name])
        if keys and rows.struck.union(rows.lines).isdisjoint(keys):
            yield layer


def _keys(model: FloatModel, names: Mapping[str, str]) -> list[str]:
    return [key for x in model.graph if x.name in names for key in _matrices(x, names[x.name])]


def plan_from_rows(rows: Rows, names: Mapping[str, str], model: FloatModel, plan: Plan) -> Plan:
    """The plan that a table gives.

    `names` has each layer's name in the table. What does not fit is added to `rows.faults`.
    """
    for layer in (x for x in model.graph if x.name in names and plan.is_open(x)):
        matrices = _matrices(layer, names[layer.name])
        if not matrices:
            continue
        if rows.struck.intersection(matrices).difference(rows.lines):
            plan = plan.with_float("a # in the table takes it out", layer.name)
        elif rows.lines.keys().isdisjoint(matrices):
            plan = plan.with_float("the table has no rows for it", layer.name)
        elif faults := list(_faults(rows, matrices)):
            rows.faults += faults
        elif rows.inv_scales.keys() >= matrices.keys():
            inv_scales = [
                np.where(_is_usable(rows.inv_scales[k]), rows.inv_scales[k], 1) for k in matrices
            ]
            if layer.type in TABLE_ROLES:
                plan = plan.with_dynamic(as_dynamic(layer, inv_scales))
                continue
            by_filter = inv_scales[0].repeat(w.outputs(layer) // len(inv_scales[0]))
            if layer.folded_factors:
                by_filter = by_filter / unseen_factors(layer, inv_scales[0])
            plan = plan.with_int8(layer, with_inv_scales(layer, float(inv_scales[1][0]), by_filter))
    return plan


def _faults(rows: Rows, matrices: Mapping[str, Array]) -> Iterator[str]:
    for key, matrix in matrices.items():
        if key not in rows.lines:
            yield f"the row {key!r} is missing"
        elif (inv_scales := rows.inv_scales.get(key)) is not None:
            where = f"line {rows.lines[key]}, {key!r},"
            if len(inv_scales) != len(matrix):
                yield f"{where} has {len(inv_scales)} scales and needs {len(matrix)}"
            elif len(bad := inv_scales[~_is_usable(inv_scales) & _are_alive(matrix)]):
                yield f"{where} has the scale {bad[0]:g}"


def _are_alive(matrix: Array) -> Array:
    """ncnn2table writes inf for a filter of zeros, or one so small that it is as good."""
    amax: Array = np.abs(matrix).max(1)
    return amax > amax.max() * np.float32(1e-4)  # type: ignore[no-any-return]


def _is_usable(inv_scales: Array) -> Array:
    return (inv_scales > 1e-37) & (inv_scales < 1e37)


def _typical_amax(layer: Layer, inv_scales: Array) -> float:
    """The upper quartile of the filters' peaks in steps. Tools give dead filters any scale."""
    amax = np.abs(w.filters(layer)).max(1).astype(np.float64) * inv_scales
    return float(np.quantile(amax[amax > 0], 0.75)) if amax.any() else INT8.qmax


def _is_for_other_weights(layer: Layer, plan: Plan) -> bool:
    chosen = plan.int8.get(layer.name)
    amax = _typical_amax(layer, chosen.inv_scales) if chosen else INT8.qmax
    return not _LEAST_AMAX <= amax <= _GREATEST_AMAX
