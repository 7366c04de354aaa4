"""Weights that compute in float and are stored in 8 bits, as indices into a table of values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quant_observers import algorithms
from quant_observers.algorithms import Hessian, InputQParams
from quant_observers.search import round_weights

from .._data.fitting import Sample
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._ncnn import weighted as w
from .._ncnn.files import TABLE_SIZE, storable_roles
from .._ncnn.graph import Array, Layer
from .._ncnn.schema import FP16_MAX
from .._support.events import Events
from .backend import NcnnBackend
from .layers import NcnnProduct, NcnnSite

_LEAST_WEIGHTS = (
    5 * TABLE_SIZE
)  # The table itself takes as much as it saves on four fifths of them.


def fit_tables(
    layers: Sequence[Layer],
    fit: Sequence[Sample],
    evaluator: Evaluator,
    events: Events,
    thorough: bool,
    device: torch.device,
) -> dict[str, Mapping[str, Array]]:
    """`Plan.tables` for the layers that gain by one: by GPTQ, if there are `fit` samples."""
    layers = list(filter(_gains, layers))
    sites = [
        NcnnSite(
            blob=x.inputs[0],
            grid=None,
            sizes=None,
            products=[_TableProduct(x, Plan(), False, device)],
        )
        for x in layers
        if fit and x.type in w.STATIC_INT8
    ]
    backend = NcnnBackend(Plan(), sites, fit, evaluator, events, thorough)
    rounded = round_weights(backend, thorough=thorough)
    fitted = {x.layer.name: {"weight": rounded[x]} for site in sites for x in site.products}
    return {x.name: fitted.get(x.name) or _nearest(x) for x in layers}


def _gains(layer: Layer) -> bool:
    arrays = [layer.arrays[role] for role in storable_roles(layer)]
    return bool(arrays) and all(
        x.size >= _LEAST_WEIGHTS and np.abs(x).max() <= FP16_MAX for x in arrays
    )


def _table(filters: Tensor) -> Tensor:
    """Its values are those of fp16, so that phones compute with the very same weights."""
    return algorithms.fit_table(filters, TABLE_SIZE).half().float().unique()  # type: ignore[no-any-return,no-untyped-call]


def _nearest(layer: Layer) -> dict[str, Array]:
    def rounded(weights: Array) -> Array:
        rows = w.outputs(layer) if layer.type in w.STATIC_INT8 else 1
        filters = torch.from_numpy(np.require(weights, np.float32, "W")).view(rows, -1)
        return _as_stored(algorithms.round_to_table(filters, _table(filters)))

    return {role: rounded(layer.arrays[role]) for role in storable_roles(layer)}


def _as_stored(values: Tensor) -> Array:
    return values.half().cpu().numpy().ravel()


@dataclass(eq=False)
class _TableProduct(NcnnProduct):
    def round_weights(self, grid: InputQParams | None, hessian: Hessian | None) -> Array:  # type: ignore[override]
        table = _table(self.filters.reshape(w.outputs(self.layer), -1))
        values = algorithms.gptq_onto_table(hessian, table) if hessian else None
        return _nearest(self.layer)["weight"] if values is None else _as_stored(values)
