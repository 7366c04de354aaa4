"""The float ncnn model, with what ties it to the model that it came from."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np

from .._data.decoder import Decoder
from .._data.fitting import Sample
from .._errors import QuantizeError, SampleError
from .._ncnn.files import write_graph
from .._ncnn.graph import Array, Graph, Layer, with_blobs_renamed
from .._ncnn.layers import constant_sizes
from .._ncnn.ports import Port, make_feed
from .._ncnn.schema import Sizes
from .._options import Options
from .._passes.context import Context
from .._passes.order import run_passes
from .._passes.rows import in_fast_forms
from .._runtime.engine import Feed, Net, WorkerPool
from .._targets.target import TARGETS
from .origin import Origin


@dataclass(frozen=True)
class FloatModel:
    graph: Graph
    param: Path
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    origins: Mapping[str, Sequence[Origin]]  # For every weighted layer, by name.
    shapes: Mapping[str, Sizes] = field(default_factory=dict)  # Of each blob, on the first sample.
    conditions: Sequence[str] = ()  # On the inputs, outside of which it is wrong.
    # Layers that turn the outputs into a list of boxes. They ship, and nothing else runs them.
    box_layers: Sequence[Layer] = ()
    decoder: Decoder | None = None

    @property
    def weighted(self) -> list[Layer]:
        return [layer for layer in self.graph if layer.name in self.origins]

    @property
    def output_blobs(self) -> list[str]:
        return self.graph.in_order(port.blob for port in self.outputs)

    @cached_property
    def side_blobs(self) -> set[str]:
        """A decoder's outputs that are no result."""
        names, side = (
            (self.decoder.outputs, self.decoder.side_outputs) if self.decoder else ((), ())
        )
        return {port.blob for port, name in zip(self.outputs, names, strict=False) if name in side}

    def load(self, engine: WorkerPool) -> Net:
        return engine.load_ncnn(self.param, "the float model", exact=True)

    def load_variant(
        self, engine: WorkerPool, graph: Graph, title: str, exact: bool = False
    ) -> Net:
        """Load a rewritten graph. Its files last until the next variant with this title."""
        param = self.param.with_name(f"{title.replace(' ', '-')}.param")
        return engine.load_ncnn(write_graph(in_fast_forms(graph), param), title, exact=exact)

    def feed(self, sample: Sample) -> Feed:
        return make_feed(self.inputs, sample.arrays)

    def run(self, net: Net, sample: Sample, dirty: bool = False) -> dict[str, Array]:
        """The outputs, by blob, of any variant of the model."""
        return net.run(self.feed(sample), self.output_blobs, sample.name, dirty)

    def states(self, net: Net, sample: Sample, needs: Sequence[Collection[str]]) -> Iterator[Feed]:
        """The blobs of each of `needs` in turn. One run gives all, and holds few at a time."""
        last_use = {blob: index for index, blobs in enumerate(needs) for blob in blobs}
        feed, held = self.feed(sample), dict[str, Array]()
        walk = net.walk(feed, self.graph.in_order(last_use.keys() - feed.keys()), sample.name)
        held.update(feed)
        for index, blobs in enumerate(needs):
            while not held.keys() >= set(blobs):
                held.update([next(walk)])
            yield {blob: held[blob] for blob in blobs}
            held = {blob: x for blob, x in held.items() if last_use.get(blob, 0) > index}

    def measured(self, net: Net, sample: Sample) -> "FloatModel":
        """The model with its `shapes`."""
        made = [
            blob for x in self.graph if x.type not in ("Split", "MemoryData") for blob in x.outputs
        ]
        walk = net.walk(self.feed(sample), made, sample.name, lend=True)
        shapes = {blob: x.shape for blob, x in walk}
        for layer in self.graph:
            if layer.type == "Split":
                shapes |= dict.fromkeys(layer.outputs, shapes[layer.inputs[0]])
            elif layer.type == "MemoryData":
                shapes[layer.outputs[0]] = (1, *constant_sizes(layer))
        return replace(self, shapes=shapes)

    @property
    def live_bytes(self) -> int:
        """The size of the blobs that are alive at once, where the model is widest."""
        live, most, sizes = 0, 0, dict[str, int]()
        for layer in (x for x in self.graph if x.type != "MemoryData"):
            sizes |= {blob: 4 * math.prod(self.shapes[blob]) for blob in layer.outputs}
            live += sum(sizes[x] for x in layer.outputs) - sum(
                sizes.get(x, 0) for x in layer.inputs
            )
            most = max(most, live)
        return most

    def run_alone(self, net: Net, layer: Layer, blobs: Feed, sample: Sample) -> list[Array]:
        """The layer's outputs from these `blobs`, in any variant that has its blobs."""
        feed, where = {x: blobs[x] for x in layer.inputs}, f"{sample.name}, {self.describe(layer)}"
        return list(net.run(feed, layer.outputs, where).values())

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
        if (origins := self.origins.get(layer.name)) and origins[0].node != layer.name:
            return f"{origins[0].node!r} ({layer.type} {layer.name})"
        return f"{layer.name!r} ({layer.type})"

    def blame_non_finite(self, net: Net, sample: Sample, seen_at: str) -> NoReturn:
        """Follow NaN or infinity back from the blob `seen_at` to the layer that made it."""
        producer = self.graph.producer
        computed = [blob for blob, layer in producer.items() if layer.type != "Input"]
        walk = net.walk(self.feed(sample), computed, sample.name)
        bad = [blob for blob, values in walk if not np.isfinite(values).all()]
        where = f"The output {seen_at} of the given model has"
        if bad:
            layer = producer[seen_at if seen_at in bad else bad[0]]
            while earlier := [blob for blob in layer.inputs if blob in bad]:
                layer = producer[earlier[0]]
            before = layer
            while before.inputs and before.name not in self.origins:
                before = producer[before.inputs[0]]
            after = f", after {self.describe(before)}," if before is not layer else ""
            where = f"The layer {self.describe(layer)}{after} gives"
        raise SampleError(
            f"{where} NaN or infinity on {sample.name}, before any quantization. "
            "Check that sample and the preprocessing, or repair the model."
        )


def require_known_types(engine: WorkerPool, graph: Graph, complaint: str) -> None:
    if missing := engine.missing_types(layer.type for layer in graph):
        raise QuantizeError(
            f"{complaint}: {', '.join(missing)}. Export it without them, and compute them in the "
            "application."
        )


def optimize(
    model: FloatModel,
    options: Options,
    dynamic_axes: Mapping[str, Collection[int]],
    must_be_int8: Collection[str] = (),
) -> FloatModel:
    """Run the float passes on a model that has its `shapes`, and write it to its `param`."""
    context = Context(
        outputs=model.output_blobs,
        shapes=model.shapes,
        dynamic_axes=dynamic_axes,
        must_be_int8=must_be_int8,
        is_stepwise=any(port.if_empty for port in model.inputs),
        target=TARGETS[options.target],
        has_release=options.has,
    )
    model = _with_cross_caches(replace(model, graph=run_passes(model.graph, context)))
    write_graph(in_fast_forms(graph := model.graph), model.param)
    # A pass may merge layers with weights, and the one that is left keeps its name.
    origins = {x.name: model.origins[x.name] for x in graph if x.name in model.origins}
    return replace(model, origins=origins)


def _with_cross_caches(model: FloatModel) -> FloatModel:
    """Name the blobs that take a decoder's caches of the encoder's output.

    ncnn computes no blob that it is fed, so only the first step runs the layers before them.
    """
    if not (decoder := model.decoder):
        return model
    inputs, names = list(model.inputs), {}
    for index, name in decoder.cross.items():
        port = model.outputs[decoder.outputs.index(name)]
        if (split := model.graph.producer[port.blob]).type == "Split":
            read = [blob for blob in split.outputs if blob != port.blob]
            # A `Split` would pack the channels again at each step.
            names[read[0] if len(read) == 1 else split.inputs[0]] = blob = f"in{index}"
            inputs[index] = replace(port, blob=blob, if_empty="computed")
    return replace(model, graph=with_blobs_renamed(model.graph, names), inputs=inputs)
