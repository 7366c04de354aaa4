"""The stage that rewrites the proven float model to take less work, and proves it again."""

from collections.abc import Sequence
from dataclasses import replace

from .._data.fitting import Sample
from .._errors import optional_path
from .._model.conversion import Conversion, prove
from .._model.origin import Origin
from .._ncnn.files import write_graph
from .._options import Options
from .._passes.rows import in_fast_forms
from .._passes.savings import save_work
from .._passes.wiring import MARK
from .._scales.source import ScaleSource
from .._targets.target import TARGETS


def with_less_work(
    conversion: Conversion, samples: Sequence[Sample], source: ScaleSource, options: Options
) -> Conversion:
    model = conversion.model
    if not _may_rewrite(conversion, source, options):
        return conversion
    graph = save_work(model.graph, model.output_blobs, model.shapes, TARGETS[options.target])
    if graph is model.graph:
        return conversion
    origins = {
        layer.name: [x for old in layer.made_from for x in model.origins[old] or [Origin(old)]]
        or model.origins[layer.name]
        for layer in graph
        if layer.made_from or layer.name in model.origins
    }
    conversion.net.unload()
    param = write_graph(in_fast_forms(graph), model.param.with_name("less-work.param"))
    model = replace(model, graph=graph, param=param, origins=origins)
    reference = conversion.check.reference
    return prove(conversion.net.engine, model, reference, conversion.input_shapes, samples)


def _may_rewrite(conversion: Conversion, source: ScaleSource, options: Options) -> bool:
    """Given scales are for the layers as they are, unless they are ours for rewritten ones."""
    if table := optional_path("--table", options.table):
        is_rewritten = any(MARK in name for name in conversion.model.origins)
        return not is_rewritten and MARK.encode() in table.read_bytes()
    return source.allows_search and options.prefer != "size" and not conversion.model.decoder
