"""Run the float model in ncnn, and turn what its layers are given into scales."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from quant_observers import NonFiniteError, Observer, QConfig, Quantizer

from .._data.fitting import Sample
from .._float_model import FloatModel
from .._ncnn.graph import Layer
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
    layers: Sequence[Layer],
    samples: Iterable[Sample],
    qconfig: QConfig,
) -> dict[str, float]:
    """The size of one input step for each layer, by name, unless its input was always zero."""
    sources = {layer.name: origin(model.graph, layer.inputs[0]) for layer in layers}
    observers = {blob: only_observing(qconfig.activation()) for blob in sources.values()}
    alive = set()
    jobs = ((sample, model.feed(sample), sample.name) for sample in samples)
    for sample, blobs in net.stream(jobs, model.graph.in_order([*observers, *model.output_blobs])):
        for blob, values in blobs.items():
            if blob not in observers:
                if not np.isfinite(values).all():
                    model.blame_non_finite(net, sample, blob)
                continue
            try:
                observers[blob](torch.from_numpy(values))
            except NonFiniteError:
                model.blame_non_finite(net, sample, blob)
            if blob not in alive and values.any():
                alive.add(blob)
    steps = {blob: float(observers[blob].calculate_qparams()[0]) for blob in alive}
    return {name: steps[blob] for name, blob in sources.items() if blob in alive}
