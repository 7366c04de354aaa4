"""The float ncnn model, with what ties it to the ONNX model that it came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from ._data.fitting import Sample
from ._errors import QuantizeError
from ._interface import Port, make_feed
from ._ncnn.graph import Array, Graph, Layer
from ._onnx.origins import Origin
from ._runtime.client import Feed, Net, Runtime


@dataclass(frozen=True)
class FloatModel:
    graph: Graph
    param: Path
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    origins: Mapping[str, Sequence[Origin]]  # For every weighted layer, by name.

    @property
    def output_blobs(self) -> list[str]:
        return self.graph.in_order(port.blob for port in self.outputs)

    def load(self, runtime: Runtime) -> Net:
        return runtime.load_ncnn(self.param, "the float model", exact=True)

    def feed(self, sample: Sample) -> Feed:
        return make_feed(self.inputs, sample.arrays)

    def trace(self, net: Net, sample: Sample, blobs: Iterable[str]) -> dict[str, Array]:
        """The values of any blobs, by name."""
        feed = self.feed(sample)
        wanted = self.graph.in_order(blob for blob in blobs if blob not in feed)
        return {**feed, **net.run(feed, wanted, sample.name)}

    def cut(self, layer: Layer, after: bool = False) -> list[str]:
        """The blobs from which the model can run on, starting at this layer or `after` it."""
        start = after + next(i for i, x in enumerate(self.graph) if x.name == layer.name)
        needed = {blob for x in self.graph.layers[start:] for blob in x.inputs}
        needed.update(port.blob for port in self.outputs)
        made = (x for x in self.graph.layers[:start] if x.type != "MemoryData")
        inputs = (x for x in self.graph.layers[start:] if x.type == "Input")
        return [blob for x in (*made, *inputs) for blob in x.outputs if blob in needed]

    def describe(self, layer: Layer) -> str:
        """The layer by the names that the user can find."""
        if origins := self.origins.get(layer.name):
            return f"{origins[0].node!r} ({layer.type} {layer.name})"
        return f"{layer.name!r} ({layer.type})"

    def blame_non_finite(self, net: Net, sample: Sample, seen_at: str) -> NoReturn:
        """Follow NaN or infinity back from the blob `seen_at` to the layer that made it."""
        producer = self.graph.producer
        computed = [blob for blob, layer in producer.items() if layer.type != "Input"]
        blobs = net.run(self.feed(sample), computed, sample.name)
        bad = [blob for blob in computed if not np.isfinite(blobs[blob]).all()]
        where = f"The output {seen_at} of the ONNX model has"
        if bad:
            layer = producer[seen_at if seen_at in bad else bad[0]]
            while earlier := [blob for blob in layer.inputs if blob in bad]:
                layer = producer[earlier[0]]
            before = layer
            while before.inputs and before.name not in self.origins:
                before = producer[before.inputs[0]]
            after = f", after {self.describe(before)}," if before is not layer else ""
            where = f"The layer {self.describe(layer)}{after} gives"
        raise QuantizeError(
            f"{where} NaN or infinity on {sample.name}, before any quantization. "
            "Check that sample and the preprocessing, or repair the model."
        )
