"""What a model takes and gives, what in it does not convert, and where to cut."""

from collections import Counter
from collections.abc import Iterator

from ..._errors import listed
from ..._ncnn.ports import format_shape
from .direct import Direct
from .lower.functions import has_definition
from .lower.op import RULES
from .lower.result import fits_ncnn
from .lower.walk import POST_PROCESSING
from .obstacles import describe, find_remedy
from .read.cutting import as_option
from .read.source import Source

_TRIED_SIZE = 256  # For a dynamic axis.
_MOST_LISTED = 6


def inspect(source: Source) -> Iterator[tuple[str, str]]:
    """Lines of a heading and a text. No data is needed, so nothing is run."""
    direct, specs = Direct(source), source.signature.inputs
    graph, opset = direct.model.graph, direct.model.opset_imports[""]
    shapes = [[size or _TRIED_SIZE for size in spec.shape] for spec in specs]
    walk = direct.legalizer(shapes, []).walk
    weights = sum({x.weight: x.size for x in source.origins}.values())
    yield "Model", f"{source.title}: opset {opset}, {len(graph)} nodes, {weights:,} weights"
    for spec in specs:
        tried = f", tried with {_TRIED_SIZE} for each ?" * (None in spec.shape)
        yield "Input", f"{spec.name} {format_shape(spec.shape)} {spec.dtype}{tried}"
    too_wide = []
    for name, value in zip(source.signature.outputs, graph.outputs, strict=True):
        shape = walk.value_of(value).shape if value in walk.values else None
        yield "Output", f"{name} {'is not reached' if shape is None else format_shape(shape)}"
        too_wide += [name] * (shape is not None and not fits_ncnn(shape))
    for name in too_wide:
        yield "Refused", f"its output {name!r} is empty, or has more axes than ncnn's four"
    for obstacle in walk.obstacles[:_MOST_LISTED]:
        yield "Refused", describe(source, obstacle)
    known = {x.node for x in walk.obstacles[:_MOST_LISTED]}
    later = Counter(
        node.op_type
        for node in graph
        if node.outputs[0] not in walk.values and node not in known
        if node.op_type not in (*RULES, "Shape", "Size", "If", "Loop", "ConstantOfShape", "Range")
        if node.op_type in POST_PROCESSING or not has_definition(node.op_type, opset)
    )
    if later:
        yield "Also", listed([f"{count} {kind}" for kind, count in later.most_common()])
    if any(x.needs for x in walk.obstacles):
        yield "Note", "An integer input that is the same in all samples counts as a constant."
    if walk.obstacles and (remedy := find_remedy(source, graph, walk)):
        yield "Cut", f"{as_option(remedy.outputs)}, which keeps {remedy.share:.0%} of the weights"
    if not walk.obstacles and not too_wide:
        yield (
            "Converts",
            "Every node has a form in ncnn. `quantize` checks the result on your data.",
        )
