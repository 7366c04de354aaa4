"""ONNX's own node tests through our conversion. It prints the table of docs/models.md.

A test counts if it is of inference, no tensor is empty, and all outputs are float32 or boolean.
Inputs that are constants in real models, such as weights and axes, are made constants.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from quant_export_ncnn import QuantizeError
from quant_export_ncnn._frontends.onnx.lower.lowering import Lowering
from quant_export_ncnn._frontends.onnx.lower.tensor import UnsupportedError
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import tidy
from quant_export_ncnn._ncnn.ports import make_feed
from quant_export_ncnn._passes.context import Context
from quant_export_ncnn._passes.order import run_passes
from quant_export_ncnn._passes.rows import in_fast_forms
from quant_export_ncnn._runtime.engine import WorkerPool

# For these ops, the inputs that are data. For the others, all float and boolean ones are.
_DATA = {
    **dict.fromkeys(("Conv", "ConvTranspose", "BatchNormalization", "Resize", "Upsample"), (0,)),
    **dict.fromkeys(("Dropout", "Compress", "STFT"), (0,)),
    "DeformConv": (0, 2, 4),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (0, 5, 6)),
}
_LEAST_SHARE = 2 / 3  # Of its tests, for an op to be listed.
LEAST_PASSING, LEAST_OPERATORS = 0.97, 125


def _is_data(kind: str, position: int, x: Any) -> bool:
    return position in _DATA[kind] if kind in _DATA else x.dtype.kind in "fb"


def outcome(engine: WorkerPool, case: Any, folder: Path) -> str | None:
    """ "passed", "refused: ..." or "wrong", or None for a test that does not count."""
    [node, *others], (given, expected) = case.model.graph.node, case.data_sets[0]
    is_training = any(x.name == "training_mode" and x.i for x in node.attribute)
    if others or node.domain or is_training or "_expanded" in case.name:
        return None
    if not all(isinstance(x, np.ndarray | np.generic) and x.size for x in (*given, *expected)):
        return None
    places = [list(node.input).index(value.name) for value in case.model.graph.input]
    data = [_is_data(node.op_type, *pair) for pair in zip(places, given, strict=True)]
    tensors = [*expected, *(x for x, is_data in zip(given, data, strict=True) if is_data)]
    if not any(data) or any(x.dtype not in (np.float32, np.bool_) for x in tensors):
        return None
    model, given = ir.from_proto(case.model), [*map(np.asarray, given)]
    fixed = {index: x for index, x in enumerate(given) if not data[index]}
    shapes = [x.shape if is_data else () for x, is_data in zip(given, data, strict=True)]
    try:
        lowering = Lowering(model, shapes, [None] * len(given), fixed)
        if obstacles := lowering.walk.obstacles:
            return f"refused: {obstacles[0].why}"
        made = lowering.up_to(list(model.graph.outputs))
    except UnsupportedError as error:
        return f"refused: {error}"
    blobs = [port.blob for port in made.outputs]
    sizes = {blob: (1, *shape) for blob, shape in made.shapes.items()}
    context = Context(outputs=blobs, shapes=sizes, dynamic_axes={})
    graph = in_fast_forms(run_passes(tidy(made.graph, blobs), context))
    feed = make_feed(
        made.inputs, [x if d else np.zeros(1) for x, d in zip(given, data, strict=True)]
    )
    try:
        with engine.load_ncnn(write_graph(graph, folder / "x.param"), case.name, exact=True) as net:
            found = net.run(feed, graph.in_order(blobs), "its data", dirty=True)
    except QuantizeError as error:
        engine.clear()
        return f"refused: {error}"
    for blob, wanted in zip(blobs, expected, strict=True):
        wanted, actual = np.ravel(wanted).astype("f").clip(-1e30, 1e30), found[blob].ravel()
        if actual.size != wanted.size or not np.allclose(
            actual.clip(-1e30, 1e30), wanted, max(case.rtol, 1e-3), 1e-5, equal_nan=True
        ):
            return "wrong"
    return "passed"


def outcomes() -> dict[str, dict[str, str]]:
    """By op, and then by test."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    with (
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory() as name,
        WorkerPool(1) as engine,
    ):
        for case in collect_testcases(None):
            if case.model and (result := outcome(engine, case, Path(name))):
                found[case.model.graph.node[0].op_type][case.name] = result
    return dict(sorted(found.items()))


def supported(found: dict[str, dict[str, str]]) -> dict[str, tuple[int, int]]:
    """How many tests pass, and how many there are, for each op that is listed as supported."""
    counts = {k: ([*x.values()].count("passed"), len(x)) for k, x in found.items()}
    return {k: (good, total) for k, (good, total) in counts.items() if good >= _LEAST_SHARE * total}


def is_above_floor(found: dict[str, dict[str, str]]) -> bool:
    """Whether enough tests pass, of enough ops. An op that broke would only leave the list."""
    good, total = map(sum, zip(*supported(found).values(), strict=True))
    return good >= LEAST_PASSING * total and len(supported(found)) >= LEAST_OPERATORS


def table(found: dict[str, dict[str, str]]) -> str:
    listed = supported(found)
    good, total = map(sum, zip(*listed.values(), strict=True))
    wholly = [k for k, (a, b) in listed.items() if a == b]
    partly = [f"{k} ({a} of {b})" for k, (a, b) in listed.items() if a < b]
    others = [k for k in found if k not in listed]
    return "\n".join(
        [
            f"| ONNX {onnx.__version__} | Operators |",
            "|---|---|",
            f"| Supported, and all tests pass | {', '.join(wholly)} |",
            f"| Supported, and some tests fail | {', '.join(partly)} |",
            f"| Not supported | {', '.join(others)} |",
            "",
            f"Of the {total} tests of the {len(listed)} supported operators, "
            f"{good} pass ({good / total:.1%}).",
        ]
    )


if __name__ == "__main__":
    results = outcomes()
    for test, result in (pair for tests in results.values() for pair in tests.items()):
        if result != "passed":
            print(test, result, file=sys.stderr)
    print(table(results))
    sys.exit(0 if is_above_floor(results) else "That is below the floor.")
