"""From the user's ONNX model to a float ncnn model that is proven to compute the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._model.conversion import Conversion, Reference, checked
from ..._model.float_model import FloatModel, require_known_types, streamlined
from ..._ncnn.graph import Graph, readers
from ..._ncnn.layers import with_stated_sizes
from ..._ncnn.ports import Input, Port, Shape, common_shape, format_shapes
from ..._ncnn.rewrite import rewrite
from ..._runtime.engine import Engine
from ..._support.events import Events
from ..frontend import Run
from ..ultralytics import Card
from . import pnnx
from .origins import match_origins
from .session import Session
from .sizes import other_sizes
from .source import Source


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
    signature = source.signature

    def attempt(plain: Sequence[Sample], resized: Sequence[Sample]) -> Conversion:
        """For the size of the first sample, or given `resized` copies of it, for any size."""
        examples = [samples[0], *resized[:1]]
        feeds = list(map(source.feed, examples)) if signature.free_axes else []
        converted = pnnx.convert(source, feeds)
        shapes = list(map(common_shape, examples[0].shapes, examples[-1].shapes))
        model = _build(engine, source, converted, shapes, param)
        return checked(engine, model, reference, shapes, [*plain, *resized])

    failure = None
    if signature.free_axes:
        session.run(samples[0])
        if resized := other_sizes(samples[0], signature.free_axes, session.accepts):
            try:
                return attempt(samples, resized)
            except QuantizeError as error:
                failure = error
                engine.clear()
    # After a failure, this shows whether the dynamic axes were its cause.
    conversion = attempt([x for x in samples if x.shapes == samples[0].shapes], [])
    sizes = {
        spec.name: shape for spec, shape in zip(signature.inputs, samples[0].shapes, strict=True)
    }
    if failure and not signature.pinned:
        pins = " ".join(f"--shape {k}={','.join(map(str, shape))}" for k, shape in sizes.items())
        raise QuantizeError(f"{failure} It does convert for one size: to accept that, add {pins}.")
    if signature.free_axes:
        why = "pnnx cannot keep them so" if failure else "the model ran at no other size tried"
        events.warn(
            f"The ONNX inputs are dynamic, but {why}. The ncnn model is right only for "
            f"{format_shapes(sizes.values())}."
        )
    return conversion


def _build(
    engine: Engine, source: Source, converted: pnnx.Output, shapes: Sequence[Shape], param: Path
) -> FloatModel:
    specs = {f"in{i}": spec for i, spec in enumerate(source.signature.inputs)}
    graph = rewrite(converted.graph, [k for k, spec in specs.items() if spec.dtype != "float32"])
    require_known_types(engine, graph, f"{source.title} needs ops that pnnx or ncnn lacks")

    def port(blob: str, name: str) -> Port:
        if blob not in graph.producer:
            raise QuantizeError(
                f"pnnx lost {name!r} while converting {source.title}. Export the model without "
                "inputs that it does not use, or outputs that repeat an input or another output."
            )
        # Embed reads int32. Every other layer reads float32, whatever ONNX said.
        dtype = "int32" if any(x.type == "Embed" for x in readers(graph, blob)) else "float32"
        return Port(blob=blob, batch_axis=converted.batch_axes.get(blob), dtype=dtype)

    inputs = [port(blob, spec.name) for blob, spec in specs.items()]
    outputs = [port(f"out{i}", name) for i, name in enumerate(source.signature.outputs)]
    sizes = {port.blob: _stated(port, shape) for port, shape in zip(inputs, shapes, strict=True)}
    graph = Graph(
        with_stated_sizes(x, sizes.get(x.outputs[0], ())) if x.type == "Input" else x for x in graph
    )
    origins = match_origins(graph, source.origins)
    asked = source.qdq.nodes if source.qdq else {}
    needed = [name for name, found in origins.items() if any(x.output in asked for x in found)]
    return streamlined(FloatModel(graph, param, inputs, outputs, origins), needed)


def _stated(port: Port, shape: Shape) -> list[int]:
    """The sizes with which an `Input` tells later tools its fixed shape."""
    sizes = [size or 0 for axis, size in enumerate(shape) if axis != port.batch_axis]
    return sizes if all(sizes) else []
