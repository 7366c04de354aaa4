"""Writes two convolutions with no activation between them as one, if either is 1 x 1."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .wiring import Rewrite, Wiring, bias_of

_MOST_GROWTH = 1.25  # Of the number of weights.


def merge_linear(first: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    second = wiring.only_reader(first.outputs[0])
    if not (wiring.is_dense(first) and second and wiring.is_dense(second)):
        return
    # The second one's padding would stand for a bias that was not added there.
    may_lead = wiring.is_one_by_one(first) and not (w.is_padded(second) and bias_of(first).any())
    if w.has_activation(first) or not (may_lead or wiring.is_one_by_one(second)):
        return
    inner = w.filters(first).reshape(w.outputs(first), w.input_channels(first), -1)
    outer = w.filters(second).reshape(w.outputs(second), w.outputs(first), -1).astype(np.float64)
    count = len(outer) * inner[0].size * outer.shape[2]
    if count > _MOST_GROWTH * (inner.size + outer.size):
        return
    filters = np.einsum("omk,mil->oikl", outer, inner, optimize=True).reshape(len(outer), -1)
    bias = outer.sum(2) @ bias_of(first) + bias_of(second)
    window, other = (second, first) if may_lead else (first, second)
    merged = wiring.with_filters(window, filters, bias if bias.any() else None, other)
    merged = w.with_activation(merged, *w.activation(second))
    yield Rewrite(
        [first, second], [replace(merged, inputs=first.inputs, outputs=second.outputs)], {}
    )
