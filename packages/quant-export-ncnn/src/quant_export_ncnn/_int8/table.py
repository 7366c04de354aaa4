"""The plan as a calibration table, for `ncnn2int8 float.param float.bin ... model.table`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from .._ncnn import weighted as w
from .._ncnn.graph import Graph
from .._ncnn.param import format_number
from .flow import never_negative
from .headroom import winograd_safe_steps
from .plan import Plan


class Table(NamedTuple):
    text: str
    differences: dict[str, str]  # By layer: how the table departs from the written model.


def make_table(graph: Graph, plan: Plan, plain: Plan) -> Table:
    """For the int8 layers of `plan`, with their scales in `plain`, from before any search."""
    weight_rows, input_rows, unsigned = [], [], never_negative(graph)
    differences = dict.fromkeys(plan.dynamic, "no rows, since its scales need no data")
    for layer in graph:
        if not (shipped := plan.int8.get(layer.name)):
            continue
        chosen = plain.int8[layer.name]
        scales, notes = chosen.weight_scales, []
        if shipped is not chosen:
            notes.append("the scales of --effort fast, since a table holds no weights or biases")
        if chosen.winograd_off:
            filters, steps = torch.from_numpy(w.filters(layer)), torch.from_numpy(1 / scales)
            scales = (1 / winograd_safe_steps(filters, steps, layer.inputs[0] in unsigned)).numpy()
            notes.append("smaller weight scales, since a table cannot turn Winograd off")
        if layer.type == "ConvolutionDepthWise" and not w.is_depthwise(layer):
            if len(scales) // w.groups(layer) % 8 == 0:
                differences[layer.name] = "left float, since ncnn miscomputes it as a grouped layer"
                continue
            # The scale of an all-zero filter says nothing about its group.
            used = np.where(chosen.weights.any(1), scales, np.inf).reshape(w.groups(layer), -1)
            scales = np.nan_to_num(used.min(1), posinf=1.0)
            notes.append("one weight scale per group, not per channel")
        weight_rows.append(_row(f"{layer.name}_param_0", scales))
        input_rows.append(_row(layer.name, [chosen.input_scale]))
        if notes:
            differences[layer.name] = "; ".join(notes)
    return Table("".join(weight_rows + input_rows), differences)


def _row(key: str, scales: Iterable[float]) -> str:
    return " ".join([key, *(format_number(float(scale)) for scale in scales)]) + "\n"
