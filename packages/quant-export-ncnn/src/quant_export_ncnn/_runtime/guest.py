"""What runs on the other machine. It needs only Python 3.8 and the ncnn wheel, of any release.

Its text is sent to `python -i`. A message is a line of JSON, followed by the bytes that it counts.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

GREETING = b"\0quant-ncnn guest\n"
_GRACE_SECONDS = 5


class Guest:
    """Each public method is a request, and gives the reply's fields and data."""

    def __init__(self) -> None:
        self._nets: dict[int, Any] = {}
        self._files: dict[str, list[bytes]] = {}

    def start(self, _: list[bytes], vulkan: bool) -> tuple[dict[str, Any], list[bytes]]:
        import ncnn

        self._ncnn, self._vulkan = ncnn, vulkan
        has_gpu = vulkan and hasattr(ncnn, "get_gpu_count") and ncnn.get_gpu_count() > 0
        if hasattr(os, "uname"):
            machine = os.uname().machine
        else:
            machine = os.environ.get("PROCESSOR_ARCHITECTURE", "")
        gpu = ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name() if has_gpu else None
        return {"ncnn": ncnn.__version__, "machine": machine, "gpu": gpu}, []

    def knows(self, _: list[bytes], kind: str) -> tuple[dict[str, Any], list[bytes]]:
        """Old releases crash on a model with a type of layer that they lack, so ask first."""
        return {"knows": self._ncnn.layer_to_index(kind) >= 0}, []

    def append(self, data: list[bytes], name: str) -> tuple[dict[str, Any], list[bytes]]:
        self._files.setdefault(name, []).extend(data)
        return {}, []

    def load(self, _: list[bytes], key: int, fp16: bool) -> tuple[dict[str, Any], list[bytes]]:
        net = self._ncnn.Net()
        net.opt.num_threads = 1
        if self._vulkan:
            net.opt.use_vulkan_compute = True
        if not fp16:
            net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
            net.opt.use_fp16_arithmetic = False
        with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
            for name, read in (("param", net.load_param), ("bin", net.load_model)):
                with (path := Path(folder, name)).open("wb") as file:
                    file.writelines(self._files.pop(name))
                if read(str(path)):
                    raise RuntimeError(f"its .{name} does not load")
        self._nets[key] = net
        return {}, []

    def unload(self, _: list[bytes], key: int) -> tuple[dict[str, Any], list[bytes]]:
        del self._nets[key]
        return {}, []

    def run(
        self, data: list[bytes], key: int, inputs: dict[str, list[int]], outputs: list[str]
    ) -> tuple[dict[str, Any], list[bytes]]:
        """Every shape starts with the batch. Integers pass as the floats that have their bits."""
        mats = [self._mat(values, inputs[blob]) for values, blob in zip(data, inputs)]  # noqa: B905
        start, extractor, found = time.perf_counter(), self._nets[key].create_extractor(), []
        for blob in inputs:
            if extractor.input(blob, mats.pop(0)):
                raise RuntimeError(f"there is no input {blob!r}")
        for blob in outputs:
            status, mat = extractor.extract(blob)
            if status or mat.empty():
                raise RuntimeError(f"computing the blob {blob!r} returned {status}")
            found.append(mat)
        seconds = time.perf_counter() - start
        views = [
            [memoryview(x.batch(i)) for i in range(x.n)]
            if getattr(x, "n", 1) > 1
            else [memoryview(x)]
            for x in found
        ]
        shapes = [[len(batch), *(batch[0].shape or ())] for batch in views]
        values = [b"".join(view.tobytes() for view in batch) for batch in views]
        return {"seconds": seconds, "shapes": shapes}, values

    def _mat(self, values: bytes, shape: list[int]) -> Any:
        if not values:  # A cache before the first step.
            return self._ncnn.Mat(tuple(shape[:0:-1]))
        view = memoryview(bytearray(values))
        if shape[0] == 1:
            return self._ncnn.Mat(view.cast("f", shape[1:] or [1])).clone()
        import numpy  # ncnn itself asks for it, to build a batch.

        return self._ncnn.Mat(numpy.frombuffer(view, "f").reshape(shape), batch_index=0)


def serve() -> None:
    requests, replies, guest = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), Guest()
    os.dup2(2, 1)  # What ncnn prints must not land among the replies.
    alarm = getattr(signal, "alarm", int)  # So that a hung ncnn does not outlive the connection.
    replies.write(GREETING)
    replies.flush()
    for line in requests:
        request, fields, sizes, patience = json.loads(line)
        data = [requests.read(size) for size in sizes]
        alarm(int(patience) + _GRACE_SECONDS)
        try:
            fields, data = getattr(guest, request)(data, **fields)
        except Exception as error:
            fields, data = {"error": str(error), "kind": type(error).__name__}, []
        alarm(0)
        replies.write(json.dumps([fields, [len(x) for x in data]]).encode() + b"\n")
        replies.writelines(data)
        replies.flush()


if __name__ == "__main__":
    try:
        serve()
    finally:
        os._exit(0)  # Not back to the prompt, and not through Vulkan's teardown.
