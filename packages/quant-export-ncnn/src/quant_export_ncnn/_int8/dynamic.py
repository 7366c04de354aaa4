"""ncnn's own int8 for the layers that find their input's scale as they run."""

from dataclasses import replace

import numpy as np
import torch

from quant_observers import quantize

from .._ncnn.graph import Array, Layer
from .grids import INT8_PER_CHANNEL

DYNAMIC_INT8 = frozenset({"Gemm", "MultiHeadAttention", "SDPA", "Embed", "LSTM", "GRU", "RNN"})


def as_dynamic(layer: Layer) -> Layer:
    arrays, term = dict(layer.arrays), 18

    def store(role: str, rows: int) -> None:
        arrays[role], arrays[f"scales_{role}"] = _rounded(layer.arrays[role].reshape(rows, -1))

    if layer.type == "Embed":
        store("weight", 1)
    elif layer.type == "MultiHeadAttention":
        for part in "qkv":
            store(f"weight_{part}", layer.integer(0))
        store("weight_out", 1)
    elif layer.type == "Gemm":
        if "weight_a" in arrays:
            if layer.integer(2):  # Its scales go by row, so it is stored that way.
                arrays["weight_a"] = arrays["weight_a"].reshape(layer.integer(9), -1).T.ravel()
                layer = replace(layer, arrays=dict(arrays)).with_params({2: 0})
            store("weight_a", layer.integer(7))
        if "weight_b" in arrays:
            store("weight_b", 1)
    elif layer.type != "SDPA":
        term, rows = 8, arrays["weight_hidden"].size // layer.integer(0)
        store("weight_input", rows)
        store("weight_hidden", rows)
    return replace(layer, arrays=arrays).with_params({term: 2})


def _rounded(rows: Array) -> tuple[Array, Array]:
    peaks = torch.from_numpy(np.abs(rows).max(1))
    steps = torch.where(peaks > 1e-30, peaks / INT8_PER_CHANNEL.qmax, 1)
    integers = quantize(torch.tensor(rows), steps, INT8_PER_CHANNEL)
    return integers.numpy().ravel(), (1 / steps).numpy()
