"""Convert the model by our own rules, for one size or for any."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._model.origin import Origin
from ..._ncnn.graph import Array, Graph, tidy
from ..._ncnn.weighted import WEIGHTED
from .lower.any_size import FixedSizeError, for_any_size
from .lower.result import Legalized, Legalizer
from .lower.tensor import UnsupportedError
from .lower.walk import Obstacle, reads
from .obstacles import describe, find_remedy
from .read.source import Source
from .translation import Translation

_MOST_FIXED_VALUES = 16


class Direct:
    """Attributes:
    fixed: By position, the inputs that choose a branch or a shape, and the value that they had.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.model = source, ir.load(source.copy)
        self.fixed: dict[int, Array] = {}

    def legalizer(self, shapes: Sequence[Sequence[int]], samples: Sequence[Sample]) -> Legalizer:
        """It may have met obstacles."""
        signature = self.source.signature
        axes = [spec.batch_axis for spec in signature.inputs]
        while True:
            try:
                found = Legalizer(self.model, shapes, axes, self.fixed, signature.batch)
            except UnsupportedError as error:
                raise self._refusal(str(error)) from None
            settings = (self._settings(x, samples) for x in found.walk.obstacles)
            if not (new := {index: x for some in settings for index, x in some.items()}):
                return found
            self.fixed |= new

    def _settings(self, obstacle: Obstacle, samples: Sequence[Sample]) -> Mapping[int, Array]:
        """The inputs behind a value that must be constant, if they are like a sample rate."""
        needed = {obstacle.needs}
        for node in reversed(list(self.model.graph.all_nodes())):
            if not needed.isdisjoint(node.outputs) and node.op_type not in ("Shape", "Size"):
                needed.update(reads(node))
        found = {
            index: samples[0].arrays[index]
            for index, value in enumerate(self.model.graph.inputs)
            if samples and value in needed and index not in self.fixed
        }
        are_settings = (
            x.dtype.kind != "f"
            and x.size <= _MOST_FIXED_VALUES
            and all(np.array_equal(x, sample.arrays[index]) for sample in samples)
            for index, x in found.items()
        )
        return found if all(are_settings) else {}

    def convert(self, samples: Sequence[Sample], resized: Sample | None) -> Translation:
        """For the size of the first sample, or given a `resized` copy of it, for any size."""
        first = self._whole(samples[0], samples)
        layers = list(first.sized.graph)
        if resized:
            tables = [x.const_value for x in self.model.graph.initializers.values()]
            arrays = [x.numpy() for x in tables if x is not None and x.dtype == ir.DataType.FLOAT]
            try:
                layers = for_any_size(first.sized, self._whole(resized, samples).sized, arrays)
            except FixedSizeError as error:
                node = first.owners.get(error.args[0].name)
                why = "has a form in ncnn only for a fixed size"
                what = (
                    describe(self.source, Obstacle(node, why))
                    if isinstance(node, ir.Node)
                    else f"it {why}"
                )
                raise self._refusal(what) from None
        graph = tidy(layers, [port.blob for port in first.outputs])
        return Translation(
            graph, first.inputs, first.outputs, self._origins(graph, first), self.fixed
        )

    def _whole(self, sample: Sample, samples: Sequence[Sample]) -> Legalized:
        found = self.legalizer(sample.shapes, samples)
        if obstacles := found.walk.obstacles:
            remedy = find_remedy(self.source, self.model.graph, found.walk)
            advice = str(remedy or "Export the model without it.")
            raise QuantizeError(f"{self._refusal(describe(self.source, obstacles[0]))} {advice}")
        try:
            return found.up_to(list(self.model.graph.outputs))
        except UnsupportedError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, why: str) -> QuantizeError:
        return QuantizeError(
            f"Cannot convert {self.source.title}: {self.source.restore_names(why)}."
        )

    def _origins(self, graph: Graph, made: Legalized) -> dict[str, list[Origin]]:
        by_output: dict[str, list[Origin]] = {}
        for origin in self.source.origins:
            by_output.setdefault(origin.output, []).append(origin)
        origins = {}
        for layer in (x for x in graph if x.type in WEIGHTED):
            node = made.owners[layer.name]
            assert isinstance(node, ir.Node)
            output = self.source.real_names.get(node.outputs[0].name or "", "")
            own = Origin(self.source.restore_names(node.name or node.op_type), output=output)
            # A product that only moves values has none of the node's weights.
            found = by_output.get(output, [own])
            origins[layer.name] = found if layer.arrays else [replace(own, output="")]
        return origins
