"""What runs on the other machine. It needs only Python 3.8 and the ncnn wheel, of any release.

Its text is sent to `python -i`. A bundle's `check` program speaks the same protocol, which its
serve.cpp describes.
"""

from __future__ import annotations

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
    """Each public method is a request, which takes the request's items and gives the reply's."""

    def __init__(self) -> None:
        self._nets: dict[bytes, Any] = {}
        self._files: dict[bytes, list[bytes]] = {}

    def echo(self, *items: bytes) -> list[bytes]:
        return list(items)

    def start(self, vulkan: bytes) -> list[bytes]:
        import ncnn

        self._ncnn, self._vulkan = ncnn, vulkan == b"1"
        has_gpu = self._vulkan and hasattr(ncnn, "get_gpu_count") and ncnn.get_gpu_count() > 0
        if hasattr(os, "uname"):
            machine = os.uname().machine
        else:
            machine = os.environ.get("PROCESSOR_ARCHITECTURE", "")
        gpu = ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name() if has_gpu else ""
        return [text.encode() for text in (ncnn.__version__, machine, gpu)]

    def knows(self, kind: bytes) -> list[bytes]:
        """Old releases crash on a model with a type of layer that they lack, so ask first."""
        return [b"1" if self._ncnn.layer_to_index(kind.decode()) >= 0 else b"0"]

    def append(self, name: bytes, data: bytes) -> list[bytes]:
        self._files.setdefault(name, []).append(data)
        return []

    def load(self, key: bytes, fp16: bytes) -> list[bytes]:
        net = self._ncnn.Net()
        net.opt.num_threads = 1
        if self._vulkan:
            net.opt.use_vulkan_compute = True
        if fp16 != b"1":
            net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
            net.opt.use_fp16_arithmetic = False
        with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
            for name, read in (("param", net.load_param), ("bin", net.load_model)):
                with (path := Path(folder, name)).open("wb") as file:
                    file.writelines(self._files.pop(name.encode()))
                if read(str(path)):
                    raise RuntimeError(f"its .{name} does not load")
        self._nets[key] = net
        return []

    def unload(self, key: bytes) -> list[bytes]:
        del self._nets[key]
        return []

    def run(self, key: bytes, outputs: bytes, *inputs: bytes) -> list[bytes]:
        """Each input is a name, a shape that starts with the batch, and the bits of its values."""
        mats = {
            inputs[i].decode(): self._mat(inputs[i + 2], [*map(int, inputs[i + 1].split())])
            for i in range(0, len(inputs), 3)
        }
        start, extractor, found = time.perf_counter_ns(), self._nets[key].create_extractor(), []
        for blob in list(mats):
            if extractor.input(blob, mats.pop(blob)):
                raise RuntimeError(f"there is no input {blob!r}")
        for blob in outputs.decode().split(" "):
            status, mat = extractor.extract(blob)
            if status or mat.empty():
                raise RuntimeError(f"computing the blob {blob!r} returned {status}")
            found.append(mat)
        items = [b"%d" % (time.perf_counter_ns() - start)]
        for mat in found:
            count = getattr(mat, "n", 1)
            views = [memoryview(mat.batch(i) if count > 1 else mat) for i in range(count)]
            items.append(" ".join(map(str, [count, *(views[0].shape or ())])).encode())
            items.append(b"".join(view.tobytes() for view in views))
        return items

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
        request, patience, *sizes = line.split()
        items = [requests.read(int(size)) for size in sizes]
        alarm(int(patience) + _GRACE_SECONDS)
        try:
            status, items = b"ok", getattr(guest, request.decode())(*items)
        except Exception as error:
            status, items = b"error", [str(error).encode(), type(error).__name__.encode()]
        alarm(0)
        replies.write(b" ".join([status, *(b"%d" % len(x) for x in items)]) + b"\n")
        replies.writelines(items)
        replies.flush()


if __name__ == "__main__":
    try:
        serve()
    finally:
        os._exit(0)  # Not back to the prompt, and not through Vulkan's teardown.
