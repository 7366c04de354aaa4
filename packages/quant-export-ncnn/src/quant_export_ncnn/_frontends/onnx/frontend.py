"""From the user's ONNX model to a float ncnn model that is proven to compute the same."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._model.conversion import Conversion, Reference, prove
from ..._model.float_model import FloatModel, optimize
from ..._ncnn.ports import Input, Shape, common_shape, format_shapes
from ..._options import Options
from ..._runtime.engine import WorkerPool
from ..._support.events import Events
from ..._targets.releases import greatest_need
from ..frontend import Run
from ..ultralytics import Metadata
from .converter import Converter
from .read.session import Session
from .read.sizes import other_sizes
from .read.source import OnnxSource


@dataclass(frozen=True)
class OnnxFrontend:
    engine: WorkerPool
    onnx: OnnxSource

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
    def metadata(self) -> Metadata | None:
        return self.onnx.metadata

    def convert(
        self, samples: Sequence[Sample], param: Path, options: Options, events: Events
    ) -> Conversion:
        # A Q/DQ file has no float form but the one that we make of it.
        session = Session(self.engine, self.onnx, as_given=self.onnx.qdq is None)
        return convert_onnx(session, session.reference, samples, param, options, events)

    def simulation(self) -> Run | None:
        return Session(self.engine, self.onnx, as_given=True).run if self.onnx.qdq else None


def convert_onnx(
    session: Session,
    reference: Reference,
    samples: Sequence[Sample],
    param: Path,
    options: Options,
    events: Events,
) -> Conversion:
    """Write `param` and its .bin, checked on `samples`, and at other sizes if the model has any."""
    engine, source, first = session.engine, session.source, samples[0]
    signature, converter = source.signature, Converter(source)

    def convert(samples: Sequence[Sample], resized: Sequence[Sample]) -> FloatModel:
        model = converter.convert(samples, resized[-1] if resized else None, param)
        rounded = source.qdq.nodes if source.qdq else {}
        given = [k for k, found in model.origins.items() if any(x.output in rounded for x in found)]
        return optimize(model, options, is_fixed=not resized, must_be_int8=given)

    def proven(
        model: FloatModel, reference: Reference, samples: Sequence[Sample], *shapes: Shape
    ) -> Conversion:
        fixed = {i: (signature.inputs[i].name, x) for i, x in converter.fixed.items()}
        conversion = prove(engine, model, replace(reference, fixed=fixed), shapes, samples)
        for name, value in fixed.values():
            events.warn(
                f"The input {name!r} chooses a branch or a shape, so the ncnn model is right only "
                f"for {name}={value.tolist()}, as in the data. It does not read that input."
            )
        return conversion

    failure, why_fixed = None, "the model ran at no other size tried"
    if signature.free_axes:
        session.run(first)
        if resized := other_sizes(first, signature.free_axes, session.accepts):
            try:
                model = convert(samples, resized)
                need = greatest_need(model.graph, model.shapes)
                if not (signature.pinned and need) or options.has(need.release):
                    shapes = map(common_shape, first.shapes, resized[0].shapes)
                    return proven(model, reference, [*samples, *resized], *shapes)
                why_fixed = "the ncnn of --min-ncnn cannot keep them so"
            except QuantizeError as error:
                failure, why_fixed = error, "ncnn cannot keep them so"
                engine.clear()
    # After a failure, this shows whether the dynamic axes were its cause.
    alike = [x for x in samples if x.shapes == first.shapes]
    advised = replace(reference, advice=partial(_locate, engine, source))
    conversion = proven(convert(alike, []), advised, alike, *first.shapes)
    if failure and not signature.pinned:
        pins = " ".join(
            f"--shape {shlex.quote(f'{spec.name}=' + ','.join(map(str, shape)))}"
            for spec, shape in zip(signature.inputs, first.shapes, strict=True)
            if shape
        )
        raise QuantizeError(f"{failure} It does convert for one size: to accept that, add {pins}.")
    if signature.free_axes:
        events.warn(
            f"The ONNX inputs are dynamic, but {why_fixed}. The ncnn model is right only for "
            f"{format_shapes(first.shapes)}."
        )
    return conversion


def _locate(engine: WorkerPool, source: OnnxSource, sample: Sample) -> str:
    from .diagnosis import first_difference  # It imports torch.

    if not (found := first_difference(engine, Converter(source), sample)):
        return "No tensor before it differs by itself."
    node, figure = found
    return (
        f"The first tensor that differs is {node.outputs[0].name!r}, at {figure:.1f} dB, from the "
        f"{node.op_type} node {node.name!r}."
    )
