"""Turns an ONNX model into a float ncnn model, for one size of its inputs or for any."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._model.float_model import FloatModel
from ..._model.origin import Origin
from ..._ncnn.graph import Array, Layer, tidy
from ..._ncnn.layers import with_stated_sizes
from ..._ncnn.table import safe_names
from ..._ncnn.weighted import WEIGHTED
from .lower.any_size import FixedSizeError, for_any_size
from .lower.lowering import Lowered, Lowering
from .lower.tensor import UnsupportedError
from .lower.walk import Obstacle, reads
from .obstacles import find_remedy
from .read.source import OnnxSource

_MOST_FIXED_VALUES = 16


class Converter:
    """Lowers one model, as often as its sizes call for.

    Attributes:
        fixed: By position, the inputs that choose a branch or a shape, and the value that they had.
    """

    def __init__(self, source: OnnxSource) -> None:
        self.source, self.model = source, ir.load(source.copy)
        self.fixed: dict[int, Array] = {}

    def lower(self, sample: Sample, samples: Sequence[Sample]) -> Lowering:
        """Lower all that can be, at the size of `sample`. The walk lists the nodes that cannot.

        An input that has to be constant is taken as one if it is the same in all `samples`.
        """
        signature = self.source.signature
        axes = [spec.batch_axis for spec in signature.inputs]
        while True:
            try:
                found = Lowering(self.model, sample.shapes, axes, self.fixed, signature.batch)
            except UnsupportedError as error:
                raise self._refusal(error) from None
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
            if value in needed and index not in self.fixed
        }
        are_settings = (
            x.dtype.kind != "f"
            and x.size <= _MOST_FIXED_VALUES
            and all(np.array_equal(x, sample.arrays[index]) for sample in samples)
            for index, x in found.items()
        )
        return found if all(are_settings) else {}

    def convert(self, samples: Sequence[Sample], resized: Sample | None, param: Path) -> FloatModel:
        """The model for the size of the first sample; or given a `resized` copy of it, for any."""
        first = self._lower_whole(samples[0], samples)
        layers, shapes = list(first.sized.graph), first.sized.shapes
        other = self._lower_whole(resized, samples).sized if resized else first.sized
        if resized:
            tables = [x.const_value for x in self.model.graph.initializers.values()]
            arrays = [x.numpy() for x in tables if x is not None and x.dtype == ir.DataType.FLOAT]
            try:
                layers = for_any_size(first.sized, other, arrays)
            except FixedSizeError as error:
                why = "has a form in ncnn only for a fixed size"
                node = first.owners.get(error.args[0].name)
                raise self._refusal(Obstacle(node, why) if node else f"it {why}") from None
        # An `Input` tells later tools its shape, where that is fixed.
        stated = {x.blob for x in first.inputs if shapes[x.blob] == other.shapes[x.blob]}
        layers = [with_stated_sizes(x, shapes[x.name]) if x.name in stated else x for x in layers]
        names = _layer_names(layers, first.owners)
        origins = {names[x.name]: self._origins(x, first) for x in layers if x.type in WEIGHTED}
        named = (replace(x, name=names.get(x.name, x.name)) for x in layers)
        graph = tidy(named, [port.blob for port in first.outputs])
        batched = {blob: (1, *shape) for blob, shape in shapes.items()}
        return FloatModel(graph, param, first.inputs, first.outputs, origins, shapes=batched)

    def _lower_whole(self, sample: Sample, samples: Sequence[Sample]) -> Lowered:
        found = self.lower(sample, samples)
        if obstacles := found.walk.obstacles:
            remedy = find_remedy(self.source, self.model.graph, found.walk)
            advice = remedy or "Export the model without it."
            raise QuantizeError(f"{self._refusal(obstacles[0])} {advice}")
        try:
            return found.up_to(list(self.model.graph.outputs))
        except UnsupportedError as error:
            raise self._refusal(error) from None

    def _refusal(self, why: object) -> QuantizeError:
        return QuantizeError(f"Cannot convert {self.source.title}: {why}.")

    def _origins(self, layer: Layer, lowered: Lowered) -> list[Origin]:
        node = lowered.owners[layer.name]
        name = node.name or node.op_type
        if not layer.arrays:  # A product that only moves values has none of the node's weights.
            return [Origin(name)]
        found = [origin for origin in self.source.origins if origin.node == name]
        return found or [Origin(name, output=node.outputs[0].name or "")]


def _layer_names(layers: Sequence[Layer], owners: Mapping[str, ir.Node]) -> dict[str, str]:
    """New names by the builder's. A node's main layer gets the node's, and its others a suffix."""
    by_node: dict[ir.Node, list[Layer]] = {}
    for layer in (x for x in layers if x.name in owners):
        by_node.setdefault(owners[layer.name], []).append(layer)
    inputs = [layer.name for layer in layers if layer.type == "Input"]
    plain = str.maketrans("+=", "__")
    wanted = [(node.name or node.op_type).translate(plain) for node in by_node]
    names = {}
    for name, own in zip(safe_names(inputs + wanted)[len(inputs) :], by_node.values(), strict=True):
        weighted = [layer for layer in own if layer.type in WEIGHTED]
        computing = [layer for layer in own if layer.type not in ("MemoryData", "Reshape")]
        main = weighted[0] if weighted else (computing or own)[-1]
        counts: Counter[str] = Counter()
        for layer in own:
            counts[layer.type] += 1
            names[layer.name] = f"{name}+{layer.type}{counts[layer.type]}"
        names[main.name] = name
    return names
