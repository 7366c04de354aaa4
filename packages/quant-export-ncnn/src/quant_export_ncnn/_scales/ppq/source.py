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
from ..._data.shelf import Shelf
from ..._errors import QuantizeError, describe_exit
from ..._frontends.onnx.read.source import Source
from ..._int8.nearest import rescaled, with_inv_scales
from ..._int8.plan import Plan
from ..._model.conversion import CHECKED_SAMPLES, Conversion, checked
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
    source: Source
    options: Options
    events: Events
    name: ClassVar[ScalesFrom] = "ppq"
    fits_samples, allows_search = True, False

    def scales(self, conversion: Conversion, start: Plan, samples: Iterable[Sample]) -> Scales:
        reservoir = SampleReservoir(Shelf(self.source.copy.parent, 0), MOST_SAMPLES, _MOST_BYTES)
        kept, jobs = reservoir.drawn(samples), conversion.net.engine.budget.most_jobs
        self.events.stage("Running ppq")
        by_output = Device(self.options.device, self.events.warn).run(
            lambda device: _run(self.source, kept, self.options, str(device), jobs), QuantizeError
        )
        # pnnx's names are not the nodes', so layers are found through their weights.
        found = {
            name: by_output[origins[0].output]
            for name, origins in conversion.model.origins.items()
            if origins and origins[0].output in by_output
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
        return checked(engine, model, reference, conversion.input_shapes, samples, False)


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
    source: Source, samples: Sequence[Sample], options: Options, device: str, threads: int
) -> dict[str, dict[str, Array]]:
    """What ppq found for each node, by the name of that node's output."""
    folder = Path(tempfile.mkdtemp(dir=source.copy.parent))
    files = [str(folder / f"{index}.npz") for index in range(len(samples))]
    for file, sample in zip(files, samples, strict=True):
        arrays = dict(zip(source.plain_inputs, source.feed(sample), strict=True))
        np.savez(file, allow_pickle=False, **arrays)
    request = {"model": str(source.copy), "samples": files, "method": options.method}
    settings = {"equalize": options.equalize, "device": device, "threads": threads}
    (folder / "request.json").write_text(json.dumps(request | settings))
    command = [*python_module(f"{__package__}.worker"), "request.json", "scales.npz"]
    code, log = run_program(command, folder)
    if code:
        raise QuantizeError(
            f"ppq {describe_exit(code)} while calibrating {source.title}. Its last words: "
            f"{source.restore_names(last_words(log))}. Drop --engine ppq to use our own engine."
        )
    by_output: dict[str, dict[str, Array]] = {}
    with np.load(folder / "scales.npz") as stored:
        for key, array in stored.items():
            node, what = key.rsplit("/", 1)
            if not np.isfinite(array).all():
                raise QuantizeError(
                    f"ppq found NaN or infinity at the node {source.restore_names(node)!r}. Drop "
                    "--engine ppq to learn on which sample."
                )
            by_output.setdefault(source.node_outputs.get(node, ""), {})[what] = array
    return by_output
