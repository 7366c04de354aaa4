"""Run the float model in ncnn, and turn what its layers are given into scales."""

import threading
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
import torch

from quant_observers import NonFiniteError, Observer, QConfig, Quantizer

from .._data.fitting import Sample
from .._float_model import FloatModel
from .._meter import one_torch_thread
from .._ncnn.weighted import STATIC_INT8
from .._runtime.client import Net
from .flow import origin


def only_observing(made: Observer) -> Observer:
    """A config may make quantizers, whose rounded output is of no use here."""
    if isinstance(made, Quantizer):
        made.enable_fake_quant(False)
    return made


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
    observers = {blob: only_observing(qconfig.activation()) for blob in sources.values()}
    locks = {blob: threading.Lock() for blob in observers}
    wanted, alive = model.graph.in_order([*observers, *model.output_blobs]), set()

    def observe(sample: Sample) -> None:
        blobs = model.trace(net, sample, wanted)
        for blob in wanted:
            if blob not in observers:
                if not np.isfinite(blobs[blob]).all():
                    model.blame_non_finite(net, sample, blob)
                continue
            try:
                with locks[blob]:  # Counts are integers, so the threads' order changes nothing.
                    observers[blob](torch.from_numpy(blobs[blob]))
            except NonFiniteError:
                model.blame_non_finite(net, sample, blob)
            if blob not in alive and blobs[blob].any():
                alive.add(blob)
        sample.remember({blob: blobs[blob] for blob in model.output_blobs})

    with one_torch_thread():
        deque(net.runtime.map(observe, samples), maxlen=0)
        steps = {blob: float(observers[blob].calculate_qparams()[0]) for blob in alive}
    return {name: steps[blob] for name, blob in sources.items() if blob in alive}
