"""The stages of `quant-ncnn inspect`."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .._errors import QuantizeError, file_errors
from .._frontends.files import open_file
from .._frontends.onnx.frontend import OnnxFrontend
from .._frontends.onnx.inspection import inspect
from .._frontends.onnx.read.cutting import Cut
from .._ncnn.ports import ShapeOption
from .._runtime.engine import WorkerPool


def inspect_file(
    path: Path, shape: ShapeOption | None, ends: tuple[Sequence[str], Sequence[str]]
) -> list[tuple[str, str]]:
    with (
        file_errors(),
        tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder,
        WorkerPool(1) as engine,
    ):
        frontend = open_file(path, shape, None, engine, Path(folder), ends)
        if not isinstance(frontend, OnnxFrontend):
            raise QuantizeError(f"{path} is an ncnn model already. `inspect` takes an ONNX file.")
        converts = None if any(ends) else partial(_converts, path, engine)
        return list(inspect(frontend, Path(folder, "float.param"), converts))


def _converts(path: Path, engine: WorkerPool, cut: Cut) -> bool:
    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
        try:
            part = open_file(path, None, None, engine, Path(folder), (cut.inputs, cut.outputs))
            assert isinstance(part, OnnxFrontend)
            return "Converts" in dict(inspect(part, Path(folder, "float.param")))
        except QuantizeError:
            return False
        finally:
            engine.clear()
