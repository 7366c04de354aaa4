"""Run the float model in ncnn, and turn what its layers are given into scales."""

import threading
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
import torch

from quant_observers import NonFiniteError, Observer, QConfig, Quantizer

from .._data.fitting import Sample
from .._int8.flow import origin
from .._model.float_model import FloatModel
from .._model.sqnr import one_torch_thread
from .._ncnn.graph import Array
from .._ncnn.weighted import STATIC_INT8
from .._runtime.engine import Feed, Net

_BATCH_VALUES, _BATCH_SAMPLES = 2**19, 32


def only_observing(made: Observer) -> Observer:
    """A config may make quantizers, whose rounded output is of no use here."""
    if isinstance(made, Quantizer):
        made.enable_fake_quant(False)
    return made


class _Watch:
    """One blob's observer. Counts are integers, so the threads' order changes nothing."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.is_alive = only_observing(observer), False
        self._lock = threading.Lock()
        self._waiting: list[Array] = []

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def add(self, values: Array) -> None:
        """Small blobs wait for more, since a call costs as much as 100,000 values do."""
        with self._lock:
            self.is_alive = self.is_alive or bool(values.any())
            if values.size >= _BATCH_VALUES // 2:
                self.observer(torch.from_numpy(values))
                return
            if not np.isfinite(values).all():  # Now, while the sample is known.
                raise NonFiniteError
            self._waiting.append(values.flatten())
            if (
                sum(map(len, self._waiting)) >= _BATCH_VALUES
                or len(self._waiting) >= _BATCH_SAMPLES
            ):
                self._flush()

    def step(self) -> float:
        self._flush()
        return float(self.observer.calculate_qparams()[0])

    def _flush(self) -> None:
        if self._waiting:
            self.observer(torch.from_numpy(np.concatenate(self._waiting)))
            self._waiting.clear()


def calibrate(
    model: FloatModel,
    net: Net,
    floats: Collection[str],
    samples: Iterable[Sample],
    qconfig: QConfig,
) -> dict[str, float]:
    """The size of one input step for each layer but the `floats`, unless that was always zero."""
    layers = [x for x in model.graph if x.type in STATIC_INT8 and x.name not in floats]
    sources = {layer.name: origin(model.graph, layer.inputs[0]) for layer in layers}
    watches = {blob: _Watch(qconfig.activation()) for blob in sources.values()}
    wanted = model.graph.in_order([*watches, *model.output_blobs])

    def record(blobs: Feed) -> str | None:
        """Returns the first blob that is not finite."""
        bad = {x for x in blobs if x not in watches and not np.isfinite(blobs[x]).all()}
        left = [blob for blob in blobs if blob in watches]
        while left:
            # Threads that kept to one order would queue behind each other.
            left.remove(blob := next((x for x in left if not watches[x].is_busy), left[0]))
            try:
                watches[blob].add(blobs[blob])
            except NonFiniteError:
                bad.add(blob)
        return next((blob for blob in blobs if blob in bad), None)

    def observe(sample: Sample) -> None:
        with net.lending(model.feed(sample), wanted, sample.name) as blobs:
            bad = record(blobs)
            sample.remember({blob: blobs[blob] for blob in model.output_blobs})
        if bad is not None:
            model.blame_non_finite(net, sample, bad)

    with one_torch_thread():
        deque(net.runtime.map(observe, samples), maxlen=0)
        steps = {blob: watch.step() for blob, watch in watches.items() if watch.is_alive}
    return {name: steps[blob] for name, blob in sources.items() if blob in steps}
