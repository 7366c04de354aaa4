"""Accuracy and speed of written models, in the stock runtimes and without the product's code."""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnxruntime
from numpy.typing import NDArray

import peers

Array = NDArray[Any]
Model = Callable[[Array], Array]


def in_ncnn(
    param: Path, threads: int = 1, blob: str = "in0", outputs: Sequence[str] = ("out0",)
) -> Model:
    """It computes all the `outputs`, and returns the first."""
    net = ncnn.Net()
    net.opt.num_threads = threads
    if net.load_param(str(param)) or net.load_model(str(param.with_suffix(".bin"))):
        raise RuntimeError(f"ncnn cannot load {param}")

    def run(sample: Array) -> Array:
        with net.create_extractor() as extractor:
            extractor.input(blob, ncnn.Mat(sample[0]))
            found = [extractor.extract(output)[1] for output in outputs]
            return np.array(found[0])

    return run


def in_onnxruntime(path: Path) -> Model:
    session = onnxruntime.InferenceSession(path)
    return lambda sample: session.run(None, {session.get_inputs()[0].name: sample})[0]


def in_openvino(path: Path) -> Model:
    model = peers.openvino().compile_model(path, "CPU")
    return lambda sample: np.array(model(sample)[0])


def logits(model: Model, samples: Sequence[Array]) -> Array:
    return np.stack([model(sample).ravel() for sample in samples]).astype(np.float64)


def accuracy(expected: Array, actual: Array) -> tuple[float, float]:
    """The SQNR in dB, and the percentage of samples with the same top-1."""
    sqnr = 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())
    return float(sqnr), 100 * float((expected.argmax(1) == actual.argmax(1)).mean())


def seconds(model: Model, samples: Sequence[Array]) -> float:
    start = time.perf_counter()
    for sample in samples:
        model(sample)
    return time.perf_counter() - start


def speedup(before: Model, after: Model, sample: Array) -> float:
    return statistics.median(
        seconds(before, [sample]) / seconds(after, [sample]) for _ in range(60)
    )
