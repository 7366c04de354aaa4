"""A plan from a table that ncnn2table, ppq or we wrote."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from .._errors import QuantizeError, listed
from .._int8.dynamic import TABLE_ROLES, as_dynamic, weight_rows
from .._int8.flow import never_negative
from .._int8.plan import Plan, with_scales
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.qspec import INT8
from .._ncnn.table import Rows, parse_table, weight_key
from .._support.text import read_text

NO_ROWS = "the table has no rows for it"
_USUAL_PEAKS = np.array([31, INT8.qmax])  # In steps: with 6 bits for Winograd, and with 8.
_LEAST_PEAK, _GREATEST_PEAK = 4, 4 * INT8.qmax  # ncnn2table's searches stay well within these.


def read_table(
    path: Path, model: FloatModel, reasons: Mapping[str, str], warn: Callable[[str], None]
) -> Plan:
    try:
        text = read_text(path)
    except ValueError as error:
        raise QuantizeError(f"Cannot read the table {path}: {error}. Give a .table.") from None
    # ncnn2table's keys are ncnn's names, and ppq's those of the ONNX nodes.
    by_layer = {name: name for name in model.origins}
    by_node = by_layer | {name: found[0].node for name, found in model.origins.items() if found}
    readings = [(parse_table(text, _keys(model, x)), x) for x in (by_layer, by_node)]
    rows, names = max(readings, key=lambda reading: len(reading[0].lines))
    plan = plan_from_rows(rows, names, model, reasons)
    if rows.faults or not rows.lines:
        raise QuantizeError(
            f"The table {path} does not fit the model: {listed(rows.faults, '; ') or 'it is empty'}"
            ". Give the very model that it was made for. To leave a layer float, put # before its "
            "rows or use --keep-float."
        )
    if left := [repr(names[x]) for x, why in plan.float_reasons.items() if why == NO_ROWS]:
        warn(f"{path} has no rows for {listed(left)}, which therefore stay float.")
    if odd := [repr(names[x.name]) for x in model.graph if _is_for_other_weights(x, plan)]:
        warn(
            f"The scales in {path} clip or erase the weights of {listed(odd)}. It was probably "
            "made for other weights, or before a BatchNorm was folded."
        )
    return plan


def _weights_by_key(layer: Layer, name: str) -> dict[str, Array]:
    """For each of the layer's weight rows, the weights with a row for each of its scales."""
    if layer.type in w.STATIC_INT8 and "weight" in layer.arrays:
        count = w.groups(layer) if layer.type == "ConvolutionDepthWise" else layer.integer(0)
        return {weight_key(name): layer.arrays["weight"].reshape(count, -1)}
    roles = TABLE_ROLES.get(layer.type, ())
    return {weight_key(name, i): weight_rows(layer, role) for i, role in enumerate(roles)}


def _matrices(layer: Layer, name: str) -> dict[str, Array]:
    weights = _weights_by_key(layer, name)
    has_input_row = weights and layer.type in w.STATIC_INT8
    return weights | ({name: np.ones((1, 1))} if has_input_row else {})


def _keys(model: FloatModel, names: Mapping[str, str]) -> list[str]:
    return [key for x in model.graph if x.name in names for key in _matrices(x, names[x.name])]


def plan_from_rows(
    rows: Rows, names: Mapping[str, str], model: FloatModel, reasons: Mapping[str, str]
) -> Plan:
    """`names` has each layer's name in the table. What does not fit is added to `rows.faults`."""
    plan, unsigned = Plan(float_reasons=dict(reasons)), never_negative(model.graph)
    for layer in (x for x in model.graph if x.name in names and x.name not in reasons):
        matrices = _matrices(layer, names[layer.name])
        if not matrices:
            continue
        if rows.struck.intersection(matrices).difference(rows.lines):
            plan.keep_float(layer.name, "a # in the table takes it out")
        elif rows.lines.keys().isdisjoint(matrices):
            plan.keep_float(layer.name, NO_ROWS)
        elif faults := list(_faults(rows, matrices)):
            rows.faults += faults
        elif rows.scales.keys() >= matrices.keys():
            scales = [np.where(_is_usable(rows.scales[k]), rows.scales[k], 1) for k in matrices]
            if layer.type in TABLE_ROLES:
                plan.dynamic[layer.name] = as_dynamic(layer, scales)
                continue
            by_filter = scales[0].repeat(layer.integer(0) // len(scales[0]))
            by_filter = _allowing_for(model.factors.get(layer.name, 1), by_filter, layer)
            is_unsigned = layer.inputs[0] in unsigned
            plan.add(layer, with_scales(layer, float(scales[1][0]), by_filter), is_unsigned)
    return plan


def _faults(rows: Rows, matrices: Mapping[str, Array]) -> Iterator[str]:
    for key, matrix in matrices.items():
        if key not in rows.lines:
            yield f"the row {key!r} is missing"
        elif (scales := rows.scales.get(key)) is not None:
            where = f"line {rows.lines[key]}, {key!r},"
            if len(scales) != len(matrix):
                yield f"{where} has {len(scales)} scales and needs {len(matrix)}"
            elif len(bad := scales[~_is_usable(scales) & _are_alive(matrix)]):
                yield f"{where} has the scale {bad[0]:g}"


def _are_alive(matrix: Array) -> Array:
    """ncnn2table writes inf for a filter of zeros, or one so small that it is as good."""
    peaks: Array = np.abs(matrix).max(1)
    return peaks > peaks.max() * np.float32(1e-4)  # type: ignore[no-any-return]


def _is_usable(scales: Array) -> Array:
    return (scales > 1e-37) & (scales < 1e37)


def _typical_peak(layer: Layer, scales: Array) -> float:
    """In steps. An upper quartile, since tools give dead filters any scale."""
    peaks = np.abs(w.filters(layer)).max(1).astype(np.float64) * scales
    return float(np.quantile(peaks[peaks > 0], 0.75)) if peaks.any() else INT8.qmax


def _allowing_for(factor: float, scales: Array, layer: Layer) -> Array:
    """We may have folded a `factor` into the weights, which another tool's table has not seen."""

    def oddness(candidate: Array) -> float:
        return round(float(np.abs(np.log(_typical_peak(layer, candidate) / _USUAL_PEAKS)).min()), 3)

    return scales if factor == 1 else min(scales, scales / np.float32(factor), key=oddness)


def _is_for_other_weights(layer: Layer, plan: Plan) -> bool:
    chosen = plan.int8.get(layer.name)
    peak = _typical_peak(layer, chosen.weight_scales) if chosen else INT8.qmax
    return not _LEAST_PEAK <= peak <= _GREATEST_PEAK
