"""What a model takes and gives, what in it does not convert, and where to cut."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..._data.fitting import Sample, require_fit
from ..._errors import QuantizeError, SampleError, listed
from ..._ncnn.ports import Input, format_shape
from ..._options import Options
from ..._support.events import Events
from .converter import Converter
from .frontend import OnnxFrontend
from .lower.functions import has_definition
from .lower.op import RULES
from .lower.walk import POST_PROCESSING, Walk
from .obstacles import find_remedy
from .read.cutting import as_option
from .read.session import Session

_TRIED_SIZES = (256, 224, 512, 64, 48, 32)  # For the dynamic axes, until the model takes one.
_MOST_LISTED = 6
Line = tuple[str, str]  # A heading and a text.


def inspect(frontend: OnnxFrontend, param: Path) -> Iterator[Line]:
    """Describe the model, and convert it to `param` as `quantize` does, on a random sample."""
    source, specs = frontend.onnx, frontend.inputs
    session = Session(frontend.engine, source, as_given=False)
    samples = (_random_sample(size, *specs) for size in _TRIED_SIZES)
    sample = next(filter(session.accepts, samples), None) or _random_sample(_TRIED_SIZES[0], *specs)
    converter = Converter(source)
    graph, opset = converter.model.graph, converter.model.opset_imports[""]
    weights = sum({x.weight: x.size for x in source.origins}.values())
    yield "Model", f"{source.title}: opset {opset}, {len(graph)} nodes, {weights:,} weights"
    for spec, shape in zip(specs, sample.shapes, strict=True):
        tried = f", tried as {format_shape(shape)}" if None in spec.shape else ""
        yield "Input", f"{spec.name} {format_shape(spec.shape)} {spec.dtype}{tried}"
    walk = converter.lower(sample, [sample]).walk
    for name, value in zip(source.signature.outputs, graph.outputs, strict=True):
        is_reached = value in walk.values
        shown = format_shape(walk.value_of(value).shape) if is_reached else "is not reached"
        yield "Output", f"{name} {shown}"
    if walk.obstacles and session.accepts(sample):
        yield from _obstacles(converter, walk)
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


def _random_sample(size: int, *specs: Input) -> Sample:
    """Floats in 0..1 and integers of 1 are valid for nearly any model."""
    random, arrays = np.random.default_rng(0), []
    for spec in specs:
        shape = require_fit(tuple(own or size for own in spec.shape), spec, "--shape")
        is_float = np.dtype(spec.dtype).kind == "f"
        arrays.append(np.asarray(random.random(shape) if is_float else np.ones(shape), spec.dtype))
    return Sample("a random sample", tuple(arrays))


def _obstacles(converter: Converter, walk: Walk) -> Iterator[Line]:
    graph, opset = converter.model.graph, converter.model.opset_imports[""]
    first = walk.obstacles[:_MOST_LISTED]
    yield from (("Refused", str(obstacle)) for obstacle in first)
    known = {obstacle.node for obstacle in first}
    later = Counter(
        node.op_type
        for node in graph
        if node.outputs[0] not in walk.values and node not in known
        if node.op_type not in (*RULES, "Shape", "Size", "If", "Loop", "ConstantOfShape", "Range")
        if node.op_type in POST_PROCESSING or not has_definition(node.op_type, opset)
    )
    if later:
        yield "Also", listed([f"{count} {kind}" for kind, count in later.most_common()])
    if first and (remedy := find_remedy(converter.source, graph, walk)):
        yield "Cut", f"{as_option(remedy.outputs)}, which keeps {remedy.share:.0%} of the weights"
