"""Run the pnnx executable, which is the only way to get its exit code and float32 weights."""

import errno
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._errors import QuantizeError
from ..._ncnn.files import read_graph
from ..._ncnn.graph import Array, Graph, readers, uniquely_named
from ..._ncnn.ports import Port
from ..._ncnn.rewrite import rewrite
from ..._runtime.programs import run_program
from .read.origins import match_origins
from .read.source import Source
from .resizes import convert_resizes
from .translation import Translation

_TIMEOUT_SECONDS = 300
_NO_BATCH_AXIS = 233


def find_executable() -> Path:
    spec = importlib.util.find_spec("pnnx")  # Importing it would import torch.
    folder = spec and spec.origin and Path(spec.origin).parent
    if not folder or not (found := shutil.which("pnnx", path=folder)):
        raise QuantizeError("The pnnx package has no executable. Install pnnx again.")
    return Path(found)


def convert(source: Source, examples: Sequence[Sequence[Array]]) -> Translation | None:
    """For the declared shapes, for one example's, or for any along which two differ.

    None if pnnx fails. Its messages are about its own insides, so they are not kept.
    """
    folder = source.copy.parent
    param, script = folder / "pnnx.param", folder / "pnnx_ncnn.py"
    arguments = [
        f"{key}={','.join(map(_describe, arrays))}"
        for key, arrays in zip(("inputshape", "inputshape2"), examples, strict=False)
    ]
    arguments += [f"ncnnparam={param.name}", f"ncnnbin={param.stem}.bin", f"ncnnpy={script.name}"]
    arguments += ["fp16=0", f"pnnxbin={os.devnull}", f"pnnxonnx={os.devnull}"]
    for stale in (param, script):
        stale.unlink(missing_ok=True)
    try:
        command = [str(find_executable()), source.copy.name, *arguments]
        code, _ = run_program(command, folder, _TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    # pnnx does not check its writes, so a full disk would pass for a fault of the model.
    if shutil.disk_usage(folder).free < 2**16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if code:
        return None
    try:
        graph = convert_resizes(uniquely_named(read_graph(param)), source.resizes)
        return _translation(source, graph, _batch_axes(script.read_text(encoding="utf-8")))
    except (ValueError, FileNotFoundError):
        return None


def _translation(
    source: Source, graph: Graph, batch_axes: Mapping[str, int | None]
) -> Translation | None:
    specs = {f"in{i}": spec for i, spec in enumerate(source.signature.inputs)}
    outputs = [f"out{i}" for i in range(len(source.signature.outputs))]
    graph = rewrite(graph, [k for k, spec in specs.items() if spec.dtype != "float32"])
    if not graph.producer.keys() >= {*specs, *outputs}:
        return None

    def port(blob: str) -> Port:
        # Embed reads int32. Every other layer reads float32, whatever ONNX said.
        dtype = "int32" if any(x.type == "Embed" for x in readers(graph, blob)) else "float32"
        return Port(blob=blob, batch_axis=batch_axes.get(blob), dtype=dtype)

    origins = match_origins(graph, source.origins)
    return Translation(graph, [*map(port, specs)], [*map(port, outputs)], origins)


def _describe(array: Array) -> str:
    dtype = "bool" if array.dtype.kind == "b" else f"{array.dtype.kind}{8 * array.itemsize}"
    return f"[{','.join(map(str, array.shape))}]{dtype}"


def _batch_axes(script: str) -> dict[str, int | None]:
    """pnnx records them only in the example script that it writes."""
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", script)
    return {blob: None if int(axis) == _NO_BATCH_AXIS else int(axis) for blob, axis in found}
