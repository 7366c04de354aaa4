"""ncnn's own int8 for the layers that find their input's scale as they run."""

from collections.abc import Sequence

import numpy as np
import torch

from quant_observers import quantize

from .._ncnn.graph import Array, Layer
from .._ncnn.int8 import TABLE_ROLES, as_int8, weight_rows, with_a_by_row
from .qspec import INT8_PER_CHANNEL


def as_dynamic(layer: Layer, inv_scales: Sequence[Array] = ()) -> Layer:
    """The layer in int8, with `inv_scales` for its `TABLE_ROLES` or scales that clip nothing."""
    layer, arrays = with_a_by_row(layer), {}
    constants = [role for role in ("weight_a", "weight_b") if role in layer.arrays]
    for index, role in enumerate(TABLE_ROLES.get(layer.type) or constants):
        rows = weight_rows(layer, role)
        amax = np.abs(rows).max(1)
        spanning = np.where(amax > 1e-30, amax / np.float32(INT8_PER_CHANNEL.qmax), 1)
        scales = torch.from_numpy(1 / inv_scales[index] if inv_scales else spanning)
        arrays[role] = quantize(torch.tensor(rows), scales, INT8_PER_CHANNEL).numpy().ravel()
        arrays[f"inv_scales_{role}"] = (1 / scales).numpy()
    return as_int8(layer, **arrays)
