"""What a model takes and gives, what in it does not convert, and where to cut."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..._data.decoder import Decoder
from ..._data.fitting import Sample
from ..._data.random_inputs import probe
from ..._errors import QuantizeError, SampleError, listed
from ..._ncnn.ports import format_shape
from ..._options import Options
from ..._support.events import Events
from .converter import Converter
from .frontend import OnnxFrontend
from .lower.walk import POST_PROCESSING, Walk
from .obstacles import find_remedy, later_parts, never_converts
from .read.cutting import Cut, as_option
from .read.session import Session
from .read.sizes import with_values_first

_TRIED_SIZES = (256, 224, 512, 64, 48, 32)  # For the dynamic axes, until the model takes one.
_TOKENS_IN_SIZE = 16  # A prompt is so much shorter than a photo's side.
_MOST_LISTED = 6
Line = tuple[str, str]  # A heading and a text.


def inspect(
    frontend: OnnxFrontend, param: Path, converts: Callable[[Cut], bool] | None = None
) -> Iterator[Line]:
    """Describe the model, and convert it to `param` as `quantize` does, on a random sample.

    If it does not convert, its large parts are named for which `converts` holds.
    """
    source, specs = frontend.onnx, frontend.inputs
    session = Session(frontend.engine, source, as_given=False)
    decoder = Decoder.of(specs, frontend.outputs)
    samples = [partial(_probe, frontend, decoder, size) for size in _TRIED_SIZES]
    sample = next(filter(session.accepts, (make() for make in samples)), None) or samples[0]()
    converter = Converter(source)
    graph, opset = converter.model.graph, converter.model.opset_imports[""]
    weights = sum({x.weight: x.size for x in source.origins}.values())
    yield "Model", f"{source.title}: opset {opset}, {len(graph)} nodes, {weights:,} weights"
    caches = decoder.all_caches if decoder else {}
    if decoder:
        yield "Decoder", f"with {len(caches)} caches, such as {specs[min(caches)].name}"
    for spec, shape in (
        x for i, x in enumerate(zip(specs, sample.shapes, strict=True)) if i not in caches
    ):
        tried = f", tried as {format_shape(shape)}" if None in spec.shape else ""
        yield "Input", f"{spec.name} {format_shape(spec.shape)} {spec.dtype}{tried}"
    shown_on = with_values_first([sample])[0] if not decoder else _step(decoder, session, sample)
    walk = converter.lower(shown_on, [shown_on]).walk
    for name, value in zip(source.signature.outputs, graph.outputs, strict=True):
        if name in caches.values():
            continue
        is_reached = value in walk.values
        shown = format_shape(walk.value_of(value).shape) if is_reached else "is not reached"
        yield "Output", f"{name} {shown}"
    if walk.obstacles and session.accepts(sample):
        yield from _obstacles(converter, walk)
        for part in later_parts(source, graph, walk) if converts else ():
            if converts and converts(part.cut):
                yield "Part", f"{part.name}, with {part.share:.0%} of the weights, converts with"
                yield "", f"{as_option(part.cut.inputs, '--inputs')} {as_option(part.cut.outputs)}"
        return
    try:
        session.run(sample)
        frontend.convert([sample], param, Options(), events := Events())
    except SampleError as error:
        yield "Not tried", str(error)
        # What a wrong size caused is no fault of the model.
        yield from (
            ("Refused", str(x)) for x in walk.obstacles if x.node.op_type in POST_PROCESSING
        )
    except QuantizeError as error:
        yield "Refused", str(error)
    else:
        yield from (("Note", warning) for warning in events.warnings)
        yield "Converts", "It is right on a random sample. `quantize` checks it on your data."


def _probe(frontend: OnnxFrontend, decoder: Decoder | None, size: int) -> Sample:
    if decoder:
        return decoder.completed(probe(decoder.inputs, size // _TOKENS_IN_SIZE))
    return probe(frontend.inputs, size)


def _step(decoder: Decoder, session: Session, prompt: Sample) -> Sample:
    """The step after the prompt, since no layer can be built on an empty cache of one size."""
    longer = decoder.with_tokens(prompt, prompt.arrays[decoder.tokens].repeat(2, 1))
    count = decoder.lengths(prompt)[1]
    return list(decoder.steps(longer, [count, 2 * count], session.run))[-1]


def _obstacles(converter: Converter, walk: Walk) -> Iterator[Line]:
    graph = converter.model.graph
    first = walk.obstacles[:_MOST_LISTED]
    yield from (("Refused", str(obstacle)) for obstacle in first)
    known = {obstacle.node for obstacle in first}
    later = Counter(
        node.op_type
        for node in graph
        if node.outputs[0] not in walk.values and node not in known
        if never_converts(node)
    )
    if later:
        yield "Also", listed([f"{count} {kind}" for kind, count in later.most_common()])
    if first and (remedy := find_remedy(converter.source, graph, walk)):
        yield "Cut", f"{as_option(remedy.outputs)}, which keeps {remedy.share:.0%} of the weights"
