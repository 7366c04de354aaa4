"""Run the float model in ncnn, and turn what its layers are given into scales."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from quant_observers import NonFiniteError, Observer, QConfig

from .._data.fitting import Sample
from .._int8.flow import origin
from .._int8.nearest import round_to_nearest
from .._int8.observers import activation_observer
from .._int8.plan import Plan
from .._int8.qparams import symmetric
from .._int8.qspec import INT8
from .._model.conversion import Conversion
from .._model.parallel import each, observe
from .._model.peaks import Peaks
from .._ncnn.graph import Array, Layer
from .._ncnn.layers import upper_limit
from .._ncnn.weighted import STATIC_INT8
from .._passes.patterns import source_of
from .._report.schema import ScalesFrom
from .source import ALWAYS_ZERO, Scales
from .tokens import TokenStatistics

_BATCH_VALUES, _BATCH_SAMPLES = 2**19, 32


@dataclass(frozen=True)
class Calibration:
    """The scale source that observes the samples with the observers of a `qconfig`.

    Attributes:
        per_token: Whether linear layers over rows round each row by its own range instead.
    """

    qconfig: QConfig
    per_token: bool = False
    name: ClassVar[ScalesFrom] = "native"
    fits_samples = allows_search = True

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        graph, qconfig = conversion.model.graph, self.qconfig
        layers = [x for x in graph if x.type in STATIC_INT8 and start.is_open(x)]
        by_token: dict[str, list[Layer]] = {}
        for layer in (x for x in layers if self.per_token and x.over_rows):
            by_token.setdefault(source_of(graph, layer.inputs[0]), []).append(layer)
        layers = [x for x in layers if not (self.per_token and x.over_rows)]
        watches = {origin(graph, x.inputs[0]): _Watch(activation_observer(qconfig)) for x in layers}
        rows = {blob: TokenStatistics() for blob in by_token}
        count = _watch(conversion, watches, rows, peaks := Peaks(conversion.model), samples)
        found = each(conversion.net.engine, _Watch.scale, watches.values())
        scales, plan = dict(zip(watches, found, strict=True)), start
        for blob, readers in by_token.items():
            plan = _with_readers(replace(plan, per_token=True), readers, rows[blob])
        for layer in layers:
            if (scale := scales[blob := origin(graph, layer.inputs[0])]) is None:
                plan = plan.with_float(ALWAYS_ZERO, layer.name)
                continue
            # A range beyond a clip would waste steps, and keep the clip from being dropped.
            scale = min(scale, (upper_limit(graph.producer[blob]) or math.inf) / INT8.qmax)
            unsigned = plan.has_unsigned_input(layer, qparams := symmetric(1 / scale))
            plan = plan.with_int8(layer, round_to_nearest(layer, qparams, unsigned, plan=plan))
        return Scales(plan=plan, conversion=conversion, samples=count, peaks=peaks)


def _with_readers(plan: Plan, readers: Sequence[Layer], statistics: TokenStatistics) -> Plan:
    if (qparams := statistics.qparams(readers)) is None:
        return plan.with_float(ALWAYS_ZERO, *(layer.name for layer in readers))
    for layer in readers:
        plan = plan.with_int8(layer, round_to_nearest(layer, qparams, plan=plan))
    return plan


class _Watch:
    """One blob's observer."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._is_alive = observer, False
        self._waiting: list[Array] = []

    def add(self, values: Array) -> None:
        """Small blobs wait for more, since a call costs as much as 100,000 values do."""
        self._is_alive = self._is_alive or bool(values.any())
        if values.size >= _BATCH_VALUES // 2:
            self._observer(torch.from_numpy(values))
            return
        _require_finite(values)  # Now, while the sample is known.
        self._waiting.append(values.flatten())
        if sum(map(len, self._waiting)) >= _BATCH_VALUES or len(self._waiting) >= _BATCH_SAMPLES:
            self._flush()

    def scale(self) -> float | None:
        """The observer's scale, or None if the blob was always zero."""
        self._flush()
        return float(self._observer.calculate_qparams()[0]) if self._is_alive else None

    def _flush(self) -> None:
        if self._waiting:
            self._observer(torch.from_numpy(np.concatenate(self._waiting)))
            self._waiting.clear()


def _require_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise NonFiniteError


class _BadBlobError(Exception):
    """A blob is not finite. The arguments are the sample and the blob."""


def _watch(
    conversion: Conversion,
    watches: Mapping[str, _Watch],
    rows: Mapping[str, TokenStatistics],
    peaks: Peaks,
    samples: Iterable[Sample],
) -> int:
    """Show each observer its blob, and return the number of samples."""
    model, outputs = conversion.model, conversion.model.output_blobs
    count = 0

    def see(sample: Sample, blob: str, values: Array) -> None:
        nonlocal count
        count += blob == outputs[0]
        peaks.see(sample, blob, values)
        try:
            if blob in watches:
                watches[blob].add(values)
            elif blob in outputs or blob in rows:
                _require_finite(values)
            if blob in rows:
                rows[blob].add(values)
        except NonFiniteError:
            raise _BadBlobError(sample, blob) from None

    try:
        observe(model, conversion.net, samples, [*watches, *rows, *outputs, *peaks.watched], see)
    except _BadBlobError as error:
        conversion.check.blame_non_finite(*error.args)
    return count
