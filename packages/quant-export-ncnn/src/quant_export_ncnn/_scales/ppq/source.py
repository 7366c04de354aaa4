"""Have ppq calibrate the ONNX model, and put its scales on the ncnn layers."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..._data.fitting import Sample
from ..._data.reservoir import SampleReservoir
from ..._data.store import SampleStore
from ..._errors import QuantizeError, describe_exit
from ..._frontends.onnx.read.source import OnnxSource
from ..._int8.nearest import rescaled, with_inv_scales
from ..._int8.plan import Plan
from ..._model.conversion import CHECKED_SAMPLES, Conversion, prove
from ..._model.device import Device
from ..._ncnn import weighted as w
from ..._ncnn.files import write_graph
from ..._ncnn.graph import Array, Graph, Layer
from ..._options import Options
from ..._report.schema import ScalesFrom
from ..._runtime.programs import last_words, python_module, run_program
from ..._support.events import Events
from ..source import ALWAYS_ZERO, Scales

MOST_SAMPLES, _MOST_BYTES = 512, 2**29  # ppq refuses more samples.
_LEAST_SCALE = np.float32(1e-8)  # What ppq gives a tensor of zeros, and anything smaller.
_Found = Mapping[str, Array]


@dataclass(frozen=True)
class PpqScales:
    source: OnnxSource
    options: Options
    events: Events
    name: ClassVar[ScalesFrom] = "ppq"
    fits_samples, allows_search = True, False

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        reservoir = SampleReservoir(
            SampleStore(self.source.copy.parent, 0), MOST_SAMPLES, _MOST_BYTES
        )
        kept, jobs = reservoir.drawn(samples), conversion.net.engine.allowance.most_jobs
        self.events.stage("Running ppq")
        by_node = Device(self.options.device, self.events.warn).run(
            lambda device: _run(self.source, kept, self.options, str(device), jobs), QuantizeError
        )
        found = {
            name: by_node[origins[0].node]
            for name, origins in conversion.model.origins.items()
            if origins and origins[0].node in by_node
        }
        if self.options.equalize:
            conversion = self._equalize(conversion, found, kept[:CHECKED_SAMPLES])
        plan = start
        for layer in conversion.model.graph:
            if layer.type in w.STATIC_INT8 and start.is_open(layer):
                plan = _decided(plan, layer, found.get(layer.name))
        packages = {"ppq": version("ppq")}
        return Scales(plan=plan, conversion=conversion, samples=len(kept), packages=packages)

    def _equalize(
        self, conversion: Conversion, found: Mapping[str, _Found], samples: Sequence[Sample]
    ) -> Conversion:
        """Another float model, which must compute the same."""
        model = conversion.model
        graph = Graph(_equalized(x, found.get(x.name, {})) for x in model.graph)
        param = write_graph(graph, model.param.with_name("equalized.param"))
        blame = f"ppq's equalization changed {self.source.title}"
        reference = replace(
            conversion.check.reference, blame=blame, advice=lambda _: "Drop --equalize."
        )
        conversion.net.unload()
        model, engine = replace(model, graph=graph, param=param), conversion.net.engine
        return prove(engine, model, reference, conversion.input_shapes, samples)


def _decided(plan: Plan, layer: Layer, given: _Found | None) -> Plan:
    if given is None or len(given["amax"]) != w.outputs(layer):
        return plan.with_float("ppq gives scales only to Conv and Gemm nodes", layer.name)
    if not given["input"] > _LEAST_SCALE:
        return plan.with_float(f"{ALWAYS_ZERO}, or too small for ppq", layer.name)
    inv_scales = rescaled(1 / given["weight"].ravel(), given["amax"], w.filters(layer))
    return plan.with_int8(layer, with_inv_scales(layer, float(1 / given["input"]), inv_scales))


def _equalized(layer: Layer, found: _Found) -> Layer:
    arrays = dict(layer.arrays)
    for index, role in enumerate(("weight", "bias")):
        factors = found.get(f"factor{index}")
        if factors is not None and role in arrays and factors.size == arrays[role].size:
            arrays[role] = arrays[role] * factors.ravel()
    return replace(layer, arrays=arrays)


def _run(
    source: OnnxSource, samples: Sequence[Sample], options: Options, device: str, threads: int
) -> dict[str, dict[str, Array]]:
    """What ppq found for each node, by its name."""
    folder = Path(tempfile.mkdtemp(dir=source.copy.parent))
    files = [str(folder / f"{index}.npz") for index in range(len(samples))]
    for file, sample in zip(files, samples, strict=True):
        np.savez(file, *source.feed(sample), allow_pickle=False)
    names = [spec.name for spec in source.signature.inputs]
    request = {
        "model": str(source.copy),
        "inputs": names,
        "samples": files,
        "method": options.method,
    }
    settings = {"equalize": options.equalize, "device": device, "threads": threads}
    (folder / "request.json").write_text(json.dumps(request | settings))
    command = [*python_module(f"{__package__}.worker"), "request.json", "scales.npz"]
    code, log = run_program(command, folder)
    if code:
        raise QuantizeError(
            f"ppq {describe_exit(code)} while calibrating {source.title}. Its last words: "
            f"{last_words(log)}. Drop --engine ppq to use our own engine."
        )
    by_node: dict[str, dict[str, Array]] = {}
    with np.load(folder / "scales.npz") as stored:
        for key, array in stored.items():
            node, what = key.rsplit("/", 1)
            if not np.isfinite(array).all():
                raise QuantizeError(
                    f"ppq found NaN or infinity at the node {node!r}. Drop "
                    "--engine ppq to learn on which sample."
                )
            by_node.setdefault(node, {})[what] = array
    return by_node
