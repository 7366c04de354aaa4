"""Move a plan from our own ncnn model to the one that ncnn2int8 will be given."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from .._errors import QuantizeError, listed
from .._int8.nearest import rescaled, with_inv_scales
from .._int8.plan import Plan
from .._int8.table import make_table, per_group
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.table import Rows, safe_names, weight_key
from .._scales.table import plan_from_rows
from .graphs import table_filters
from .matching import match_nodes


def as_in_a_table(onnx: ir.Graph, model: FloatModel, plan: Plan) -> Plan:
    """The plan with only what a table can say, so that it is this which gets measured."""
    eligible = {node.outputs[0].name for node in onnx if table_filters(node) is not None}
    start, table = replace(plan, int8={}, dynamic={}), make_table(model.graph, plan, plan)
    for name, origins in model.origins.items():
        if name in plan.float_reasons:
            continue
        if name not in plan.int8 or not origins or origins[0].output not in eligible:
            start = start.with_float(
                "onnx2ncnn makes no layer of it that a table can make int8", name
            )
        elif name not in table.rows:
            start = start.with_float(table.differences[name], name)
    rows = Rows(table.rows, dict.fromkeys(table.rows, 0))
    return plan_from_rows(rows, {name: name for name in model.origins}, model, start)


class Scales:
    """A plan's scales, by the output of the ONNX node that they are for."""

    def __init__(self, model: FloatModel, plan: Plan) -> None:
        layers = (layer for layer in model.graph if layer.name in plan.int8)
        self._layers: dict[str, Layer] = {model.origins[x.name][0].output: x for x in layers}
        self._plan = plan

    def _moved(self, output: str, filters: Array) -> tuple[float, Array] | None:
        layer = self._layers.get(output)
        if layer is None or w.filters(layer).shape != filters.shape:
            return None
        chosen, amax = self._plan.int8[layer.name], np.abs(w.filters(layer)).max(1)
        return chosen.qparams.inv_scale, rescaled(chosen.inv_scales, amax, filters)

    def by_node(self, onnx: ir.Graph) -> dict[str, Array]:
        weight_rows, input_rows = {}, {}
        for node in onnx:
            name, filters = node.name or "", table_filters(node)
            if filters is not None and (found := self._moved(node.outputs[0].name or "", filters)):
                groups = node.attributes.get_int("group", 1)
                inv_scales = per_group(found[1], filters, groups) if groups > 1 else found[1]
                weight_rows[weight_key(name)], input_rows[name] = (
                    inv_scales,
                    np.array(found[:1], np.float32),
                )
        return weight_rows | input_rows

    def by_layer(
        self, onnx: ir.Graph, target: Graph, param: Path, warn: Callable[[str], None]
    ) -> dict[str, Array]:
        plan = Plan.for_graph(target)
        nodes = match_nodes(target, onnx)
        for layer in (x for x in target if x.name in nodes):
            if found := self._moved(nodes[layer.name].outputs[0].name or "", w.filters(layer)):
                plan = plan.with_int8(layer, with_inv_scales(layer, *found))
        if not plan.int8:
            raise QuantizeError(
                f"No layer of {param} has the weights of a node of the ONNX model. Give the float "
                "ncnn model that was converted from it."
            )
        table = make_table(target, plan, plan)
        if left := [
            repr(x.name) for x in target if x.type in w.WEIGHTED and x.name not in table.rows
        ]:
            warn(f"The table has no rows for these layers of {param}: {listed(left)}.")
        for fault in table.faults:
            warn(f"{fault}, in {param}. Use `quant-ncnn quantize --table` in its place.")
        return table.rows


def require_keys(target: Graph, param: Path) -> None:
    names = [layer.name for layer in target if layer.type in w.STATIC_INT8]
    if bad := [repr(a) for a, b in zip(names, safe_names(names), strict=True) if a != b]:
        raise QuantizeError(
            f"ncnn2int8 would misread {listed(bad)} in {param} as keys: a name must be short, "
            "used once and without _param_. Rename those layers."
        )
