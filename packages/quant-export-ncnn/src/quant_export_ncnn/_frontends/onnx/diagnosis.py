"""Find the first tensor in which our conversion differs from ONNX Runtime."""

import numpy as np
import onnx_ir as ir

from ..._data.fitting import Sample
from ..._model.sqnr import Meter
from ..._ncnn.files import write_graph
from ..._ncnn.graph import tidy
from ..._ncnn.ports import make_feed
from ..._runtime.engine import WorkerPool
from .converter import Converter
from .lower.lowering import fits_ncnn
from .lower.tensor import Tensor

_MOST_VALUES = 2**25  # That are compared at once.
_LEAST_DB = 60.0


def first_difference(
    engine: WorkerPool, converter: Converter, sample: Sample
) -> tuple[ir.Node, float] | None:
    """The node that makes it, and its SQNR."""
    lowering = converter.lower(sample, [sample])
    values, graph = lowering.walk.values, converter.model.graph
    batches, size = list[list[ir.Value]]([[]]), 0
    for value in (x for node in graph for x in node.outputs):
        if isinstance(x := values.get(value), Tensor) and fits_ncnn(x.shape):
            batches[-1].append(value)
            if (size := size + x.size) > _MOST_VALUES:
                batches, size = [*batches, []], 0
    path, outputs = converter.source.copy.with_name("inner.onnx"), list(graph.outputs)
    for batch in filter(None, batches):
        graph.outputs[:] = batch
        ir.save(converter.model, path)
        graph.outputs[:] = outputs
        made = lowering.up_to(batch)
        inner = tidy(made.graph, blobs := [port.blob for port in made.outputs])
        param = write_graph(inner, path.with_suffix(".param"))
        with (
            engine.load_onnx(path, converter.source.title) as session,
            engine.load_ncnn(param, "the float model", exact=True) as net,
        ):
            expected = session.run(converter.source.feed(sample), sample.name)
            actual = net.run(
                make_feed(made.inputs, sample.arrays), inner.in_order(blobs), sample.name
            )
        for value, blob, wanted in zip(batch, blobs, expected, strict=True):
            found = actual[blob].ravel()
            wanted = wanted.ravel()[: found.size].astype(np.float32)
            is_number = np.abs(wanted) < 1e30  # A mask need not be as negative as it is in ONNX.
            meter = Meter().add(wanted[is_number], found[is_number])
            if meter.noise and not meter.db >= _LEAST_DB and (node := value.producer()):
                return node, meter.db
    return None
