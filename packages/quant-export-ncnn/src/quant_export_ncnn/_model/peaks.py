"""The greatest magnitude that each blob of the float model reaches."""

from collections.abc import Iterable

import numpy as np

from .._data.fitting import Sample
from .._ncnn.graph import MOVING, Array
from .conversion import Conversion
from .float_model import FloatModel
from .parallel import observe

INFINITE = 1e30  # From here on, a value stands for infinity, which fp16 has too.
_BELOW_ONE = {"Sigmoid", "TanH", "Softmax", "HardSigmoid"}
# They give nothing much greater than they take.
_NO_GREATER = MOVING | {"Concat", "ShuffleChannel", "PixelShuffle", "Reorg", "Tile", "Flip", "Noop"}
_NO_GREATER |= {"Pooling", "Interp", "ReLU", "Swish", "HardSwish", "GELU", "Mish"}


class Peaks:
    """Collects the peaks over samples.

    Attributes:
        watched: The blobs that it must be shown. The peaks of the others follow from theirs.
    """

    def __init__(self, model: FloatModel) -> None:
        self._graph, self._seen = model.graph, set[str]()
        indices = {port.blob for port in model.inputs if port.dtype != "float32"}
        skipped = {*_BELOW_ONE, *_NO_GREATER, "MemoryData"}
        blobs = (blob for x in model.graph if x.type not in skipped for blob in x.outputs)
        self.watched = dict.fromkeys((blob for blob in blobs if blob not in indices), 0.0)

    def see(self, sample: Sample, blob: str, values: Array) -> None:
        if blob in self.watched:
            self.watched[blob] = max(self.watched[blob], peak_of(values))
            self._seen.add(sample.name)

    def add(self, conversion: Conversion, samples: Iterable[Sample]) -> None:
        """Run those of the samples that it has not been shown."""
        new = (sample for sample in samples if sample.name not in self._seen)
        observe(conversion.model, conversion.net, new, self.watched, self.see)

    def by_blob(self) -> dict[str, float]:
        peaks: dict[str, float] = {}
        for layer in self._graph:
            if layer.type == "MemoryData":
                peak = max(map(peak_of, layer.arrays.values()), default=0)
            else:
                given = max((peaks[blob] for blob in layer.data_inputs), default=0)
                peak = 1 if layer.type in _BELOW_ONE else given
            peaks |= {blob: self.watched.get(blob, peak) for blob in layer.outputs}
        return peaks


def peak_of(values: Array) -> float:
    """The greatest finite magnitude."""
    if (peak := float(max(values.max(initial=0), -values.min(initial=0)))) < INFINITE:
        return peak
    sizes = np.abs(values)
    return float(sizes.max(where=sizes < INFINITE, initial=0))
