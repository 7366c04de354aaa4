"""ncnn's own int8 for the layers that find their input's scale as they run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from quant_observers import quantize

from .._ncnn.graph import Array, Layer
from .._ncnn.qspec import INT8_PER_CHANNEL

_RECURRENT = ("LSTM", "GRU", "RNN")
# The weights that have a row in a table, in the order of those rows.
TABLE_ROLES = {
    "Embed": ("weight",),
    "MultiHeadAttention": ("weight_q", "weight_k", "weight_v", "weight_out"),
    **dict.fromkeys(_RECURRENT, ("weight_input", "weight_hidden")),
}
DYNAMIC_INT8 = frozenset({"Gemm", "SDPA", *TABLE_ROLES})


def weight_rows(layer: Layer, role: str) -> Array:
    """With a row for each scale."""
    count = 1
    if layer.type in _RECURRENT:
        count = layer.arrays["weight_hidden"].size // layer.integer(0)
    elif role in ("weight_q", "weight_k", "weight_v", "weight_a"):
        count = layer.integer(7 if role == "weight_a" else 0)
    return layer.arrays[role].reshape(count, -1)


def as_dynamic(layer: Layer, scales: Sequence[Array] = ()) -> Layer:
    """With these `scales` for its `TABLE_ROLES`, or else with scales that clip nothing."""
    if "weight_a" in layer.arrays and layer.integer(2):  # Its scales go by row, so it must too.
        by_row = layer.arrays["weight_a"].reshape(layer.integer(9), -1).T.ravel()
        layer = replace(layer, arrays={**layer.arrays, "weight_a": by_row}).with_params({2: 0})
    arrays = dict(layer.arrays)
    roles = TABLE_ROLES.get(layer.type) or [x for x in ("weight_a", "weight_b") if x in arrays]
    for index, role in enumerate(roles):
        rows = weight_rows(layer, role)
        peaks = np.abs(rows).max(1)
        spanning = np.where(peaks > 1e-30, peaks / np.float32(INT8_PER_CHANNEL.qmax), 1)
        steps = torch.from_numpy(1 / scales[index] if scales else spanning)
        arrays[role] = quantize(torch.tensor(rows), steps, INT8_PER_CHANNEL).numpy().ravel()
        arrays[f"scales_{role}"] = (1 / steps).numpy()
    return replace(layer, arrays=arrays).with_params({8 if layer.type in _RECURRENT else 18: 2})
