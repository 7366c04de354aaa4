"""The judge of a job's model, and pictures of what it finds."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import Preprocess
from .._frontends.metadata import Metadata
from .._inputs.sources import Sources
from .._measure.judge import Judge, float_outputs
from .._model.conversion import Conversion
from .._model.kinds import vector_kind
from .._model.parts import Parts
from .._ncnn.files import write_graph
from .._ncnn.graph import Array, Graph, new_layer
from .._options import TaskOptions
from .._runtime.engine import Feed, Net
from .._tasks.assuming import Evidence
from .._tasks.decoders import UserDecoder
from .._tasks.drawing import side_by_side
from .._tasks.recognize import Recognized, Results, recognize
from .._tasks.results import drawn_results


@dataclass(frozen=True, kw_only=True)
class Material:
    """The samples and facts that a judge is made from.

    Attributes:
        samples: The first few show the task.
        kept: Further ones, which it may run the float model on.
        photos: Reads photos that have labels.
        states: The names of the outputs that are no result.
    """

    samples: Sequence[Sample]
    kept: Sequence[Sample]
    photos: Callable[[Sequence[Path]], Iterable[Sample]]
    options: TaskOptions
    metadata: Metadata | None
    sources: Sources
    states: Collection[str] = ()


@dataclass(frozen=True)
class _FloatResults:
    conversion: Conversion
    material: Material

    def on_kept(self) -> Results:
        return self._on(self.material.kept)

    def on_photos(self, paths: Sequence[Path]) -> Results:
        return self._on(self.material.photos(paths))

    def _on(self, samples: Iterable[Sample]) -> Results:
        conversion, net = self.conversion, self.conversion.net
        return net.engine.map(
            lambda x: (x, conversion.named(conversion.model.run(net, x))), samples
        )


def make_judge(conversion: Conversion, material: Material) -> tuple[Judge, Recognized | None]:
    model, shapes = conversion.model, conversion.check.output_shapes
    samples, seen = zip(*float_outputs(conversion, material.samples), strict=True)
    named = [conversion.named(outputs) for outputs in seen]
    vectors = {
        name: vector_kind(model.graph, port.blob, name)
        for name, port in zip(named[0], model.outputs, strict=False)
        if None not in shapes[port.blob] and named[0][name].squeeze().ndim == 1
        if name not in material.states
    }
    evidence = Evidence(
        inputs=conversion.check.reference.inputs,
        samples=samples,
        seen=[{k: x for k, x in outputs.items() if k not in material.states} for outputs in named],
        vectors=vectors,
        metadata=material.metadata,
        names=material.sources.names,
        logits=model.decoder.logits if model.decoder else None,
        own_decoder=_own_decoder(conversion) if model.box_layers else None,
    )
    floats = _FloatResults(conversion, material)
    found = recognize(material.options, evidence, material.sources.labels, floats)
    parts = Parts(model, conversion.net, samples[0], seen)
    return Judge(conversion, parts, found.task if found else None), found


def _own_decoder(conversion: Conversion) -> UserDecoder:
    """A decoder that runs the model's own detection layers in ncnn."""
    model, layers = conversion.model, conversion.model.box_layers
    given, made = (
        [blob for x in layers for blob in getattr(x, side)] for side in ("inputs", "outputs")
    )
    graph = Graph([*(new_layer("Input", f"from+{blob}", (), (blob,)) for blob in given), *layers])
    param = write_graph(graph, model.param.with_name("boxes.param"))
    net = conversion.net.engine.load_ncnn(param, "the detection layers", exact=True, boxes=made)

    def decode(outputs: Feed) -> Array:
        found = net.run({blob: outputs[blob] for blob in given}, made, "a sample")
        rows = np.concatenate([x[0] for x in found.values()])
        return np.column_stack([rows[:, 2:], rows[:, 1], np.maximum(rows[:, 0] - 1, 0)])

    return UserDecoder(decode, is_final=True)


def pictures(
    judge: Judge, int8: Net, samples: Sequence[Sample], recipe: Preprocess | None
) -> list[tuple[str, Image.Image]]:
    """Each sample's name, and its float and int8 results side by side."""
    conversion, drawn = judge.conversion, []
    for sample in samples if judge.task else ():
        results = [
            conversion.named(conversion.model.run(x, sample)) for x in (conversion.net, int8)
        ]
        if judge.task and (row := drawn_results(judge.task, sample, recipe, results)):
            drawn.append((sample.name, side_by_side([row])))
    return drawn
