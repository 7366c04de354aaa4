"""Turns an ONNX model into a float ncnn model, for one size of its inputs or for any."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..._data.conditions import first_unmet, simplify
from ..._data.decoder import Decoder
from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._model.float_model import FloatModel
from ..._model.origin import Origin
from ..._ncnn.caches import own_caches
from ..._ncnn.graph import Array, Layer, tidy
from ..._ncnn.layers import with_stated_sizes
from ..._ncnn.table import safe_names
from ..._ncnn.weighted import WEIGHTED
from ..._options import Options
from ..._targets.releases import OWN_CACHE, first_release
from .lower.builder import Forms
from .lower.lowering import Axes, Lowered, Lowering
from .lower.tensor import UnsupportedError
from .lower.walk import Obstacle, reads
from .obstacles import find_remedy
from .read.cutting import as_option
from .read.normalize import RANDOM
from .read.source import OnnxSource

_MOST_FIXED_VALUES = 16


class Converter:
    """Lowers one model.

    Attributes:
        fixed: By position, the inputs that choose a branch or a shape, and the value that they had.
    """

    def __init__(
        self, source: OnnxSource, options: Options | None = None, decoder: Decoder | None = None
    ) -> None:
        self.source, self.model, self._decoder = source, ir.load(source.copy), decoder
        self.fixed: dict[int, Array] = {}
        options, inputs = options or Options(), enumerate(source.signature.inputs)
        self._growing = {index: x.shape.index(None) for index, x in inputs if x.may_be_empty}
        # On ARM, one `SDPA` over many tokens is no less work than its parts.
        is_wanted = bool(self._growing) or options.target == "x86"
        self._forms = Forms(
            sdpa=is_wanted and options.has(first_release("SDPA")),
            own_caches=bool(decoder) and options.has(first_release("SDPA", OWN_CACHE)),
        )

    def lower(
        self, sample: Sample, samples: Sequence[Sample], dynamic: Sequence[Axes] = ()
    ) -> Lowering:
        """Lower all that can be, with the sizes of `sample` but for the `dynamic` axes.

        The walk lists the nodes that cannot be lowered. An input that has to be constant is taken
        as one if it is the same in all `samples`.
        """
        signature = self.source.signature
        axes = [spec.batch_axis for spec in signature.inputs]
        inputs = enumerate(self.model.graph.inputs)
        unused = [index for index, x in inputs if self.source.is_merged and not x.uses()]
        while True:
            try:
                found = Lowering(
                    *(self.model, sample.shapes, axes, self.fixed, signature.batch, dynamic),
                    growing=self._growing,
                    unused=unused,
                    forms=self._forms,
                )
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
            x.size <= _MOST_FIXED_VALUES
            and all(np.array_equal(x, sample.arrays[index]) for sample in samples)
            for index, x in found.items()
        )
        return found if all(are_settings) else {}

    def build(self, lowered: Lowered, param: Path) -> FloatModel:
        """The lowered model with the names of its nodes, and with its conditions in short."""
        # An `Input` tells later tools its shape, where that is fixed.
        stated = {x.blob for x in lowered.inputs if x.blob and not lowered.dynamic_axes[x.blob]}
        layers = [
            with_stated_sizes(x, lowered.shapes[x.name]) if x.name in stated else x
            for x in lowered.graph
        ]
        names = _layer_names(layers, lowered.owners)
        origins = {names[x.name]: self._origins(x, lowered) for x in layers if x.type in WEIGHTED}
        named = (replace(x, name=names.get(x.name, x.name)) for x in layers)
        graph = tidy(named, [port.blob for port in lowered.outputs])
        batched = {blob: (1, *shape) for blob, shape in lowered.shapes.items()}
        settings = (f"in{index}.tolist() == {x.tolist()}" for index, x in self.fixed.items())
        conditions = [*settings, *simplify(lowered.conditions, lowered.may_be_empty)]
        return FloatModel(
            *(graph, param, lowered.inputs, lowered.outputs, origins, batched, conditions),
            decoder=self._decoder,
        )

    def lower_whole(self, samples: Sequence[Sample], dynamic: Sequence[Axes]) -> Lowered:
        """The whole model, or an error that names a node which does not convert."""
        found = self.lower(samples[0], samples, dynamic)
        if obstacles := found.walk.obstacles:
            remedy = find_remedy(self.source, self.model.graph, found.walk)
            advice = remedy or "Export the model without it."
            if (node := obstacles[0].node).op_type in RANDOM:
                noise = as_option([node.outputs[0].name or ""], "--inputs")
                advice = f"With {noise}, they become an input that the application draws."
            raise QuantizeError(f"{self._refusal(obstacles[0])} {advice}")
        try:
            lowered = found.up_to(list(self.model.graph.outputs))
        except UnsupportedError as error:
            raise self._refusal(error) from None
        if self._forms.own_caches and not _keeps_all_caches(lowered):
            self._forms = self._forms._replace(own_caches=False)
            return self.lower_whole(samples, dynamic)
        return lowered

    def fixed_size_error(self, lowered: Lowered, sample: Sample) -> QuantizeError:
        """The error for a model whose conditions rule out this size, and all others tried."""
        node = lowered.conditions.get(first_unmet(lowered.conditions, sample.arrays) or "")
        why = "has a form in ncnn only for a fixed size"
        return self._refusal(Obstacle(node, why) if node else f"it {why}")

    def _refusal(self, why: object) -> QuantizeError:
        return QuantizeError(f"Cannot convert {self.source.title}: {why}.")

    def _origins(self, layer: Layer, lowered: Lowered) -> list[Origin]:
        node = lowered.owners[layer.name]
        name = node.name or node.op_type
        if not layer.arrays:  # A product that only moves values has none of the node's weights.
            return [Origin(name)]
        found = [origin for origin in self.source.origins if origin.node == name]
        return found or [Origin(name, output=node.outputs[0].name or "")]


def _keeps_all_caches(lowered: Lowered) -> bool:
    """Whether each cache passes through an `SDPA` alone, since no other layer can read it then."""
    caches = dict(own_caches(lowered.graph))
    reads = Counter(blob for layer in lowered.graph for blob in layer.data_inputs)
    return (
        caches.keys() == {port.blob for port in lowered.inputs if port.if_empty}
        and {port.blob for port in lowered.outputs}.issuperset(caches.values())
        and all((reads[past], reads[present]) == (1, 0) for past, present in caches.items())
    )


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
