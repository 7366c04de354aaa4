"""The plan as a calibration table, for `ncnn2int8 float.param float.bin ... model.table`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Graph
from .._ncnn.param import format_number
from .plan import Plan


class Table(NamedTuple):
    text: str
    differences: dict[str, str]  # By layer: how the table departs from the written model.


def make_table(graph: Graph, plan: Plan) -> Table:
    weight_rows, input_rows, differences = [], [], {}
    for layer in graph:
        if not (chosen := plan.int8.get(layer.name)):
            continue
        scales, notes = chosen.weight_scales, []
        if chosen.winograd_scales is not None:
            scales = chosen.winograd_scales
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
