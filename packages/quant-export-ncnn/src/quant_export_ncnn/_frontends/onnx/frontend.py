"""From the user's ONNX model to a float ncnn model that is proven to compute the same."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..._data.fitting import Sample
from ..._errors import QuantizeError, SampleError
from ..._model.conversion import Conversion, Reference, checked
from ..._model.float_model import FloatModel
from ..._ncnn.graph import Graph
from ..._ncnn.layers import with_stated_sizes
from ..._ncnn.ports import Input, Port, Shape, common_shape, format_shapes
from ..._runtime.engine import Engine
from ..._support.events import Events
from ..frontend import Run
from ..ultralytics import Card
from . import pnnx
from .cache import CacheEntry
from .read.session import Session
from .read.source import Source
from .sizes import other_sizes
from .translation import Translation

if TYPE_CHECKING:
    from .direct import Direct

# With one of these, waiting for pnnx to fail would be all that came of it.
_BEYOND_PNNX = {"IsNaN", "TopK", "NonMaxSuppression", "NonZero"}


@dataclass(frozen=True)
class OnnxFrontend:
    engine: Engine
    onnx: Source

    @property
    def title(self) -> str:
        return self.onnx.title

    @property
    def inputs(self) -> Sequence[Input]:
        return self.onnx.signature.inputs

    @property
    def files(self) -> Sequence[Path]:
        return self.onnx.files

    @property
    def card(self) -> Card | None:
        return self.onnx.card

    def convert(self, samples: Sequence[Sample], param: Path, events: Events) -> Conversion:
        source = self.onnx
        # A Q/DQ file has no float form but the one that we make of it.
        session = Session(self.engine, source, as_given=source.qdq is None)
        return convert_onnx(self.engine, source, session, session.reference, samples, param, events)

    def simulation(self) -> Run | None:
        return Session(self.engine, self.onnx, as_given=True).run if self.onnx.qdq else None


def convert_onnx(
    engine: Engine,
    source: Source,
    session: Session,
    reference: Reference,
    samples: Sequence[Sample],
    param: Path,
    events: Events,
) -> Conversion:
    """Write `param` and its .bin, checked on `samples`, and at other sizes if the model has any."""
    signature, converter = source.signature, _Converter(engine, source, reference, param, events)
    failure = None
    if signature.free_axes and not signature.frozen:
        session.run(samples[0])
        if resized := other_sizes(samples[0], signature.free_axes, session.accepts):
            try:
                return converter.convert(samples, resized)
            except QuantizeError as error:
                failure = error
                engine.clear()
    # After a failure, this shows whether the dynamic axes were its cause.
    conversion = converter.convert([x for x in samples if x.shapes == samples[0].shapes], [])
    sizes = {
        spec.name: shape for spec, shape in zip(signature.inputs, samples[0].shapes, strict=True)
    }
    if failure and not signature.pinned:
        pins = " ".join(
            f"--shape {shlex.quote(f'{name}=' + ','.join(map(str, shape)))}"
            for name, shape in sizes.items()
            if shape
        )
        raise QuantizeError(f"{failure} It does convert for one size: to accept that, add {pins}.")
    if signature.free_axes:
        why = "ncnn cannot keep them so" if failure else "the model ran at no other size tried"
        why = "the ncnn of --min-ncnn cannot keep them so" if signature.frozen else why
        events.warn(
            f"The ONNX inputs are dynamic, but {why}. The ncnn model is right only for "
            f"{format_shapes(sizes.values())}."
        )
    return conversion


@dataclass(frozen=True)
class _Converter:
    """pnnx goes first, since tables and scripts that users keep hold its names for the layers."""

    engine: Engine
    source: Source
    reference: Reference
    param: Path
    events: Events

    def convert(self, samples: Sequence[Sample], resized: Sequence[Sample]) -> Conversion:
        """For the size of the first sample, or given `resized` copies of it, for any size."""
        examples, source, every = [samples[0], *resized[:1]], self.source, [*samples, *resized]
        shapes = list(map(common_shape, examples[0].shapes, examples[-1].shapes))
        feeds = list(map(source.feed, examples)) if source.signature.free_axes else []
        entry = CacheEntry(source, every)
        if (made := entry.read()) and (conversion := self._tried(made, shapes, every)):
            return conversion
        made = None if source.kinds & _BEYOND_PNNX else pnnx.convert(source, feeds)
        if not made or not (conversion := self._tried(made, shapes, every)):
            from .direct import Direct  # It takes long to import, and most models do without.

            direct = Direct(source)
            made = direct.convert(samples, resized[-1] if resized else None)
            advised = replace(self.reference, advice=partial(self._locate, direct))
            conversion = self._checked(made, self.reference if resized else advised, shapes, every)
        entry.write(made)
        return conversion

    def _tried(
        self, made: Translation, shapes: Sequence[Shape], samples: Sequence[Sample]
    ) -> Conversion | None:
        if self.engine.missing_types(layer.type for layer in made.graph):
            return None
        try:
            return self._checked(made, self.reference, shapes, samples)
        except SampleError:
            raise
        except QuantizeError:
            self.engine.clear()
            return None

    def _locate(self, direct: "Direct", sample: Sample) -> str:
        from .diagnosis import first_difference

        if not (found := first_difference(self.engine, direct, sample)):
            return "No tensor before it differs by itself."
        node, names = found[0], self.source.real_names
        return (
            f"The first tensor that differs is {names[node.outputs[0].name or '']!r}, at "
            f"{found[1]:.1f} dB, from the {node.op_type} node {names[node.name or '']!r}."
        )

    def _checked(
        self,
        made: Translation,
        reference: Reference,
        shapes: Sequence[Shape],
        samples: Sequence[Sample],
    ) -> Conversion:
        sizes = {x.blob: _stated(x, shape) for x, shape in zip(made.inputs, shapes, strict=True)}
        graph = Graph(
            with_stated_sizes(x, sizes.get(x.outputs[0], ())) if x.type == "Input" else x
            for x in made.graph
        )
        asked = self.source.qdq.nodes if self.source.qdq else {}
        needed = [k for k, found in made.origins.items() if any(x.output in asked for x in found)]
        model = FloatModel(graph, self.param, made.inputs, made.outputs, made.origins)
        fixed = {i: (self.source.signature.inputs[i].name, x) for i, x in made.fixed.items()}
        reference = replace(reference, fixed=fixed)
        conversion = checked(self.engine, model, reference, shapes, samples, needed=needed)
        for name, value in fixed.values():
            self.events.warn(
                f"The input {name!r} chooses a branch or a shape, so the ncnn model is right only "
                f"for {name}={value.tolist()}, as in the data. It does not read that input."
            )
        return conversion


def _stated(port: Port, shape: Shape) -> list[int]:
    """The sizes with which an `Input` tells later tools its fixed shape."""
    sizes = [size or 0 for axis, size in enumerate(shape) if axis != port.batch_axis]
    return sizes if all(sizes) else []
