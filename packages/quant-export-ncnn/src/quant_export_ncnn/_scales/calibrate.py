"""Run the float model in ncnn, and turn what its layers are given into scales."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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
from .._ncnn.graph import Array
from .._ncnn.layers import upper_limit
from .._ncnn.weighted import STATIC_INT8
from .._report.schema import ScalesFrom
from .source import ALWAYS_ZERO, Scales

_BATCH_VALUES, _BATCH_SAMPLES = 2**19, 32


@dataclass(frozen=True)
class Calibration:
    """The scale source that observes the samples with the observers of a `qconfig`."""

    qconfig: QConfig
    name: ClassVar[ScalesFrom] = "native"
    fits_samples = allows_search = True

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        graph, qconfig = conversion.model.graph, self.qconfig
        layers = [x for x in graph if x.type in STATIC_INT8 and start.is_open(x)]
        watches = {origin(graph, x.inputs[0]): _Watch(activation_observer(qconfig)) for x in layers}
        count = _watch(conversion, watches, peaks := Peaks(conversion.model), samples)
        found = each(conversion.net.engine, _Watch.scale, watches.values())
        scales, plan = dict(zip(watches, found, strict=True)), start
        for layer in layers:
            if (scale := scales[blob := origin(graph, layer.inputs[0])]) is None:
                plan = plan.with_float(ALWAYS_ZERO, layer.name)
                continue
            # A range beyond a clip would waste steps, and keep the clip from being dropped.
            scale = min(scale, (upper_limit(graph.producer[blob]) or math.inf) / INT8.qmax)
            unsigned = plan.has_unsigned_input(layer, qparams := symmetric(1 / scale))
            plan = plan.with_int8(layer, round_to_nearest(layer, qparams, unsigned, plan=plan))
        return Scales(plan=plan, conversion=conversion, samples=count, peaks=peaks)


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
    conversion: Conversion, watches: Mapping[str, _Watch], peaks: Peaks, samples: Iterable[Sample]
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
            elif blob in outputs:
                _require_finite(values)
        except NonFiniteError:
            raise _BadBlobError(sample, blob) from None

    try:
        observe(model, conversion.net, samples, [*watches, *outputs, *peaks.watched], see)
    except _BadBlobError as error:
        conversion.check.blame_non_finite(*error.args)
    return count
