"""Make the float ncnn model, and prove that it computes what the ONNX model does."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from quant_observers import SqnrMeter

from ._data.fitting import Sample
from ._errors import QuantizeError
from ._events import Events
from ._float_model import FloatModel
from ._interface import Port, Shape, common_shape, format_shape, format_shapes
from ._ncnn.files import write_graph
from ._ncnn.graph import readers
from ._ncnn.rewrite import rewrite, streamline
from ._ncnn.substitute import substitute
from ._onnx import pnnx
from ._onnx.origins import match_origins
from ._onnx.reference import Reference
from ._onnx.sizes import other_sizes
from ._onnx.source import Source
from ._runtime.client import Runtime

# float32 rounding alone leaves about 100 dB, and a wrong layer far less than 40.
_LEAST_SQNR_DB = 40.0
# ONNX Runtime's sigmoid errs by about 1e-7, which is all that an empty heat map holds.
_NEGLIGIBLE = 1e-6
_MOST_TRIES = 64  # To find a sample on which an output is not negligible.


class Conversion:
    """A converted model, loaded beside its reference.

    Attributes:
        input_shapes: What the ncnn model takes, with None where an axis stayed dynamic.
        checked: How many samples have been compared with ONNX Runtime.
        worst_sqnr_db: The least SQNR of any output on any of them.
        unproven: The outputs that were too close to zero on all of them to tell anything.
        output_shapes: As ONNX Runtime gave them, with None where they varied.
    """

    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        reference: Reference,
        samples: Sequence[Sample],
        resized: Sequence[Sample],
        param: Path,
    ) -> None:
        """Convert for the size of `samples[0]`, or given `resized` copies of it, for any size."""
        self._source = source
        self._reference = reference
        self._sizes: set[object] = set()
        other = resized[0] if resized else samples[0]
        self.input_shapes = list(map(common_shape, samples[0].shapes, other.shapes))
        self.checked = 0
        self.unproven = set(source.signature.outputs)
        self.worst_sqnr_db = math.inf
        self.output_shapes: dict[str, Shape] = {}
        examples = [reference.feed(sample) for sample in (samples[0], *resized[:1])]
        converted = pnnx.convert(source, examples if source.signature.free_axes else [])
        self.model = _build(runtime, source, converted, param)
        self.net = self.model.load(runtime)
        for sample in (*samples, *resized):
            self._check(sample)

    def checking(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Check each new size, since ncnn does not refuse one that the model cannot take."""
        for sample in samples:
            needs_proof = self.unproven and self.checked < _MOST_TRIES
            if needs_proof or sample.shapes not in self._sizes:
                self._check(sample)
            yield sample

    def _check(self, sample: Sample) -> None:
        model = self.model
        wanted = self._reference.run(sample)
        blobs = self.net.run(model.feed(sample), model.output_blobs, sample.name)
        names = self._source.signature.outputs
        for name, port, expected in zip(names, model.outputs, wanted, strict=True):
            if not np.isfinite(expected).all():
                model.blame_non_finite(self.net, sample, port.blob)
            actual = port.from_ncnn(blobs[port.blob], expected.shape)
            if actual.shape != expected.shape:
                shapes = f"{format_shape(actual.shape)} for {format_shape(expected.shape)}"
                raise self._mismatch(name, sample, f"has the shape {shapes}")
            meter = SqnrMeter()
            meter.update(torch.from_numpy(expected), torch.from_numpy(actual))
            if meter.db >= _LEAST_SQNR_DB:
                self.worst_sqnr_db = min(self.worst_sqnr_db, meter.db)
                if meter.signal:
                    self.unproven.discard(name)
            elif not np.allclose(actual, expected, rtol=0, atol=_NEGLIGIBLE):
                raise self._mismatch(name, sample, f"has an SQNR of only {meter.db:.1f} dB")
            known = self.output_shapes.get(port.blob, expected.shape)
            self.output_shapes[port.blob] = common_shape(known, expected.shape)
        self._sizes.add(sample.shapes)
        self.checked += 1

    def _mismatch(self, output: str, sample: Sample, finding: str) -> QuantizeError:
        return QuantizeError(
            f"pnnx converted {self._source.path} wrongly: on {sample.name}, the float output "
            f"{output!r} {finding} against ONNX Runtime. Simplify the model (onnxslim), or export "
            "it without its post-processing."
        )


def convert(
    runtime: Runtime, source: Source, samples: Sequence[Sample], param: Path, events: Events
) -> Conversion:
    """Write `param` and its .bin, checked on `samples`, and at other sizes if the model has any."""
    signature = source.signature
    reference = Reference(runtime, source)
    resized = []
    if signature.free_axes:
        reference.run(samples[0])
        resized = other_sizes(samples[0], signature.free_axes, reference.accepts)
    failure = None
    if resized:
        try:
            return Conversion(runtime, source, reference, samples, resized, param)
        except QuantizeError as error:
            failure = error
            runtime.restart()
    # After a failure, this shows whether the dynamic axes were its cause.
    same_size = [sample for sample in samples if sample.shapes == samples[0].shapes]
    conversion = Conversion(runtime, source, reference, same_size, [], param)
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


def _build(runtime: Runtime, source: Source, converted: pnnx.Output, param: Path) -> FloatModel:
    specs = {f"in{i}": spec for i, spec in enumerate(source.signature.inputs)}
    graph = rewrite(converted.graph, [k for k, spec in specs.items() if spec.dtype != "float32"])
    if missing := runtime.missing_types(layer.type for layer in graph):
        raise QuantizeError(
            f"{source.path} needs ops that pnnx or ncnn lacks: {', '.join(missing)}. Export it "
            "without them, and compute them in the application."
        )

    origins = match_origins(graph, source.origins)
    asked = source.requests.nodes if source.requests else {}
    needed = [name for name, found in origins.items() if any(x.output in asked for x in found)]
    graph = streamline(substitute(graph, needed))

    def port(blob: str, name: str) -> Port:
        if blob not in graph.producer:
            raise QuantizeError(
                f"pnnx lost {name!r} while converting {source.path}. Export the model without "
                "inputs that it does not use, or outputs that repeat an input or another output."
            )
        # Embed reads int32. Every other layer reads float32, whatever ONNX said.
        dtype = "int32" if any(x.type == "Embed" for x in readers(graph, blob)) else "float32"
        return Port(blob=blob, batch_axis=converted.batch_axes.get(blob), dtype=dtype)

    inputs = [port(blob, spec.name) for blob, spec in specs.items()]
    outputs = [port(f"out{i}", name) for i, name in enumerate(source.signature.outputs)]
    return FloatModel(graph, write_graph(graph, param), inputs, outputs, origins)
