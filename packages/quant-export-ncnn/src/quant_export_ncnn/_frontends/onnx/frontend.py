"""From the user's ONNX model to a float ncnn model that is proven to compute the same."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..._data.conditions import first_unmet
from ..._data.decoder import Decoder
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
from ..metadata import Metadata
from .converter import Converter
from .decoding import convert_decoder
from .lower.lowering import Axes, Lowered
from .read.session import Session
from .read.sizes import changed_axes, emptied, other_sizes, with_values_first
from .read.source import OnnxSource
from .read.upstream import Upstream


@dataclass(frozen=True)
class OnnxFrontend:
    engine: WorkerPool
    onnx: OnnxSource
    upstream: Upstream | None = field(default=None, kw_only=True)

    @property
    def title(self) -> str:
        return self.onnx.title

    @property
    def inputs(self) -> Sequence[Input]:
        return self.onnx.signature.inputs

    @property
    def outputs(self) -> dict[str, Shape | None]:
        signature = self.onnx.signature
        return dict(zip(signature.outputs, signature.output_shapes, strict=True))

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
    engine, source, signature = session.engine, session.source, session.source.signature
    if decoder := Decoder.of(signature.inputs, signature.outputs):
        return convert_decoder(session, reference, decoder, samples, param, options, events)
    samples, converter = with_values_first(samples), Converter(source, options)
    first = samples[0]

    def convert(samples: Sequence[Sample], dynamic: Sequence[Axes]) -> tuple[Lowered, FloatModel]:
        model = converter.build(lowered := converter.lower_whole(samples, dynamic), param)
        rounded = source.qdq.nodes if source.qdq else {}
        given = [k for k, found in model.origins.items() if any(x.output in rounded for x in found)]
        return lowered, optimize(model, options, lowered.dynamic_axes, must_be_int8=given)

    def proven(
        model: FloatModel, reference: Reference, samples: Sequence[Sample], *shapes: Shape
    ) -> Conversion:
        conversion = prove(
            engine, model, replace(reference, fixed=converter.fixed), shapes, samples
        )
        for index, value in converter.fixed.items():
            name = signature.inputs[index].name
            events.warn(
                f"The input {name!r} chooses a branch or a shape, so the ncnn model is right only "
                f"for {name}={value.tolist()}, as in the data. It does not have that input."
            )
        return conversion

    def for_any_size(trials: Sequence[Sample]) -> Conversion | None:
        """None if --shape allows for one size, and the ncnn of --min-ncnn needs that."""
        axes = changed_axes(samples, trials, signature.free_axes)
        lowered, model = convert(samples, axes)
        need = greatest_need(model.graph, model.shapes)
        if signature.pinned and need and not options.has(need.release):
            return None

        def is_right(sample: Sample) -> bool:
            return not first_unmet(model.conditions, sample.arrays)

        resized, ruled_out = trials, [x for x in trials if not is_right(x)]
        if ruled_out:
            resized = other_sizes(first, axes, lambda x: is_right(x) and session.accepts(x))
        if not resized:
            raise converter.fixed_size_error(lowered, ruled_out[0])
        shapes = map(common_shape, first.shapes, resized[0].shapes)
        known = replace(reference, output_shapes=lowered.output_shapes)
        empty = [x for x in emptied(first, signature.inputs) if is_right(x) and session.accepts(x)]
        conversion = proven(model, known, [*samples, *resized, *empty], *shapes)
        if ruled_out:
            events.warn(
                "The ncnn model takes fewer sizes than the ONNX one, and is right only where "
                f"{' and '.join(x for x in model.conditions if '.shape' in x)}."
            )
        return conversion

    failure, why_fixed = None, "the model ran at no other size tried"
    if signature.free_axes:
        session.run(first)
        if trials := other_sizes(first, signature.free_axes, session.accepts):
            try:
                if conversion := for_any_size(trials):
                    return conversion
                why_fixed = "the ncnn of --min-ncnn cannot keep them so"
            except QuantizeError as error:
                failure, why_fixed = error, "ncnn cannot keep them so"
                converter.fixed.clear()
                engine.clear()
    # After a failure, this shows whether the dynamic axes were its cause.
    alike = [x for x in samples if x.shapes == first.shapes]
    advised = replace(reference, advice=partial(_locate, engine, source))
    conversion = proven(convert(alike, [])[1], advised, alike, *first.shapes)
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
