"""The child process. Every array to or from ncnn has the batch as its first axis."""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Generator, Sequence
from typing import Any

import ncnn
import numpy as np

from .._ncnn.graph import Array
from .._ncnn.schema import BOX_VALUES, SIZE_NAMES
from .memory import give_back_memory, use_dirty_memory
from .wire import Message, Wire

_LEAST_ROUNDS = 3
_TIMING_SECONDS = 2.0
_REPLY_BYTES = 2**23  # A walk's blobs are sent once there are so many.


def _as_mats(names: list[str], arrays: Sequence[Array]) -> dict[str, Any]:
    # An empty Mat must still have its sizes, or ncnn takes it for one that was not given.
    return {
        name: ncnn.Mat(x, batch_index=0) if x.size else ncnn.Mat(x.shape[:0:-1])
        for name, x in zip(names, arrays, strict=True)
    }


def _copied_mats(names: list[str], arrays: Sequence[Array]) -> dict[str, Any]:
    """Mats that outlive the request, whose memory is used again."""
    return {k: x if x.empty() else x.clone() for k, x in _as_mats(names, arrays).items()}


def _as_array(mat: Any) -> Array:
    if not mat.dims:  # A detection layer has found nothing.
        return np.zeros((1, 0, BOX_VALUES), np.float32)
    if mat.empty():
        return np.zeros((1, *(getattr(mat, name) for name in SIZE_NAMES[mat.dims])), np.float32)
    return mat.numpy(batch_index=0) if mat.n > 1 else mat.numpy()[None]  # type: ignore[no-any-return]


def _extract(extractor: Any, blob: str, is_boxes: bool = False, as_it_is: bool = False) -> Any:
    status, mat = extractor.extract(blob, int(as_it_is))
    if not status and mat.empty() and not is_boxes:  # The copy of an empty cache has no sizes.
        status, mat = extractor.extract(blob, 1)
    if status or not (mat.dims or is_boxes):
        raise RuntimeError(f"computing the blob {blob!r} returned {status}")
    return mat


def _feed(extractor: Any, mats: dict[str, Any]) -> None:
    for blob in list(mats):
        if extractor.input(blob, mats.pop(blob)):
            raise RuntimeError(f"there is no input {blob!r}")


class Server:
    """Each public method is a request, and takes the request's arrays first."""

    def __init__(self) -> None:
        self._models: dict[int, Any] = {}
        self._boxes: dict[int, list[str]] = {}
        self._caches: dict[int, dict[str, Any]] = {}
        self._cache_memory = ncnn.UnlockedPoolAllocator()
        self._walks: dict[int, Generator[Any, None, None]] = {}
        self._mats: list[Any] = []  # They own the memory of the last reply.

    def missing_types(self, _: Sequence[Array], types: list[str]) -> Message:
        return Message({"types": [kind for kind in types if ncnn.create_layer(kind) is None]})

    def load_ncnn(
        self,
        _: Sequence[Array],
        key: int,
        param: str,
        bin: str,
        exact: bool,
        light: bool,
        boxes: list[str],
        text: str | None,
    ) -> Message:
        """The `text` takes the place of the file `param`."""
        net = ncnn.Net()
        # One thread: the order of float sums, and so each scale, must not depend on the machine.
        net.opt.num_threads = 1
        net.opt.use_vulkan_compute = False
        net.opt.lightmode = light
        if exact:
            net.opt.use_fp16_storage = net.opt.use_fp16_packed = False
            net.opt.use_fp16_arithmetic = False
            # Winograd's larger tiles round more, and take twice the memory for little speed.
            net.opt.use_winograd43_convolution = net.opt.use_winograd63_convolution = False
        # Windows' binding takes only text. Elsewhere a name need not be valid UTF-8.
        as_taken = str if os.name == "nt" else os.fsencode
        status = net.load_param_mem(text) if text else net.load_param(as_taken(param))
        if status or net.load_model(as_taken(bin)):
            raise RuntimeError("the files do not load")
        self._models[key], self._boxes[key] = net, boxes
        return Message({})

    def unload(self, _: Sequence[Array], key: int) -> Message:
        self._mats.clear()
        self._caches.pop(key, None)
        del self._models[key]
        return Message({})

    def clear(self, _: Sequence[Array]) -> Message:
        self._mats.clear()
        self._walks.clear()
        self._caches.clear()
        self._models.clear()
        give_back_memory()
        return Message({})

    def trim(self, _: Sequence[Array]) -> Message:
        give_back_memory()
        return Message({})

    def run_ncnn(
        self, arrays: Sequence[Array], key: int, inputs: list[str], outputs: list[str]
    ) -> Message:
        self._mats.clear()
        self._mats += self._extracted(key, _as_mats(inputs, arrays), outputs)
        return Message({}, list(map(_as_array, self._mats)))

    def step_ncnn(
        self,
        arrays: Sequence[Array],
        key: int,
        inputs: list[str],
        output: str,
        growing: dict[str, str],
        fixed: dict[str, str],
        goes_on: bool,
    ) -> Message:
        kept = self._caches[key] = self._caches[key] if goes_on else {}
        feed = _copied_mats(inputs, arrays)
        start = time.perf_counter()
        with self._models[key].create_extractor() as extractor:
            extractor.set_kvcache_allocator(self._cache_memory)
            feed |= kept
            for blob in growing:  # ncnn appends in place only to a cache that nobody else holds.
                kept.pop(blob, None)
            _feed(extractor, feed)
            self._mats[:] = [_extract(extractor, output)]
            kept |= {k: _extract(extractor, x, as_it_is=True) for k, x in growing.items()}
            kept |= {k: _extract(extractor, x) for k, x in fixed.items()}
        return Message({}, [_as_array(self._mats[0]), np.array(time.perf_counter() - start)])

    def start_walk(
        self, arrays: Sequence[Array], key: int, walk: int, inputs: list[str], outputs: list[str]
    ) -> Message:
        """Like `run_ncnn`, with only the first blobs. `resume_walk` computes the next ones."""
        feed = _copied_mats(inputs, arrays)
        self._walks[walk] = self._extracted(key, feed, outputs)
        return self.resume_walk((), walk, len(outputs))

    def resume_walk(self, _: Sequence[Array], walk: int, left: int) -> Message:
        self._mats.clear()
        arrays, size = list[Array](), 0
        while len(arrays) < left and size < _REPLY_BYTES:
            self._mats.append(next(self._walks[walk]))
            arrays.append(_as_array(self._mats[-1]))
            size += arrays[-1].nbytes
        if len(arrays) == left:
            self._walks.pop(walk).close()
        return Message({}, arrays)

    def _extracted(
        self, key: int, feed: dict[str, Any], outputs: list[str], timed: bool = False
    ) -> Generator[Any, None, None]:
        pool = ncnn.UnlockedPoolAllocator()
        with self._models[key].create_extractor() as extractor:
            if not timed:  # A model's own pool would keep its largest blobs, and reuse them clean.
                extractor.set_blob_allocator(pool)
                extractor.set_workspace_allocator(pool)
            _feed(extractor, feed)
            yield from (_extract(extractor, blob, blob in self._boxes[key]) for blob in outputs)

    def time_ncnn(
        self,
        arrays: Sequence[Array],
        keys: list[int],
        inputs: list[str],
        outputs: list[str],
        rounds: int,
    ) -> Message:
        """The models take turns, so that a busy moment slows them alike."""

        def seconds(key: int) -> float:
            start = time.perf_counter()
            list(self._extracted(key, _as_mats(inputs, arrays), outputs, timed=True))
            return time.perf_counter() - start

        deadline = time.perf_counter() + _TIMING_SECONDS
        taken: list[list[float]] = []
        while len(taken) < _LEAST_ROUNDS or (
            len(taken) <= rounds and time.perf_counter() < deadline
        ):
            taken.append([seconds(key) for key in keys])
        warm = zip(*taken[1:], strict=True)
        return Message({"seconds": [statistics.median(times) for times in warm]})

    def import_onnx(self, _: Sequence[Array]) -> Message:
        importlib.import_module("onnxruntime")
        return Message({})

    def load_onnx(self, _: Sequence[Array], key: int, path: str) -> Message:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._models[key] = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return Message({})

    def run_onnx(self, arrays: Sequence[Array], key: int) -> Message:
        session = self._models[key]
        names = [value.name for value in session.get_inputs()]
        return Message({}, session.run(None, dict(zip(names, arrays, strict=True))))


def main() -> None:
    shared = json.loads(sys.argv[1])
    replies = Wire(os.fdopen(os.dup(1), "wb"), shared[1])
    replies.greet()
    os.dup2(2, 1)  # What a library prints must not land among the replies.
    requests = Wire(os.fdopen(0, "rb"), shared[0])
    server = Server()
    while True:
        try:
            fields, arrays = requests.receive()
        except EOFError:
            sys.exit()
        try:
            use_dirty_memory(fields.pop("dirty", False))
            reply = getattr(server, fields.pop("request"))(arrays, **fields)
        except Exception as error:
            reply = Message({"error": str(error) or type(error).__name__})
        replies.send(reply)


if __name__ == "__main__":
    main()
