"""A plan as the table with which ncnn2int8 comes nearest to it, and goes wrong nowhere."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch

from .._errors import listed
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._ncnn.int8 import TABLE_ROLES
from .._ncnn.table import weight_key
from .flow import origin
from .headroom import winograd_safe_scales
from .plan import Int8Layer, Plan

_LOSES_PARAMS = {
    *("Einsum", "Cast", "Packing", "SELU", "Shrink", "Flip", "StatisticsPooling"),
    *("Spectrogram", "InverseSpectrogram"),
}


@dataclass
class Table:
    """The contents of model.table, and where it falls short of the plan.

    Attributes:
        rows: The inverse scales, by key.
        differences: By layer, how ncnn2int8's model would depart from the plan.
        faults: What ncnn2int8 would break in this model, whatever the table.
    """

    rows: dict[str, Array] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def make_table(
    graph: Graph, plan: Plan, plain: Plan, written: Collection[str] | None = None
) -> Table:
    """The table of the int8 layers of `plan`, with their scales in `plain`, before any search.

    `written` are the layers of float.param, if that is not `graph`.
    """
    table = Table()
    layers = [layer for layer in graph if layer.name in plan.int8]
    # ncnn2int8 rounds a blob for all its readers with the scale of the first.
    shared: dict[str, float] = {}
    for layer in layers:
        blob = origin(graph, layer.inputs[0])
        shared[blob] = min(shared.get(blob, np.inf), plain.int8[layer.name].qparams.inv_scale)
    input_rows = {}
    for layer in layers:
        if _is_miscomputed(layer):
            table.differences[layer.name] = "left float: ncnn miscomputes it as a grouped layer"
            continue
        chosen, inv_scale = plain.int8[layer.name], shared[origin(graph, layer.inputs[0])]
        inv_scales, notes = _weight_row(layer, chosen, layer.inputs[0] in plan.unsigned)
        if plan.int8[layer.name] is not chosen:
            notes.insert(0, "the scales of --effort fast, since a table holds no weights or biases")
        if layer.over_rows:
            notes = [
                "one weight scale: it is a Gemm in float.param, and ncnn2int8 ignores its rows"
            ]
        elif inv_scale != chosen.qparams.inv_scale:
            notes.append("the input scale of another layer that reads the same blob")
        table.rows[weight_key(layer.name)] = inv_scales
        input_rows[layer.name] = np.array([inv_scale], np.float32)
        if notes:
            table.differences[layer.name] = "; ".join(notes)
    _add_dynamic(table, graph, plan)
    table.rows |= input_rows
    if broken := [repr(x.name) for x in graph if x.type in _LOSES_PARAMS and x.params]:
        table.faults.append(f"ncnn2int8 drops the params of {listed(broken)}")
    if lacking := [repr(x) for x in plan.int8 if written is not None and x not in written]:
        table.faults.append(f"float.param has {listed(lacking)} in another form")
    return table


def _is_miscomputed(layer: Layer) -> bool:
    is_grouped = layer.type == "ConvolutionDepthWise" and not w.is_depthwise(layer)
    return is_grouped and w.outputs(layer) // w.groups(layer) % 8 == 0


def _weight_row(layer: Layer, chosen: Int8Layer, unsigned: bool) -> tuple[Array, list[str]]:
    inv_scales, notes = chosen.inv_scales, []
    if chosen.winograd_off:
        filters, scales = torch.tensor(w.filters(layer)), torch.from_numpy(1 / inv_scales)
        inv_scales = (1 / winograd_safe_scales(filters, scales, unsigned)).numpy()
        notes.append("smaller weight scales, since a table cannot turn Winograd off")
    if layer.type == "ConvolutionDepthWise" and not w.is_depthwise(layer):
        by_group = per_group(inv_scales, w.filters(layer), w.groups(layer))
        if not np.array_equal(by_group.repeat(len(inv_scales) // len(by_group)), inv_scales):
            notes.append("one weight scale per group, not per channel")
        inv_scales = by_group
    return inv_scales, notes


def per_group(inv_scales: Array, filters: Array, groups: int) -> Array:
    """The least in each group. That of an all-zero filter says nothing."""
    used = np.where(filters.any(1), inv_scales, np.inf).reshape(groups, -1)
    return np.nan_to_num(used.min(1), posinf=1.0)  # type: ignore[no-any-return]


def _add_dynamic(table: Table, graph: Graph, plan: Plan) -> None:
    stopped: dict[str, str] = {}  # ncnn2int8 gives up on a type at the first layer without rows.
    for layer in graph:
        int8 = plan.dynamic.get(layer.name)
        kind = "Gemm" if layer.over_rows and layer.name not in plan.int8 else layer.type
        if kind in ("Gemm", "SDPA") and int8 is None:
            table.differences[layer.name] = f"int8, since ncnn2int8 makes every {kind} so"
        elif layer.type not in TABLE_ROLES:
            continue
        elif int8 is None:
            stopped.setdefault(layer.type, layer.name)
        elif layer.type in stopped:
            table.differences[layer.name] = (
                f"left float, since ncnn2int8 skips each {layer.type} after the float "
                f"{stopped[layer.type]}"
            )
        else:
            for index, role in enumerate(TABLE_ROLES[layer.type]):
                table.rows[weight_key(layer.name, index)] = int8.arrays[f"inv_scales_{role}"]
