"""Run the pnnx executable, which is the only way to get its exit code and float32 weights."""

import errno
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._errors import QuantizeError, describe_exit, one_line
from ..._ncnn.files import read_graph
from ..._ncnn.graph import Array, Graph, uniquely_named
from ..._runtime.programs import last_words, run_program
from .resizes import convert_resizes
from .source import Source

_TIMEOUT_SECONDS = 1800
_NO_BATCH_AXIS = 233
_ADVICE = "Try simplifying the model (onnxslim) or exporting it without the op at fault."


@dataclass(frozen=True)
class Output:
    graph: Graph
    batch_axes: dict[str, int | None]  # For each input and output blob, the axis that ncnn lacks.


def find_executable() -> Path:
    spec = importlib.util.find_spec("pnnx")  # Importing it would import torch.
    folder = spec and spec.origin and Path(spec.origin).parent
    if not folder or not (found := shutil.which("pnnx", path=folder)):
        raise QuantizeError("The pnnx package has no executable. Install pnnx again.")
    return Path(found)


def convert(source: Source, examples: Sequence[Sequence[Array]]) -> Output:
    """Convert for the declared shapes, for one example's, or for any along which two differ."""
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
        code, log = run_program(command, folder, _TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        minutes = _TIMEOUT_SECONDS // 60
        raise QuantizeError(
            f"pnnx did not finish converting {source.title} in {minutes} minutes. {_ADVICE}"
        ) from None
    # pnnx does not check its writes, so a full disk would pass for a fault of the model.
    if shutil.disk_usage(folder).free < 2**16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
    if code:
        raise QuantizeError(
            f"pnnx {describe_exit(code)} while converting {source.title}. "
            f"Its last words: {source.restore_names(last_words(log))}. {_ADVICE}"
        )
    try:
        graph = convert_resizes(uniquely_named(read_graph(param)), source.resizes)
        return Output(graph, _batch_axes(script.read_text(encoding="utf-8")))
    except (ValueError, FileNotFoundError) as error:
        raise QuantizeError(
            f"pnnx wrote a broken model for {source.title}: {one_line(error)}. {_ADVICE}"
        ) from error


def _describe(array: Array) -> str:
    dtype = "bool" if array.dtype.kind == "b" else f"{array.dtype.kind}{8 * array.itemsize}"
    return f"[{','.join(map(str, array.shape))}]{dtype}"


def _batch_axes(script: str) -> dict[str, int | None]:
    """pnnx records them only in the example script that it writes."""
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", script)
    return {blob: None if int(axis) == _NO_BATCH_AXIS else int(axis) for blob, axis in found}
