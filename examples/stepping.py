"""Greedy decoding in stock ncnn, for a decoder that `quant-ncnn quantize` wrote."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
from numpy.typing import NDArray


def load(param: Path, threads: int | None = None) -> Any:
    net = ncnn.Net()
    net.opt.num_threads = threads or net.opt.num_threads
    if net.load_param(str(param)) or net.load_model(str(param.with_suffix(".bin"))):
        raise OSError(f"ncnn cannot load {param}")
    return net


class Decoder:
    """The model `param`. The report beside it says which blob is which."""

    def __init__(self, param: Path, threads: int | None = None) -> None:
        report = json.loads(param.with_name("report.json").read_bytes())
        self.blobs = {x["onnx_name"]: x["ncnn_name"] for x in report["outputs"]}
        self.inputs = [x for x in report["inputs"] if x["ncnn_name"]]
        self.memory, self.net = ncnn.PoolAllocator(), load(param, threads)
        self.restart()

    def restart(self) -> None:
        """Empty the caches. An empty Mat must still have its other sizes."""
        self.length, self.caches = 0, dict[str, Any]()
        for entry in (x for x in self.inputs if x["if_empty"] == "fed"):
            sizes = tuple(size or 0 for size in reversed(entry["shape"]))
            self.caches[entry["ncnn_name"]] = ncnn.Mat(sizes)

    def step(self, tokens: Sequence[int], **others: NDArray[Any]) -> NDArray[np.float32]:
        """The logits of the token that follows these, and all that came before them."""
        start, self.length = self.length, self.length + len(tokens)
        given = {
            "input_ids": tokens,
            "attention_mask": np.ones(self.length),
            "position_ids": np.arange(start, self.length),
            **others,
        }
        with self.net.create_extractor() as extractor:
            extractor.set_kvcache_allocator(self.memory)  # So that a cache grows in place.
            for entry in (x for x in self.inputs if x["onnx_name"] in given):
                values = np.ascontiguousarray(given[entry["onnx_name"]], entry["ncnn_dtype"])
                extractor.input(entry["ncnn_name"], ncnn.Mat(values).clone())
            for blob, cache in self.caches.items():
                extractor.input(blob, cache)
            status, logits = extractor.extract(self.blobs["logits"])
            if status:
                raise RuntimeError(f"ncnn returned {status} at token {self.length}")
            # The caches of an encoder's output are computed once, and the others grow.
            for entry in (x for x in self.inputs if x["state_from"]):
                if (grows := entry["if_empty"] == "fed") or not start:
                    cache = extractor.extract(self.blobs[entry["state_from"]], int(grows))[1]
                    self.caches[entry["ncnn_name"]] = cache
        return np.array(logits).reshape(len(tokens), -1)[-1]  # type: ignore[no-any-return]

    def generate(
        self, prompt: Sequence[int], end: int, most: int, **others: NDArray[Any]
    ) -> Iterator[int]:
        self.restart()
        tokens = prompt
        for _ in range(most):
            if (token := int(self.step(tokens, **others).argmax())) == end:
                return
            yield token
            tokens = [token]

    def __del__(self) -> None:
        self.caches.clear()  # Before the memory that they lie in.
