"""Have ppq calibrate the ONNX model, and put its scales on the ncnn layers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._data.fitting import Sample
from ..._errors import QuantizeError, describe_exit
from ..._frontends.onnx.source import Source
from ..._int8.flow import never_negative
from ..._int8.plan import ALWAYS_ZERO, Plan, rescaled, with_scales
from ..._model.conversion import Conversion
from ..._ncnn import weighted as w
from ..._ncnn.graph import Array, Graph, Layer
from ..._pipeline.job import Wishes
from ..._runtime.programs import last_words, python_module, run_program

MOST_SAMPLES = 512  # ppq refuses more.
_LEAST_STEP = np.float32(1e-8)  # What ppq gives a tensor of zeros, and anything smaller.
_Found = Mapping[str, Array]


def plan_by_ppq(
    source: Source,
    conversion: Conversion,
    samples: Sequence[Sample],
    reasons: Mapping[str, str],
    wishes: Wishes,
) -> Plan:
    """With `wishes.equalize`, this also changes the conversion's float weights."""
    by_output = _run(source, samples, wishes)
    # pnnx's names are not the nodes', so layers are found through their weights.
    found = {
        name: by_output[origins[0].output]
        for name, origins in conversion.model.origins.items()
        if origins and origins[0].output in by_output
    }
    if wishes.equalize:
        graph = Graph(_equalized(x, found.get(x.name, {})) for x in conversion.model.graph)
        conversion.reweigh(
            graph, samples, f"ppq's equalization changed {source.path}", "Drop --equalize."
        )
    graph = conversion.model.graph
    plan, unsigned = Plan(float_reasons=dict(reasons)), never_negative(graph)
    for layer in (x for x in graph if x.type in w.STATIC_INT8 and x.name not in reasons):
        given = found.get(layer.name)
        if given is None or len(given["peak"]) != layer.integer(0):
            plan.keep_float(layer.name, "ppq gives scales only to Conv and Gemm nodes")
        elif not given["input"] > _LEAST_STEP:
            plan.keep_float(layer.name, f"{ALWAYS_ZERO}, or too small for ppq")
        else:
            scales = rescaled(1 / given["weight"].ravel(), given["peak"], w.filters(layer))
            chosen = with_scales(layer, float(1 / given["input"]), scales)
            plan.add(layer, chosen, layer.inputs[0] in unsigned)
    return plan


def _equalized(layer: Layer, found: _Found) -> Layer:
    arrays = dict(layer.arrays)
    for index, role in enumerate(("weight", "bias")):
        factors = found.get(f"factor{index}")
        if factors is not None and role in arrays and factors.size == arrays[role].size:
            arrays[role] = arrays[role] * factors.ravel()
    return replace(layer, arrays=arrays)


def _run(source: Source, samples: Sequence[Sample], wishes: Wishes) -> dict[str, dict[str, Array]]:
    """What ppq found for each node, by the name of that node's output."""
    (folder := source.copy.with_name("ppq")).mkdir()
    files = [str(folder / f"{index}.npz") for index in range(len(samples))]
    for file, sample in zip(files, samples, strict=True):
        arrays = dict(zip(source.plain_inputs, source.feed(sample), strict=True))
        np.savez(file, allow_pickle=False, **arrays)
    request = {"model": str(source.copy), "samples": files, "method": wishes.method}
    options = {"equalize": wishes.equalize, "device": wishes.device}
    (folder / "request.json").write_text(json.dumps(request | options))
    command = [*python_module(f"{__package__}.worker"), "request.json", "scales.npz"]
    code, log = run_program(command, folder)
    if code:
        raise QuantizeError(
            f"ppq {describe_exit(code)} while calibrating {source.path}. Its last words: "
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
